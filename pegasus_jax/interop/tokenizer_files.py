"""Any vocabulary to Transformers' tokenizer files, and those of PEGASUS and T5 from them."""

import base64
import json
import logging
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from pegasus_jax.errors import UserError, require, some_of
from pegasus_jax.interop.added_tokens import listed_tokens, require_no_gap
from pegasus_jax.interop.bart_tokenizer import TOKENS_FILE, read_bart_tokenizer
from pegasus_jax.interop.folders import Folder
from pegasus_jax.runtime import paths
from pegasus_jax.text.extras import SENTINEL, AddedToken, Extras, find_sentinels
from pegasus_jax.text.ids import END_ID, PEGASUS_IDS
from pegasus_jax.text.pipelines import END_SPACES
from pegasus_jax.text.vocabulary import (
    FIRST_PIECES,
    MASK_TOKEN,
    USUAL_SENTINELS,
    PieceModel,
    SentencePieceVocabulary,
    Vocabulary,
    sentinels_after,
)

log = logging.getLogger(__name__)

PIECES_FILE, PIPELINE_FILE = "spiece.model", "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
_PAD, _END, _UNKNOWN = FIRST_PIECES[:3]
_OFFSET, _UNKNOWN_ID = PEGASUS_IDS.piece_offset, PEGASUS_IDS.unknown
_MASKS = ("<mask_1>", "<mask_2>")
_RESERVED = tuple(f"<unk_{number}>" for number in range(2, _OFFSET))
_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# They follow tokenizer.json. Every other class takes only its pieces and rules.
_FOLLOWING_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def read_vocabulary(
    folder: Folder, settings: dict[str, Any], kinds: tuple[str, ...], rows: int
) -> Vocabulary:
    """Of one of these kinds. `rows` are those of the model's embedding."""
    try:
        if "bart" in kinds:
            return read_bart_tokenizer(folder, settings, rows)
        vocabulary, pipeline = _read_pieces(folder, kinds, rows)
        if vocabulary.kind == "pegasus":
            _require_pegasus_ids(settings)
        return vocabulary.with_extras(_read_extras(folder, settings, pipeline, vocabulary, rows))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"Its tokenizer's files cannot be read ({error!r:.200}). Copy them again, or save the "
            "tokenizer again."
        ) from error


def has_tokenizer(folder: Folder) -> bool:
    return any(map(folder.find, (PIECES_FILE, PIPELINE_FILE, TOKENS_FILE)))


def given_vocabulary(given: str | Vocabulary, kinds: tuple[str, ...], rows: int) -> Vocabulary:
    """That of --vocab, as it would be read if it lay in the folder of such a model."""
    if isinstance(given, Vocabulary):
        return given
    file = paths.as_path(given)
    if file.suffix != ".json" or not paths.exists(file):
        return Vocabulary.load(given)
    try:
        settings = (
            Folder(file.parent).read_json(SETTINGS_FILE) if file.name == PIPELINE_FILE else {}
        )
        return read_vocabulary(_OnlyPipeline(file), settings or {}, kinds, rows)
    except UserError as error:
        raise UserError(f"The vocabulary {given} does not suit this model. {error}") from error


class _OnlyPipeline(Folder):
    """Holds one file of any name, as its tokenizer.json."""

    def __init__(self, file: paths.Path) -> None:
        super().__init__(file.parent)
        self._name = file.name

    def find(self, name: str) -> Path | None:
        return super().find(self._name) if name == PIPELINE_FILE else None


def _require_pegasus_ids(settings: dict[str, Any]) -> None:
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


