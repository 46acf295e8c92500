"""Opens a checkpoint of T5X's T5: a tree in msgpack, whose larger arrays are zarr folders."""

import dataclasses
import functools
import logging
import re
import tokenize
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorstore
from flax import serialization, traverse_util
from gin import config_parser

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
from pegasus_jax.interop.tokenizer_files import given_vocabulary
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.family import TensorNames, family_named
from pegasus_jax.runtime import paths
from pegasus_jax.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_STEP = re.compile(r"checkpoint_(\d+)")
_TREE_FILE, _ORBAX_FOLDER, _ZARR_HEADER = "checkpoint", "state", ".zarray"
_VOCABULARY_FILES = ("spiece.model", "sentencepiece.model")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_LAYER = "{stack}/layers_{index}/"
_PROJECTIONS = {"query": "query", "key": "key", "value": "value", "output": "out"}
_ATTENTIONS = {
    "encoder/self_attention": ("attention", "pre_attention_layer_norm"),
    "decoder/self_attention": ("self_attention", "pre_self_attention_layer_norm"),
    "decoder/cross_attention": ("encoder_decoder_attention", "pre_cross_attention_layer_norm"),
}
_EMBEDDING, _OUTPUT = "token_embedder/embedding", "decoder/logits_dense/kernel"
_POSITIONS = "{stack}/relpos_bias/rel_embedding"


def find_step(path: paths.Path) -> paths.Path | None:
    """MODEL_DIR/checkpoint_STEP, given that or the model directory: then its latest step."""
    names = paths.names_in(path)
    is_named = _STEP.fullmatch(path.name) or any(name.startswith("target.") for name in names)
    if is_named and {_TREE_FILE, _ORBAX_FOLDER} & set(names):
        return path
    steps = {int(found[1]): found[0] for found in map(_STEP.fullmatch, names) if found}
    latest_first = (find_step(path / steps[step]) for step in sorted(steps, reverse=True))
    return next(filter(None, latest_first), None)


def open_t5x(folder: Folder, vocab: Vocab = None) -> Checkpoint:
    """`folder` is one step."""
    tree_file, leaves = _read_tree(folder.path)
    files, tensors = [tree_file], {}
    for name, leaf in leaves.items():
        if name.startswith("target/"):
            tensors[name.removeprefix("target/")], own = _tensor(tree_file.parent, name, leaf)
            files += own
    model = _model_of(tensors)
    places = places_of(model, _tensor_names(model))
    for name, place in places.items():
        if name.endswith(("positions", "output_embedding")):  # The buckets, or the ids, come last.
            places[name] = place._replace(shape=place.shape[::-1], transposed=True)
    check_tensors(places, tensors)
    _check_settings(_near(folder.path, "config.gin"), model)
    vocabulary = _find_vocabulary(folder.path, vocab, model)
    require(
        vocabulary.kind == "t5",
        "Its vocabulary is not of T5's kind. Use the SentencePiece model that it was trained with.",
    )
    check_vocabulary(vocabulary, model)

    step = _STEP.fullmatch(folder.path.name)
    origin = {"source_format": "T5X", "steps": int(step[1]) if step else 0}
    opened = foreign_checkpoint(
        folder, [], tensors, places, origin, model=model, vocabulary=vocabulary
    )
    checksums = {str(x.relative_to(folder.path)): int(paths.checksum(x), 16) for x in files}
    return dataclasses.replace(opened, checksums=checksums)


def _read_tree(step: paths.Path) -> tuple[paths.Path, dict[str, Any]]:
    """Its file, and its leaves by names such as target/token_embedder/embedding."""
    is_orbax = _TREE_FILE not in paths.names_in(step)
    folder = Folder(step / _ORBAX_FOLDER if is_orbax else step)
    require(
        not {"manifest.ocdbt", "ocdbt.process_0"} & set(paths.names_in(folder.path)),
        "Orbax saved it in its OCDBT layout, which is not read. Save it again with T5X's own "
        "Checkpointer, or convert it to Transformers' format.",
    )
    content = folder.get(_TREE_FILE).read_bytes()
    try:
        tree = serialization.msgpack_restore(content)
        require(
            is_orbax or tree.get("version") in (2, 3),
            f"Its version is {tree.get('version')!r}, and only T5X's versions 2 and 3 are read. "
            "Convert it to Transformers' format first.",
        )
        leaves = traverse_util.flatten_dict(
            tree if is_orbax else tree["optimizer"], is_leaf=lambda _, x: "kvstore" in x, sep="/"
        )
    except UserError:
        raise
    except Exception as error:  # Unpacking damaged bytes can raise any kind.
        raise UserError(f"Its file {_TREE_FILE} is damaged. Copy it again.") from error
    return folder.path / _TREE_FILE, leaves


