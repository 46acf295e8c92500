"""Transformers' tokenizer files for a Vocabulary."""

import json
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from pegasus_jax.checkpoints.foreign.tokenizer_reading import (
    PIECES_FILE,
    PIPELINE_FILE,
    SETTINGS_FILE,
    PieceModel,
)
from pegasus_jax.text.ids import END_ID, PIECE_OFFSET, UNKNOWN_ID
from pegasus_jax.text.vocabulary import FIRST_PIECES, Vocabulary

_PAD, _END, _UNKNOWN = FIRST_PIECES[:3]
_MASKS = ("<mask_1>", "<mask_2>")
_RESERVED = tuple(f"<unk_{number}>" for number in range(2, PIECE_OFFSET))
_HIDDEN_NEWLINE = "\ufdd0"  # Unicode keeps it for a program's own use, and no rule changes it.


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
        "mask_token": _MASKS[1],
    }
    return {
        PIECES_FILE: vocabulary.model,
        SETTINGS_FILE: json.dumps(settings, indent=2).encode() + b"\n",
        PIPELINE_FILE: _pipeline(PieceModel.FromString(vocabulary.newline_model)).encode(),
    }


def tokenizer_caveats(vocabulary: Vocabulary) -> list[str]:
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
            f"its ids may differ. Encode with {PIECES_FILE}, and add {PIECE_OFFSET} to each id."
        )
    return caveats


def _pipeline(model: Any) -> str:
    special = (_PAD, _END, *_MASKS, *_RESERVED, _UNKNOWN)
    pieces = [(name, 0.0) for name in special] + [(p.piece, p.score) for p in model.pieces[3:]]
    is_bpe = model.trainer_spec.model_type == model.trainer_spec.BPE
    tokenizer = Tokenizer(_bpe(pieces) if is_bpe else models.Unigram(pieces, UNKNOWN_ID))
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
        for piece, _ in sorted(pieces[UNKNOWN_ID + 2 :], key=lambda each: -each[1])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    return models.BPE(ids, merges, unk_token=_UNKNOWN, fuse_unk=True)