def _read_pieces(
    folder: Folder, kinds: tuple[str, ...], rows: int
) -> tuple[SentencePieceVocabulary, dict[str, Any]]:
    """And the content of tokenizer.json, if there is one and it can add anything."""
    file = folder.find(PIECES_FILE)
    vocabulary = SentencePieceVocabulary.load(file) if file else None
    require(
        not vocabulary or vocabulary.kind in kinds,
        f"Its {PIECES_FILE} has no piece {FIRST_PIECES[3]} at id 3, so it is not PEGASUS's. Use a "
        "model that has PEGASUS's ids.",
    )
    if vocabulary and _is_complete(vocabulary, rows):
        return vocabulary, {}
    pipeline = folder.read_json(PIPELINE_FILE) or {}
    if vocabulary and not _has_other_pieces(pipeline, vocabulary):
        return vocabulary, pipeline
    require(
        bool(pipeline),
        f"It has neither {PIECES_FILE} nor {PIPELINE_FILE}. Save the model's tokenizer into the "
        "same folder, or give it as --vocab.",
    )
    return SentencePieceVocabulary(_rebuild(pipeline, kinds), f"Its {PIPELINE_FILE}"), pipeline


def _is_complete(vocabulary: SentencePieceVocabulary, rows: int) -> bool:
    """PEGASUS's pieces with one row each are read as they are, since stored digests name them."""
    return vocabulary.kind == "pegasus" and vocabulary.pieces_end == rows


def _has_other_pieces(pipeline: dict[str, Any], vocabulary: SentencePieceVocabulary) -> bool:
    """Transformers goes by tokenizer.json, and may have saved a stale spiece.model beside it."""
    own = [each.piece for each in PieceModel.FromString(vocabulary.model).pieces[4:]]
    listed = [piece for piece, _ in _unigram_pieces(pipeline)[4 + vocabulary.ids.piece_offset :]]
    is_same = listed[: len(own)] == own and all(map(SENTINEL.fullmatch, listed[len(own) :]))
    return bool(listed) and not is_same


def _unigram_pieces(pipeline: dict[str, Any]) -> list[Any]:
    pieces = pipeline.get("model", {}).get("vocab")
    return pieces if isinstance(pieces, list) else []


def _normalizer_steps(pipeline: dict[str, Any]) -> list[dict[str, Any]]:
    normalizer = pipeline.get("normalizer") or {"normalizers": []}
    return normalizer.get("normalizers", [normalizer])


def _rebuild(pipeline: dict[str, Any], kinds: tuple[str, ...]) -> bytes:
    """The SentencePiece model behind a tokenizer.json, which is all that Transformers 5 saves."""
    remedy = f"Put the model's {PIECES_FILE} beside it."
    kind, pieces = pipeline["model"].get("type", "Unigram"), pipeline["model"]["vocab"]
    require(
        kind == "Unigram",
        f"Its {PIPELINE_FILE} holds a {kind} model, and only a Unigram is read. {remedy}",
    )
    is_t5 = "t5" in kinds and [piece for piece, _ in pieces[:3]] == [*FIRST_PIECES[:3]]
    if is_t5:
        first, pieces = [*FIRST_PIECES[:3]], pieces[3:]
        while pieces[-1][0].startswith("<extra_id_"):
            pieces.pop()
    else:
        found = [piece for piece, _ in pieces[:2] + pieces[_UNKNOWN_ID : _UNKNOWN_ID + 2]]
        require(
            found in ([*FIRST_PIECES], [*FIRST_PIECES[:3], "\n"]),
            f"Its {PIPELINE_FILE} has {found} at ids 0, 1, 105 and 106, where PEGASUS has "
            f"{' '.join(FIRST_PIECES)}. T5 has the first three at ids 0 to 2. Use a model that has "
            "its family's ids.",
        )
        first, pieces = [*FIRST_PIECES], pieces[_UNKNOWN_ID + 2 :]
    model = PieceModel()
    model.trainer_spec.MergeFrom(type(model.trainer_spec)(pad_id=0, eos_id=1, unk_id=2, bos_id=-1))
    types = ("CONTROL", "CONTROL", "UNKNOWN", "USER_DEFINED")
    for piece, piece_type in zip(first, types, strict=False):
        model.pieces.add(piece=piece, type=piece_type)
    # T5Tokenizer saves mT5's pieces for bytes, but not that they are.
    has_bytes = is_t5 and _BYTES.issubset(piece for piece, _ in pieces)
    if has_bytes or pipeline["model"].get("byte_fallback"):
        model.trainer_spec.byte_fallback = True
    for piece, score in pieces:
        is_byte = model.trainer_spec.byte_fallback and piece in _BYTES
        model.pieces.add(piece=piece, score=score, type="BYTE" if is_byte else None)

    steps = {step["type"]: step for step in _normalizer_steps(pipeline)}
    # Replace and Strip tidy the spaces, which SentencePiece does by itself.
    unknown = steps.keys() - {"Precompiled", "Replace", "Strip"}
    require(not unknown, f"Its {PIPELINE_FILE} normalizes by {some_of(sorted(unknown))}. {remedy}")
    rules = steps.get("Precompiled", {}).get("precompiled_charsmap") or ""
    model.normalizer_spec.precompiled_charsmap = base64.b64decode(rules)
    return model.SerializeToString()


