"""Opens a checkpoint of the released TensorFlow code."""

import functools
import logging
import re
from typing import Any

import numpy as np

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.errors import UserError, require
from pegasus_jax.interop.folders import Folder
from pegasus_jax.interop.foreign_model import (
    StoredTensor,
    Tensors,
    Vocab,
    check_tensors,
    check_vocabulary,
    foreign_checkpoint,
    places_of,
)
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.family import TensorNames
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.display import quiet_tensorflow
from pegasus_jax.text.vocabulary import SentencePieceVocabulary, Vocabulary

log = logging.getLogger(__name__)

_VOCABULARY_FILES = ("spiece.model", "c4.unigram.newline.10pct.96000.model")
_LAYER = "{stack}/layer_{index}/"
_NAMES = TensorNames(
    names={
        "embedding": "embeddings/weights",
        "final_norm": "{stack}/LayerNorm",
        "self_attention/norm": _LAYER + "self_attention/LayerNorm",
        "self_attention/query": _LAYER + "self_attention/q_proj",
        "self_attention/key": _LAYER + "self_attention/k_proj",
        "self_attention/value": _LAYER + "self_attention/v_proj",
        "self_attention/output": _LAYER + "self_attention/output_proj",
        "cross_attention/norm": _LAYER + "memory_attention/LayerNorm",
        "cross_attention/query": _LAYER + "memory_attention/q_proj",
        "cross_attention/key": _LAYER + "memory_attention/k_proj",
        "cross_attention/value": _LAYER + "memory_attention/v_proj",
        "cross_attention/output": _LAYER + "memory_attention/output_proj",
        "feed_forward/norm": _LAYER + "ffn/LayerNorm",
        "feed_forward/expand": _LAYER + "ffn/dense",
        "feed_forward/contract": _LAYER + "ffn/dense_1",
    },
    norm_endings={"scale": "/gamma", "bias": "/beta"},
    dense_endings={"kernel": "/kernel", "bias": "/bias"},
)
_FIRST_KERNEL = "encoder/layer_0/ffn/dense/kernel"
_HEAD_WIDTH = 64  # Of BASE and LARGE. The variables do not show it.


def find_prefix(path: paths.Path) -> paths.Path | None:
    """DIR/model.ckpt-STEP, given that, one of its files, or a folder: then its latest step."""
    names = paths.names_in(path)
    if not names and _has_parent(path):
        stem = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path.name)
        return path.parent / stem if paths.exists(path.parent / f"{stem}.index") else None
    stems = [
        stem
        for stem in (name.removesuffix(".index") for name in names if name.endswith(".index"))
        if any(name.startswith(f"{stem}.data-") for name in names)
    ]
    return path / max(stems, key=_step_in) if stems else None


def open_tensorflow(folder: Folder, vocab: Vocab, stem: str) -> Checkpoint:
    vocabulary = _find_vocabulary(folder, vocab)
    shards = [name for name in paths.names_in(folder.path) if name.startswith(f"{stem}.data-")]
    files = [f"{stem}.index", *shards]
    index, *_ = (folder.get(name) for name in files)
    variables = _read_variables(str(index).removesuffix(".index"))
    step = variables.pop("global_step", None)
    tensors = {name: tensor for name, tensor in variables.items() if "Adafactor" not in name}
    model = _model_of(tensors)
    places = places_of(model, _NAMES)
    check_tensors(places, tensors)
    check_vocabulary(vocabulary, model, spare=0)
    origin: dict[str, Any] = {"source_format": "TensorFlow", "init_from": str(folder.path / stem)}
    origin |= {"steps": int(np.asarray(step))} if step else {}
    return foreign_checkpoint(
        folder, files, tensors, places, origin, model=model, vocabulary=vocabulary
    )


def _has_parent(path: paths.Path) -> bool:
    """The top of a bucket has none."""
    return "/" in str(path).removeprefix("gs://")


def _step_in(stem: str) -> int:
    ending = stem.rpartition("-")[2]
    return int(ending) if ending.isdecimal() else 0


def _find_vocabulary(folder: Folder, vocab: Vocab) -> Vocabulary:
    # The release keeps one vocabulary above the folders of its fine-tuned models.
    places = [folder.path, *([folder.path.parent] if _has_parent(folder.path) else [])]
    for file in (place / name for place in places for name in _VOCABULARY_FILES):
        if paths.exists(file):
            return SentencePieceVocabulary.load(file)
    if vocab:
        return vocab if isinstance(vocab, Vocabulary) else SentencePieceVocabulary.load(vocab)
    raise UserError(
        f"It has no vocabulary. Put {' or '.join(_VOCABULARY_FILES)} in that folder or the one "
        "above it, or give it as --vocab."
    )


def _read_variables(prefix: str) -> dict[str, StoredTensor]:
    with quiet_tensorflow():
        import tensorflow as tf

    def guarded(work: Any, *arguments: str) -> Any:
        try:
            return work(*arguments)
        except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise UserError(f"TensorFlow finds it damaged: {cause}. Copy it again.") from error

    reader = guarded(tf.train.load_checkpoint, prefix)
    return {
        name: StoredTensor(tuple(shape), functools.partial(guarded, reader.get_tensor, name))
        for name, shape in reader.get_variable_to_shape_map().items()
    }


def _model_of(tensors: Tensors) -> ModelConfig:
    for name in (_NAMES.names["embedding"], _FIRST_KERNEL):
        require(
            name in tensors and len(tensors[name].shape) == 2,
            f"It lacks the matrix {name}. Name a checkpoint of google-research/pegasus.",
        )
    ids, hidden = tensors[_NAMES.names["embedding"]].shape
    require(
        hidden % _HEAD_WIDTH == 0,
        f"Its hidden size, {hidden}, is no multiple of the released models' head width, "
        f"{_HEAD_WIDTH}, so its heads are unknown. Convert it to Transformers' format first.",
    )
    heads = hidden // _HEAD_WIDTH
    if heads not in (12, 16):
        log.warning(
            "This is neither BASE nor LARGE, and its variables do not give the number of heads. "
            f"Taking {heads}, each {_HEAD_WIDTH} wide: with another number its output is wrong."
        )

    def depth(stack: str) -> int:
        layers = {name.split("/")[1] for name in tensors if name.startswith(f"{stack}/layer_")}
        return max(1, len(layers))

    return ModelConfig(
        vocab_size=ids,
        hidden_size=hidden,
        ffn_size=tensors[_FIRST_KERNEL].shape[1],
        heads=heads,
        encoder_layers=depth("encoder"),
        decoder_layers=depth("decoder"),
        position_frequencies="tensorflow",
        start_token="zero",
        layer_norm_epsilon=1e-12,
    )