def _tensor(folder: paths.Path, name: str, leaf: Any) -> tuple[StoredTensor, list[paths.Path]]:
    """With its own files. Of a TensorStore spec, only the name of the array's folder is taken."""
    match leaf:
        case np.ndarray():
            _require_floats(name, leaf.dtype.name)
            return StoredTensor(leaf.shape, lambda: leaf), []
        case {"kvstore": {"path": str(place)}} | {"path": str(place)} | str(place):
            place = place.removeprefix("PLACEHOLDER://").removesuffix("/")  # Orbax's leaves.
        case _:
            raise UserError(f"Its {name} is not an array. Copy it again.")
    require(
        bool(re.fullmatch(r"\w[^/\\\0]*", place)),
        f"It refers to {place!r}, which is outside its folder. Save the model again.",
    )
    array = folder / place
    chunks = [array / x for x in paths.names_in(array) if re.fullmatch(r"\d+(\.\d+)*", x)]
    header = _read_zarr(array, [], lambda store: store)
    _require_floats(name, header.dtype.name)
    read = functools.partial(_read_zarr, array, chunks, np.asarray)
    return StoredTensor(header.shape, read), [array / _ZARR_HEADER, *chunks]


def _read_zarr(array: paths.Path, chunks: list[paths.Path], take: Callable[[Any], Any]) -> Any:
    """TensorStore gets the files in memory, so that nothing in them can lead it elsewhere."""
    store = tensorstore.KvStore.open("memory://").result()
    try:
        for file in (array / _ZARR_HEADER, *chunks):
            store[file.name] = paths.read_bytes(file)
        # Otherwise a chunk that was never copied would be read as zeros.
        spec = {"driver": "zarr", "fill_missing_data_reads": False}
        return take(tensorstore.open(spec, kvstore=store).result())
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise UserError(
            f"Its {array.name} is damaged, or lacks a file. Copy it again, with its hidden "
            f"{_ZARR_HEADER}."
        ) from error


def _require_floats(name: str, dtype: str | None) -> None:
    require(
        dtype in _FLOATS,
        f"Its {name} has the type {dtype}, and only {', '.join(_FLOATS)} are read. Save it again "
        "as one of those.",
    )


def _model_of(tensors: Tensors) -> ModelConfig:
    require(
        not any(re.match(r"encoder/(encoder|layers_0)/relpos_bias/", name) for name in tensors),
        "Each of its layers has a relpos_bias of its own, as in scalable_t5 and umT5, but here a "
        "stack has one. Name a checkpoint of t5x/examples/t5.",
    )

    def shape(name: str) -> tuple[int, ...]:
        require(
            name in tensors and len(tensors[name].shape) == 2,
            f"It lacks the matrix {name}. Name a checkpoint of t5x/examples/t5.",
        )
        return tensors[name].shape

    def depth(stack: str) -> int:
        layers = {name.split("/")[1] for name in tensors if name.startswith(f"{stack}/layers_")}
        return max(1, len(layers))

    ids, hidden = shape(_EMBEDDING)
    heads, buckets = shape(_POSITIONS.format(stack="encoder"))
    all_heads = shape("encoder/layers_0/attention/query/kernel")[1]
    settings: dict[str, Any] = {
        "vocab_size": ids,
        "hidden_size": hidden,
        "ffn_size": shape("encoder/layers_0/mlp/wo/kernel")[0],
        "heads": heads,
        "head_width": 0 if all_heads == hidden else all_heads // max(heads, 1),
        "encoder_layers": depth("encoder"),
        "decoder_layers": depth("decoder"),
        "position_buckets": buckets,
        "activation": "gated_gelu" if "encoder/layers_0/mlp/wi_0/kernel" in tensors else "relu",
        "embeddings": "own_output" if _OUTPUT in tensors else "shared",
        "scale_output": _OUTPUT not in tensors,
    }
    return ModelConfig(**{**family_named("t5").defaults, **settings}, family="t5")


