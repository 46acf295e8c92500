"""Any vocabulary to Transformers' tokenizer files, and PEGASUS's from them."""

import base64
import json
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from pegasus_jax.errors import UserError, require, some_of
from pegasus_jax.interop.bart_tokenizer import read_bart_tokenizer
from pegasus_jax.interop.folders import Folder
from pegasus_jax.text.ids import END_ID, PEGASUS_IDS
from pegasus_jax.text.vocabulary import (
    FIRST_PIECES,
    MASK_TOKEN,
    SentencePieceVocabulary,
    Vocabulary,
)

PIECES_FILE, PIPELINE_FILE = "spiece.model", "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
PieceModel: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_PAD, _END, _UNKNOWN = FIRST_PIECES[:3]
_OFFSET, _UNKNOWN_ID = PEGASUS_IDS.piece_offset, PEGASUS_IDS.unknown
_MASKS = ("<mask_1>", "<mask_2>")
_RESERVED = tuple(f"<unk_{number}>" for number in range(2, _OFFSET))
_HIDDEN_NEWLINE = "\ufdd0"  # Unicode keeps it for a program's own use, and no rule changes it.


def read_vocabulary(
    folder: Folder, settings: dict[str, Any], kinds: tuple[str, ...], rows: int
) -> Vocabulary:
    """Of one of these kinds. `rows` are those of the model's embedding."""
    if "bart" in kinds:
        return read_bart_tokenizer(folder, settings, rows)
    return read_tokenizer(folder, settings)


def read_tokenizer(folder: Folder, settings: dict[str, Any]) -> Vocabulary:
    require(
        settings.get("offset", _OFFSET) == _OFFSET,
        f"Its {SETTINGS_FILE} has the offset {settings.get('offset')!r}, but PEGASUS's pieces are "
        f"moved up by {_OFFSET}. Use a model that has PEGASUS's ids.",
    )
    for key in ("mask_token", "mask_token_sent"):
        require(
            settings.get(key, True) is not None,
            f"Its {SETTINGS_FILE} has no {key}, which moves every id after it. Use a model that "
            "has PEGASUS's ids.",
        )
    if file := folder.find(PIECES_FILE):
        return SentencePieceVocabulary.load(file)
    pipeline = folder.read_json(PIPELINE_FILE)
    if pipeline is None:
        raise UserError(
            f"It has neither {PIECES_FILE} nor {PIPELINE_FILE}. Save the model's tokenizer into "
            "the same folder."
        )
    try:
        return Vocabulary(_rebuild(pipeline), PIPELINE_FILE)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"Its {PIPELINE_FILE} cannot be read ({error!r:.200}). Put the model's {PIECES_FILE} "
            "beside it."
        ) from error


def _rebuild(pipeline: dict[str, Any]) -> bytes:
    """The SentencePiece model behind a tokenizer.json, which is all that Transformers 5 saves."""
    remedy = f"Put the model's {PIECES_FILE} beside it."
    kind, pieces = pipeline["model"].get("type", "Unigram"), pipeline["model"]["vocab"]
    require(
        kind == "Unigram" and not pipeline["model"].get("byte_fallback"),
        f"Its {PIPELINE_FILE} holds a {kind} model, and only a plain Unigram is read. {remedy}",
    )
    first = [piece for piece, _ in pieces[:2] + pieces[_UNKNOWN_ID : _UNKNOWN_ID + 2]]
    require(
        first in ([*FIRST_PIECES], [*FIRST_PIECES[:3], "\n"]),
        f"Its {PIPELINE_FILE} has {first} at ids 0, 1, 105 and 106, where PEGASUS has "
        f"{' '.join(FIRST_PIECES)}. Use a model that has PEGASUS's ids.",
    )
    model = PieceModel()
    model.trainer_spec.MergeFrom(type(model.trainer_spec)(pad_id=0, eos_id=1, unk_id=2, bos_id=-1))
    types = ("CONTROL", "CONTROL", "UNKNOWN", "USER_DEFINED")
    for piece, piece_type in zip(FIRST_PIECES, types, strict=True):
        model.pieces.add(piece=piece, type=piece_type)
    for piece, score in pieces[_UNKNOWN_ID + 2 :]:
        model.pieces.add(piece=piece, score=score)

    normalizer = pipeline.get("normalizer") or {"normalizers": []}
    steps = {step["type"]: step for step in normalizer.get("normalizers", [normalizer])}
    # Replace and Strip tidy the spaces, which SentencePiece does by itself.
    unknown = steps.keys() - {"Precompiled", "Replace", "Strip"}
    require(not unknown, f"Its {PIPELINE_FILE} normalizes by {some_of(sorted(unknown))}. {remedy}")
    rules = steps.get("Precompiled", {}).get("precompiled_charsmap") or ""
    model.normalizer_spec.precompiled_charsmap = base64.b64decode(rules)
    return model.SerializeToString()


