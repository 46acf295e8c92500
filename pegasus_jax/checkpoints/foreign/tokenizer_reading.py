"""A Vocabulary from Transformers' tokenizer files."""

import base64
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from pegasus_jax.checkpoints.foreign.folders import Folder
from pegasus_jax.checkpoints.foreign.tensors import listed
from pegasus_jax.errors import UserError, require
from pegasus_jax.text.ids import PIECE_OFFSET, UNKNOWN_ID
from pegasus_jax.text.vocabulary import FIRST_PIECES, Vocabulary

PIECES_FILE, PIPELINE_FILE = "spiece.model", "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
PieceModel: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]


def read_tokenizer(folder: Folder, settings: dict[str, Any]) -> Vocabulary:
    require(
        settings.get("offset", PIECE_OFFSET) == PIECE_OFFSET,
        f"Its {SETTINGS_FILE} has the offset {settings.get('offset')!r}, but PEGASUS's pieces are "
        f"moved up by {PIECE_OFFSET}. Use a model that has PEGASUS's ids.",
    )
    for key in ("mask_token", "mask_token_sent"):
        require(
            settings.get(key, True) is not None,
            f"Its {SETTINGS_FILE} has no {key}, which moves every id after it. Use a model that "
            "has PEGASUS's ids.",
        )
    if file := folder.find(PIECES_FILE):
        return Vocabulary.load(file)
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
    first = [piece for piece, _ in pieces[:2] + pieces[UNKNOWN_ID : UNKNOWN_ID + 2]]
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
    for piece, score in pieces[UNKNOWN_ID + 2 :]:
        model.pieces.add(piece=piece, score=score)

    normalizer = pipeline.get("normalizer") or {"normalizers": []}
    steps = {step["type"]: step for step in normalizer.get("normalizers", [normalizer])}
    # Replace and Strip tidy the spaces, which SentencePiece does by itself.
    unknown = steps.keys() - {"Precompiled", "Replace", "Strip"}
    require(not unknown, f"Its {PIPELINE_FILE} normalizes by {listed(unknown)}. {remedy}")
    rules = steps.get("Precompiled", {}).get("precompiled_charsmap") or ""
    model.normalizer_spec.precompiled_charsmap = base64.b64decode(rules)
    return model.SerializeToString()