def _read_extras(
    folder: Folder,
    settings: dict[str, Any],
    pipeline: dict[str, Any],
    vocabulary: SentencePieceVocabulary,
    rows: int,
) -> Extras:
    end, is_t5 = vocabulary.pieces_end, vocabulary.kind == "t5"
    names = dict(enumerate(piece for piece, _ in _unigram_pieces(pipeline)))
    if is_t5 and not pipeline:
        names = dict(enumerate(p.piece for p in PieceModel.FromString(vocabulary.model).pieces))
        usual = sentinels_after(end, settings.get("extra_ids", USUAL_SENTINELS))
        names |= {index: f"<extra_id_{number}>" for number, index in enumerate(usual)}
    tokens = {i: AddedToken(i, name, special=True) for i, name in names.items() if i >= end}
    tokens |= {each.id: each for each in vocabulary.extras.added}
    tokens |= listed_tokens(folder, settings, pipeline)

    names |= {each.id: each.content for each in tokens.values()}
    sentinels = find_sentinels(each for each in names.items() if is_t5 and each[0] < rows)
    first = vocabulary.ids.first_plain
    added = [tokens[i] for i in sorted(tokens) if i >= first and i not in sentinels]
    limit = 0 if _is_complete(vocabulary, rows) else rows
    if lost := [t.content for t in added if t.id >= limit and not SENTINEL.fullmatch(t.content)]:
        log.warning(
            "The tokenizer of %s adds %s, for which the model has no new rows, so that is read as "
            "plain text. In Transformers, resize_token_embeddings makes rows.",
            *(folder.path, some_of(lost)),
        )
    if not limit:
        return Extras()
    require_no_gap({i: token for i, token in tokens.items() if i < rows}, end)
    added = [each for each in added if each.id < rows]
    strips = settings.get("tokenizer_class") in _FOLLOWING_CLASSES and any(
        step.get("pattern") == {"Regex": END_SPACES} for step in _normalizer_steps(pipeline)
    )
    return Extras(
        sentinels,
        tuple(added),
        keeps_end_spaces=bool(added) and not is_t5 and not strips,
        cleans_up=bool(settings.get("clean_up_tokenization_spaces")),
    )