def _tensor_names(model: ModelConfig) -> TensorNames:
    names = {
        "embedding": _EMBEDDING,
        "output_embedding": _OUTPUT,
        "positions": _POSITIONS,
        "final_norm": "{stack}/{stack}_norm",
        "feed_forward/norm": _LAYER + "pre_mlp_layer_norm",
        "feed_forward/gate": _LAYER + "mlp/wi_0",
        "feed_forward/expand": _LAYER + ("mlp/wi" if model.activation == "relu" else "mlp/wi_1"),
        "feed_forward/contract": _LAYER + "mlp/wo",
    }
    for part, (attention, norm) in _ATTENTIONS.items():
        names[f"{part}/norm"] = _LAYER + norm
        names |= {f"{part}/{our}": f"{_LAYER}{attention}/{x}" for our, x in _PROJECTIONS.items()}
    return TensorNames(names, {"scale": "/scale"}, {"kernel": "/kernel"})


class _GinValues(config_parser.ParserDelegate):
    """For gin's parser alone, which imports and calls nothing that a file names."""

    def __init__(self) -> None:
        self.by_name: dict[str, Any] = {}

    def configurable_reference(self, name: str, evaluate: bool) -> str:
        return f"@{name}"

    def macro(self, name: str) -> Any:
        return self.by_name.get(name, f"%{name}")  # Gin writes the macros first.


def _check_settings(file: paths.Path | None, model: ModelConfig) -> None:
    """Those that no shape shows."""
    activations = ("relu",) if model.activation == "relu" else ("gelu", "linear")
    computed = {
        "T5Config.mlp_activations": activations,
        "MlpBlock.activations": activations,
        ".max_distance": model.position_reach,
        "LayerNorm.epsilon": model.layer_norm_epsilon,
    }
    stated = _read_gin(file) if file else {}
    for name, value in stated.items():
        for ours in (ours for ending, ours in computed.items() if name.endswith(ending)):
            require(
                ours == (tuple(value) if isinstance(value, list) else value),
                f"{file} sets {name} to {value!r}, but these weights are read only with {ours!r}. "
                "Use a model that has that.",
            )
    if not any(name.endswith("T5Config.mlp_activations") for name in stated):
        log.warning(
            f"No config.gin gives this model's T5Config. Taking T5's usual: the activations "
            f"{activations} and a max_distance of {model.position_reach}. With others its output "
            "is wrong."
        )


def _read_gin(file: paths.Path) -> dict[str, Any]:
    values = _GinValues()
    try:
        for each in config_parser.ConfigParser(paths.read_bytes(file).decode(), values):
            if isinstance(each, config_parser.BindingStatement):
                name = f"{each.scope}/{each.selector}.{each.arg_name}"
                values.by_name[name.strip("/.")] = each.value
    except (SyntaxError, ValueError, tokenize.TokenError) as error:
        raise UserError(f"{file} is not in gin's syntax. Mend it, or move it away.") from error
    return values.by_name


def _find_vocabulary(step: paths.Path, vocab: Vocab, model: ModelConfig) -> Vocabulary:
    if file := _near(step, *_VOCABULARY_FILES):
        return Vocabulary.load(file)
    if vocab:
        return given_vocabulary(vocab, ("t5",), model.vocab_size)
    raise UserError(
        f"It has no vocabulary. Put {' or '.join(_VOCABULARY_FILES)} in that folder or the one "
        "above it, or give it as --vocab."
    )


def _near(step: paths.Path, *names: str) -> paths.Path | None:
    """The first of these files in the step, or else in the model directory."""
    has_parent = "/" in str(step).removeprefix("gs://")  # The top of a bucket has none.
    files = (x / name for x in ([step, step.parent] if has_parent else [step]) for name in names)
    return next(filter(paths.exists, files), None)
