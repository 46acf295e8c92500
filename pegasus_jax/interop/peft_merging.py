"""A PEFT adapter laid over its base's tensors. Each is merged when it is read, and not kept."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pegasus_jax.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint
from pegasus_jax.errors import require
from pegasus_jax.interop.foreign_model import (
    ID_TABLES,
    Place,
    Shape,
    StoredTensor,
    TensorMap,
    Tensors,
    check_tensors,
    scatter_weight,
)
from pegasus_jax.interop.transformers_weights import (
    read_tensors,
    transformers_places,
    write_tensors,
)
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.family import family_named
from pegasus_jax.model.weights import by_name, nested
from pegasus_jax.text.ids import PAD_ID

PREFIX = "base_model.model."
DOWN, UP = ".lora_A.weight", ".lora_B.weight"
_TABLE_DOWN, _TABLE_UP = ".lora_embedding_A", ".lora_embedding_B"
_MAGNITUDE, _BIAS, _ROWS = ".lora_magnitude_vector", ".lora_B.bias", ".trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


@dataclasses.dataclass(frozen=True)
class PeftSettings:
    """The keys of adapter_config.json that bear on what it computes."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    rank_pattern: Mapping[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = dataclasses.field(default_factory=dict)
    modules_to_save: list[str] = dataclasses.field(default_factory=list)
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether each update is just a product, and all have one rank and one scale."""
        return not (self.use_dora or self.lora_bias or self.rank_pattern or self.alpha_pattern)

    def rank(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _for_module(self.alpha_pattern, module, self.lora_alpha)
        return alpha / self.rank(module) ** (0.5 if self.use_rslora else 1)

    def trained_ids(self, module: str) -> list[int]:
        ids = self.trainable_token_indices or []
        return _for_module(ids, module, []) if isinstance(ids, dict) else ids


class Overlay:
    """What an adapter's tensors do to a base, as PEFT loads them.

    `replaced` are those that take the place of one of the base's and differ from it, by its name.
    `updates` are the rest: factors, magnitudes and trained rows.
    """

    def __init__(self, base: Checkpoint, stored: Tensors, settings: PeftSettings) -> None:
        self._model, self._settings = base.about.model, settings
        theirs = family_named(self._model.family).transformers
        names = theirs.tensor_names(self._model).names
        # Transformers looks nothing up in `shared`. It counts only through what is tied to it.
        self._shared, self._tables = names["shared"], [names[role] for role in ID_TABLES]
        self._logit_bias = names.get("logit_bias", "")
        self._is_tied = theirs.ties_stacks or theirs.written(self._model)["tie_word_embeddings"]
        self._base = _tensors_of(base, self._shared, self._tables)

        loaded, copies = {}, {}
        self.updates: dict[str, Any] = {}
        for key, tensor in stored.items():
            if ".modules_to_save." in key:  # A copy's second name.
                continue
            plain = _WRAPPERS.sub("", key)
            name = plain.removeprefix(PREFIX)
            is_copied = any(f".{module}." in f".{name}" for module in settings.modules_to_save)
            if name not in self._base:
                self.updates[plain] = tensor
            elif is_copied and ".original_module." not in key:
                copies[name] = tensor
            else:
                loaded[name] = tensor
        # A module's copy is tied to nothing, and hides the original.
        found = _unlike(self._base, self._with_ties(_unlike(self._base, loaded)) | copies)
        self.replaced = {name: tensor for name, tensor in found.items() if name != self._shared}

    @property
    def rows(self) -> int:
        """Of the embedding, which may have been resized."""
        tensors = self._base | self.replaced
        shapes = {name: tensors[name].shape for name in self._tables}
        require(
            len(set(shapes.values())) == 1,
            f"It resizes the tables of its base, but not all alike: {shapes}. Save it again with "
            "save_embedding_layers=True, or merge it in PEFT.",
        )
        return shapes[self._tables[0]][0]

    def merged(self) -> tuple[ModelConfig, Tensors, TensorMap]:
        """The model that computes what PEFT does, as `read_tensors` gives it."""
        tensors, rows = self._base | self.replaced, self.rows
        tensors[self._shared] = tensors[self._tables[0]]
        if self._logit_bias in tensors:  # Transformers resizes it with the tables.
            bias = np.asarray(tensors[self._logit_bias])[..., :rows]
            tensors[self._logit_bias] = np.pad(bias, [(0, 0), (0, rows - bias.shape[-1])])
        shapes: dict[str, Shape] = {}
        for name in [name for name, tensor in tensors.items() if len(tensor.shape) == 2]:
            shapes |= self._set_rows(tensors, name) | self._add_product(tensors, name)
        check_tensors({key: Place((key,), shape) for key, shape in shapes.items()}, self.updates)

        # `shared` stands in for the tables that are left out.
        tensors[self._shared] = table = tensors[self._tables[0]]
        tensors = {k: x for k, x in tensors.items() if k not in self._tables or x is not table}
        return read_tensors(tensors, _sizes(self._model, rows))

    def _with_ties(self, loaded: dict[str, Any]) -> dict[str, Any]:
        """A table is loaded in place, so it changes all that are tied to it."""
        encoder, decoder, head = self._tables
        is_resized = any(tensor.shape != self._base[k].shape for k, tensor in loaded.items())
        tied = [self._shared, *([encoder, decoder] if self._is_tied or is_resized else [])]
        tied += [head] if self._is_tied and self._model.embeddings == "shared" else []
        found = [loaded[name] for name in tied if name in loaded]
        return loaded | (dict.fromkeys(tied, found[-1]) if found else {})

    def _set_rows(self, tensors: dict[str, Any], name: str) -> dict[str, Shape]:
        """Applies trainable_token_indices. Gives the shape that its tensor must have."""
        settings, owner = self._settings, name.removesuffix(".weight")
        if name in self._tables and PREFIX + owner + _ROWS not in self.updates:
            # PEFT gives all tables the rows of `shared`, unless some have other ids of their own.
            owner = self._shared.removesuffix(".weight")
            others = (settings.trained_ids(each.removesuffix(".weight")) for each in self._tables)
            if not self._is_tied or any(x and x != settings.trained_ids(owner) for x in others):
                return {}
        key, table, ids = PREFIX + owner + _ROWS, tensors[name], settings.trained_ids(owner)
        if key not in self.updates:
            return {}
        require(
            max(ids, default=0) < table.shape[0],
            f"Its trainable_token_indices go up to {max(ids, default=0):,}, but {name} has "
            f"{table.shape[0]:,} rows. Save it again with save_embedding_layers=True.",
        )
        tensors[name] = _lazy(_with_rows, table, ids, self.updates[key])
        return {key: (len(ids), table.shape[1])}

    def _add_product(self, tensors: dict[str, Any], name: str) -> dict[str, Shape]:
        """Applies LoRA or DoRA. Gives the shapes that their tensors must have."""
        settings, module, weight = self._settings, name.removesuffix(".weight"), tensors[name]
        key, updates = PREFIX + module, self.updates
        is_table = key + _TABLE_DOWN in updates
        down, up = (key + _TABLE_DOWN, key + _TABLE_UP) if is_table else (key + DOWN, key + UP)
        if down not in updates and up not in updates:
            return {}
        fan_out, fan_in = weight.shape[::-1] if is_table else weight.shape
        rank, scale = settings.rank(module), settings.scale(module)
        shapes: dict[str, Shape] = {down: (rank, fan_in), up: (fan_out, rank)}
        shapes |= {key + _MAGNITUDE: (fan_out,)} if settings.use_dora else {}
        tensors[name] = _lazy(_adapted, weight, is_table, scale, *map(updates.get, shapes))
        if settings.lora_bias:
            bias = self._logit_bias if name == self._tables[-1] else f"{module}.bias"
            require(
                bias in tensors,
                f"Its lora_bias is True, but {module} has no bias in this family, to add that to. "
                "Run it in PEFT, or train it without lora_bias.",
            )
            tensors[bias] = _lazy(_shifted, tensors[bias], scale, updates.get(key + _BIAS))
            shapes[key + _BIAS] = (fan_out,)
        return shapes


def _for_module(patterns: Mapping[str, Any], module: str, usual: Any) -> Any:
    """The value of the first pattern that matches the end of the module's name."""
    found = (x for pattern, x in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(found, usual)


def _sizes(model: ModelConfig, rows: int) -> ModelConfig:
    """Without what `read_tensors` tells from the tensors, since an adapter may change that."""
    defaults = family_named(model.family).defaults
    return dataclasses.replace(
        model,
        vocab_size=rows,
        embeddings="shared",
        logit_bias=False,
        position_frequencies=defaults.get("position_frequencies", "transformers"),
        start_token="embedding" if model.start_token == "zero" else model.start_token,
    )


def _unlike(base: Tensors, tensors: Tensors) -> dict[str, Any]:
    """In the base's order, in which the layers of one weight follow each other."""
    return {k: tensors[k] for k in base if k in tensors and not np.array_equal(tensors[k], base[k])}


def _lazy(change: Callable[..., np.ndarray], tensor: Any, *arguments: Any) -> StoredTensor:
    """`change` is handed a copy of its own, in fp32."""
    return StoredTensor(tensor.shape, lambda: change(_floats(tensor).copy(), *arguments))


def _floats(tensor: Any) -> np.ndarray:
    return np.asarray(tensor, np.float32)


def _with_rows(table: np.ndarray, ids: list[int], rows: Any) -> np.ndarray:
    table[ids] = _floats(rows)
    return table


def _shifted(bias: np.ndarray, scale: float, update: Any) -> np.ndarray:
    return bias + scale * _floats(update)


def _adapted(
    weight: np.ndarray, is_table: bool, scale: float, down: Any, up: Any, magnitude: Any = None
) -> np.ndarray:
    by_output = weight.T if is_table else weight
    by_output += (scale * _floats(up)) @ _floats(down)
    if magnitude is not None:
        by_output *= (_floats(magnitude) / np.linalg.norm(by_output, axis=1))[:, None]
    return weight


def _tensors_of(base: Checkpoint, shared: str, tables: list[str]) -> dict[str, Any]:
    """As export writes them, but with every table's name. Only one weight is held at a time."""
    about, model = base.about, base.about.model
    places, read = transformers_places(model), base.read_foreign or _reader_of(base)

    @functools.lru_cache(maxsize=1)
    def layers_of(weight: str) -> dict[str, np.ndarray]:
        return scatter_weight(places[weight], read(weight))

    def stored(weight: str, name: str) -> StoredTensor:
        return StoredTensor(places[weight].shape, lambda: layers_of(weight)[name])

    imported = (stage.get("positions", 0) for stage in about.origin)
    positions = max(about.input_length, about.target_length, *imported)
    # Given no weights, it writes the sinusoids, and zeros for the biases that this model lacks.
    unheld = write_tensors({}, model, positions)
    tensors: dict[str, Any] = {name: x for name, x in unheld.items() if name not in tables}
    tensors |= {name: stored(weight, name) for weight in places for name in places[weight].names}
    encoder, decoder, head = tables
    tensors |= {name: tensors.get(name, tensors[encoder]) for name in (decoder, head)}
    if model.start_token == "zero":
        pad = family_named(model.family).transformers.their_id(PAD_ID)
        tensors[decoder] = _lazy(_with_rows, tensors[decoder], [pad], 0)
    return tensors | {shared: tensors[encoder]}


def _reader_of(base: Checkpoint) -> Callable[[str], np.ndarray]:
    """Reads one whole weight of a checkpoint in our format, without waiting for other hosts."""

    def read(name: str) -> np.ndarray:
        import jax
        import orbax.checkpoint as ocp

        from pegasus_jax.checkpoints.arrays import checksums

        wanted = nested({name: ocp.RestoreArgs(restore_type=np.ndarray)})
        arguments = ocp.args.PyTreeRestore(wanted, restore_args=wanted, partial_restore=True)
        try:
            found = ocp.PyTreeCheckpointHandler().restore(base.path / "weights", args=arguments)
        except Exception as error:  # Orbax and TensorStore raise many kinds, Exception itself too.
            raise DamagedCheckpoint(base.path, repr(error.__cause__ or error)) from error
        if not checksums({"weights": jax.device_put(found)}).items() <= base.checksums.items():
            raise DamagedCheckpoint(base.path, f"{name} is not the array that was saved")
        return by_name(found)[name]

    return read