def write_tokenizer(
    vocabulary: Vocabulary, input_length: int, side: str = "right"
) -> dict[str, bytes]:
    settings = {
        # PegasusTokenizer would drop newlines and keep a trailing space, and T5Tokenizer would
        # not fall back on bytes.
        "tokenizer_class": _FOLLOWING_CLASSES[0],
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": input_length,
        "truncation_side": side,
        "clean_up_tokenization_spaces": False,
        "pad_token": _PAD,
        "eos_token": _END,
        "unk_token": _UNKNOWN,
    }
    files = {vocabulary.file_name: vocabulary.model}
    if isinstance(vocabulary, SentencePieceVocabulary):
        settings["clean_up_tokenization_spaces"] = vocabulary.extras.cleans_up
        if vocabulary.kind == "t5":
            settings["extra_ids"] = sum(
                i >= vocabulary.pieces_end for i in vocabulary.ids.sentinels
            )
        else:
            settings["mask_token"] = _MASKS[1]
        files[PIPELINE_FILE] = _pipeline(vocabulary).encode()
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
    is_t5, offset = vocabulary.kind == "t5", vocabulary.ids.piece_offset
    advice = "Load the tokenizer with AutoTokenizer. PegasusTokenizer turns newlines into spaces."
    caveats = [] if is_t5 else [advice]
    if trainer.model_type == trainer.BPE:
        caveats.append(
            f"The vocabulary is BPE, which {'T5' if is_t5 else 'Pegasus'}Tokenizer cannot load. "
            "AutoTokenizer merges by a list made from the scores, and may split a run of one "
            "character differently."
        )
    unusual = {
        "a model type of words or characters": trainer.model_type > trainer.BPE,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        "add_dummy_prefix off": not normalizer.add_dummy_prefix,
        "remove_extra_whitespaces off": not normalizer.remove_extra_whitespaces,
        "symbols of its own": any(
            each.type not in (each.NORMAL, each.BYTE) and not SENTINEL.fullmatch(each.piece)
            for each in model.pieces[vocabulary.ids.first_plain - offset :]
        ),
    }
    if found := [name for name, is_set in unusual.items() if is_set]:
        caveats.append(
            f"The vocabulary has {', '.join(found)}, which {PIPELINE_FILE} does not follow, so "
            f"its ids may differ. Encode with {PIECES_FILE}"
            + (f", and add {offset} to each id." if offset else ".")
        )
    return caveats


def _pipeline(vocabulary: SentencePieceVocabulary) -> str:
    model, is_t5 = PieceModel.FromString(vocabulary.newline_model), vocabulary.kind == "t5"
    trainer, ids = model.trainer_spec, vocabulary.ids
    special = (_PAD, _END, *(() if is_t5 else (*_MASKS, *_RESERVED)), _UNKNOWN)
    pieces = [(name, 0.0) for name in special] + [(p.piece, p.score) for p in model.pieces[3:]]
    if trainer.model_type == trainer.BPE:
        tokenizer = Tokenizer(_bpe(pieces, ids.first_plain, trainer.byte_fallback))
    else:
        tokenizer = Tokenizer(models.Unigram(pieces, ids.unknown, trainer.byte_fallback))
    tokenizer.normalizer = vocabulary.normalizer
    tokenizer.add_special_tokens(list(special))
    sentinels = [
        AddedToken(i, pieces[i][0] if i < len(pieces) else f"<extra_id_{number}>", special=True)
        for number, i in enumerate(vocabulary.extras.sentinels)
    ]
    added = sorted([*sentinels, *vocabulary.extras.added])
    tokenizer.add_tokens([each.for_tokenizers() for each in added])
    words = pre_tokenizers.Metaspace(split=trainer.split_by_whitespace)
    tokenizer.pre_tokenizer = (
        pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), words]) if is_t5 else words
    )
    tokenizer.decoder = decoders.Metaspace()
    if trainer.byte_fallback:
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {_END}", pair=f"$A $B {_END}", special_tokens=[(_END, END_ID)]
    )
    return tokenizer.to_str()


def _bpe(pieces: list[tuple[str, float]], first_plain: int, byte_fallback: bool) -> models.BPE:
    """SentencePiece joins any two neighbours that spell a piece, the best-scored piece first."""
    ids = {piece: index for index, (piece, _) in enumerate(pieces)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece, _ in sorted(pieces[first_plain:], key=lambda each: -each[1])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    return models.BPE(ids, merges, unk_token=_UNKNOWN, fuse_unk=True, byte_fallback=byte_fallback)