def write_tokenizer(vocabulary: Vocabulary, input_length: int) -> dict[str, bytes]:
    settings = {
        # This class follows tokenizer.json. PegasusTokenizer would take only its pieces, and
        # then drop newlines and keep a trailing space.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": input_length,
        "clean_up_tokenization_spaces": False,
        "pad_token": _PAD,
        "eos_token": _END,
        "unk_token": _UNKNOWN,
    }
    files = {vocabulary.file_name: vocabulary.model}
    if isinstance(vocabulary, SentencePieceVocabulary):
        settings["mask_token"] = _MASKS[1]
        files[PIPELINE_FILE] = _pipeline(PieceModel.FromString(vocabulary.newline_model)).encode()
    else:
        settings |= {"bos_token": "<s>", "add_prefix_space": bool(vocabulary.before_text)}
        if vocabulary.ids.token_mask is not None:
            settings["mask_token"] = MASK_TOKEN
    return files | {SETTINGS_FILE: json.dumps(settings, indent=2).encode() + b"\n"}


def tokenizer_caveats(vocabulary: Vocabulary) -> list[str]:
    if not isinstance(vocabulary, SentencePieceVocabulary):
        return []
    model = PieceModel.FromString(vocabulary.model)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    caveats = [
        "Load the tokenizer with AutoTokenizer. PegasusTokenizer turns newlines into spaces."
    ]
    if trainer.model_type == trainer.BPE:
        caveats.append(
            "The vocabulary is BPE, which PegasusTokenizer cannot load. AutoTokenizer merges by "
            "a list made from the scores, and may split a run of one character differently."
        )
    unusual = {
        "a model type of words or characters": trainer.model_type > trainer.BPE,
        "byte_fallback": trainer.byte_fallback,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        "add_dummy_prefix off": not normalizer.add_dummy_prefix,
        "remove_extra_whitespaces off": not normalizer.remove_extra_whitespaces,
        "symbols of its own": any(each.type != each.NORMAL for each in model.pieces[4:]),
    }
    if found := [name for name, is_set in unusual.items() if is_set]:
        caveats.append(
            f"The vocabulary has {', '.join(found)}, which {PIPELINE_FILE} does not follow, so "
            f"its ids may differ. Encode with {PIECES_FILE}, and add {_OFFSET} to each id."
        )
    return caveats


def _pipeline(model: Any) -> str:
    special = (_PAD, _END, *_MASKS, *_RESERVED, _UNKNOWN)
    pieces = [(name, 0.0) for name in special] + [(p.piece, p.score) for p in model.pieces[3:]]
    is_bpe = model.trainer_spec.model_type == model.trainer_spec.BPE
    tokenizer = Tokenizer(_bpe(pieces) if is_bpe else models.Unigram(pieces, _UNKNOWN_ID))
    tokenizer.add_special_tokens(list(special))
    rules = model.normalizer_spec.precompiled_charsmap
    tokenizer.normalizer = normalizers.Sequence(
        [
            # The rules would turn a newline into a space.
            normalizers.Replace(Regex(r"\r?\n"), _HIDDEN_NEWLINE),
            *([normalizers.Precompiled(rules)] if rules else []),
            normalizers.Replace(_HIDDEN_NEWLINE, "\n"),
            normalizers.Replace(Regex(" {2,}"), " "),
            normalizers.Replace(Regex(r"\A | \z"), ""),
        ]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=model.trainer_spec.split_by_whitespace)
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {_END}", pair=f"$A $B {_END}", special_tokens=[(_END, END_ID)]
    )
    return tokenizer.to_str()


def _bpe(pieces: list[tuple[str, float]]) -> models.BPE:
    """SentencePiece joins any two neighbours that spell a piece, the best-scored piece first."""
    ids = {piece: index for index, (piece, _) in enumerate(pieces)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece, _ in sorted(pieces[_UNKNOWN_ID + 2 :], key=lambda each: -each[1])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    return models.BPE(ids, merges, unk_token=_UNKNOWN, fuse_unk=True)
