"""BART's vocabulary from Transformers' tokenizer files."""

import json
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from pegasus_jax.errors import UserError, require
from pegasus_jax.interop.added_tokens import ADDED_FILE, listed_tokens, require_no_gap
from pegasus_jax.interop.folders import Folder
from pegasus_jax.text.vocabulary import FIRST_TOKENS, MASK_TOKEN, TokenizersVocabulary, Vocabulary

_PIPELINE_FILE = TokenizersVocabulary.file_name
TOKENS_FILE, _MERGES_FILE = "vocab.json", "merges.txt"


def read_bart_tokenizer(folder: Folder, settings: dict[str, Any], rows: int) -> Vocabulary:
    """`rows` are those of the model's embedding."""
    file = folder.find(_PIPELINE_FILE)
    model = file.read_bytes() if file else _from_merges(folder)
    vocabulary = TokenizersVocabulary(model, f"Its {_PIPELINE_FILE}")
    # The mask is the last id, and the models that were fine-tuned in fairseq have no row for it.
    lacks_row = vocabulary.ids.token_mask == rows == vocabulary.size - 1
    # Transformers lets this setting overrule the file.
    is_spaced = bool(settings.get("add_prefix_space", vocabulary.before_text))
    # The other files may name tokens that have the rows after those of tokenizer.json.
    listed = listed_tokens(folder, settings, {}) if rows > vocabulary.size else {}
    more = {index: token for index, token in listed.items() if vocabulary.size <= index < rows}
    require_no_gap(more, vocabulary.size)
    if not lacks_row and not more and is_spaced == bool(vocabulary.before_text):
        return vocabulary
    pipeline = json.loads(model)
    pipeline["pre_tokenizer"]["add_prefix_space"] = is_spaced
    pipeline["added_tokens"] += [token._asdict() for token in more.values()]
    if lacks_row:
        pipeline["model"]["vocab"].pop(MASK_TOKEN, None)
        pipeline["added_tokens"] = [t for t in pipeline["added_tokens"] if t["id"] != rows]
    return TokenizersVocabulary(json.dumps(pipeline).encode())


def _from_merges(folder: Folder) -> bytes:
    """The tokenizer.json of a folder that was saved before there was such a file."""
    tokens, merges = folder.find(TOKENS_FILE), folder.find(_MERGES_FILE)
    require(
        bool(tokens and merges),
        f"It has neither {_PIPELINE_FILE} nor {TOKENS_FILE} with {_MERGES_FILE}. Save the model's "
        "tokenizer into the same folder, or give it as --vocab.",
    )
    added = folder.read_json(ADDED_FILE) or {}
    try:
        tokenizer = Tokenizer(models.BPE.from_file(str(tokens), str(merges)))
        tokenizer.add_special_tokens([*FIRST_TOKENS])
        tokenizer.add_tokens(sorted(added, key=added.__getitem__))
        tokenizer.add_special_tokens([MASK_TOKEN])
    except Exception as error:  # The library raises Exception itself.
        raise UserError(
            f"Its tokenizer's files cannot be read: {error}. Copy them again."
        ) from error
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer.to_str().encode()
