"""The benchmarks' models, with the same random weights for us and for the peers."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.turns import Round
from pegasus_jax.families import t5
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.runtime.memory import keep_freed_memory

MODELS = {
    "small": ModelConfig(16103, 256, 1024, 4, 4, 4),
    "base": ModelConfig(96103, 768, 3072, 12, 12, 12),
    "large": ModelConfig(96103, 1024, 4096, 16, 16, 16),
    "t5_small": ModelConfig(32128, 512, 2048, 8, 6, 6, **t5.FAMILY.defaults, family="t5"),
}
POSITIONS = 512
DROPOUT = 0.1


def our_weights(model: ModelConfig) -> tuple[Any, Any]:
    """On one device, in a process that is set up as our commands set up theirs."""
    import jax

    from pegasus_jax.model.weights import abstract_weights
    from pegasus_jax.runtime import hosts
    from pegasus_jax.runtime.hardware import MeshConfig
    from pegasus_jax.runtime.sharding import make_mesh

    keep_freed_memory()
    hosts.connect()
    mesh, rng = make_mesh(MeshConfig(), jax.devices()[:1]), np.random.default_rng(0)

    def draw(path: Any, leaf: Any) -> jax.Array:
        values = (rng.random(leaf.shape, np.float32) - 0.5) * (12 / model.hidden_size) ** 0.5
        if model.family == "t5" and "query" in jax.tree_util.keystr(path):
            values /= model.head_size**0.5  # Or tiny attention weights would slow PyTorch down.
        return jax.device_put(values + (path[-1].key == "scale"), leaf.sharding)

    return jax.tree.map_with_path(draw, abstract_weights(model, mesh)), mesh


def save_for_peers(model: ModelConfig, folder: Path) -> None:
    import jax
    import safetensors.numpy

    from pegasus_jax.interop.transformers_format import write_config
    from pegasus_jax.interop.transformers_weights import write_tensors

    tensors = write_tensors(jax.device_get(our_weights(model)[0]), model, POSITIONS)
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    dropouts = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), DROPOUT)
    (folder / "config.json").write_text(json.dumps(write_config(model, POSITIONS) | dropouts))


def save_transformers_own(model: ModelConfig, folder: Path) -> None:
    """With weights that Transformers draws, since converting ours needs more libraries."""
    import transformers

    transformers.logging.disable_progress_bar()
    settings: dict[str, Any] = {"vocab_size": model.vocab_size, "d_model": model.hidden_size}
    for stack in "encoder", "decoder":
        settings[f"{stack}_layers"] = getattr(model, f"{stack}_layers")
        settings[f"{stack}_ffn_dim"] = model.ffn_size
        settings[f"{stack}_attention_heads"] = model.heads
    settings |= dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), DROPOUT)
    settings |= {"activation_function": model.activation, "scale_embedding": model.scale_embedding}
    if model.block_size:
        settings |= {"block_size": model.block_size, "num_global_tokens": model.global_tokens}
    kind = model.family
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)


def torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def transformers_model(folder: Path, **settings: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, **settings)


def random_ids(model: ModelConfig, rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(107, model.vocab_size, (rows, length), np.int32)


def matmul() -> Round:
    """This machine's rate for large products, in the type that training uses on it."""
    import jax
    import jax.numpy as jnp

    from pegasus_jax.runtime import hosts

    keep_freed_memory()
    hosts.connect()
    on_cpu = jax.default_backend() == "cpu"
    size, dtype = (2048, jnp.float32) if on_cpu else (16384, jnp.bfloat16)
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)

    def multiply() -> tuple[float, None]:
        jax.block_until_ready([x @ x for _ in range(3)])
        return 3 * 2 * size**3, None

    return multiply
