"""What a file in families/ declares. A checkpoint names its family, in `Model.family`."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from pegasus_jax import families
from pegasus_jax.errors import require, suggest
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.parts import Parts
from pegasus_jax.model.parts.patterns import Pattern

ANY_SIZE = range(1, 1 << 31)
Config = Mapping[str, Any]  # Transformers' config.json.


class TensorNames(NamedTuple):
    """What a format calls our weights. Their shapes follow from the parts."""

    # By our name, with its stack or without. {stack} is encoder or decoder, and {index} counts
    # the layers. In Transformers, "shared" stands in for the tables of ids that a file lacks.
    names: Mapping[str, str]
    # For a norm's or a projection's name: what follows it, by the kind of weight.
    norm_endings: Mapping[str, str]
    dense_endings: Mapping[str, str]
    transposed: bool = False  # Whether a kernel has its outputs first.
    lacked_positions: int = 0  # How many of the unused rows before ours its table is without.

    def with_names(self, more: Mapping[str, str]) -> "TensorNames":
        return self._replace(names={**self.names, **more})


@dataclasses.dataclass(frozen=True)
class TransformersClass:
    """The family in Transformers, whose model_type is the family's name. Ids are as it has them."""

    architecture: str
    sizes: Mapping[str, str]  # The keys of config.json that give a `Model` setting.
    # Those that choose among its values: the setting, and our value for each of theirs.
    choices: Mapping[str, tuple[str, Mapping[Any, Any]]]
    defaults: Mapping[str, Any]  # What Transformers takes where a key is left out.
    fixed: Mapping[str, Any]  # Keys that can have only one value here.
    limits: Mapping[str, Container[Any]]  # The `Model` settings that it cannot follow freely.
    tensor_names: Callable[[ModelConfig], TensorNames]
    token_ids: Mapping[str, int]  # In both config.json and the generation settings.
    written: Callable[[ModelConfig], Config]  # The other keys that export writes.
    # A config.json with the keys that Transformers derives from others.
    completed: Callable[[Config], Config] = lambda config: config
    epsilon_key: str | None = None  # Of its norms. Without one, it is PyTorch's.
    other_types: tuple[str, ...] = ()  # Further values of model_type that compute the same.
    unread_tensors: tuple[str, ...] = ()  # That released files hold, and Transformers passes over.
    ties_stacks: bool = False  # Whether both take the shared table, even if the logits do not.
    first_ids: tuple[int, ...] = ()  # Its ids for our 0, 1 and so on, where they differ.
    has_ctranslate2: bool = True  # Whether that library's converter knows it.

    def their_id(self, ours: int) -> int:
        return self.first_ids[ours] if ours < len(self.first_ids) else ours

    def our_id(self, theirs: int) -> int:
        return self.first_ids.index(theirs) if theirs in self.first_ids else theirs


@dataclasses.dataclass(frozen=True)
class Family:
    title: str
    parts: Parts
    defaults: Mapping[str, Any]  # Of the `Model` settings, where they are not ModelConfig's.
    vocabularies: tuple[str, ...]  # The kinds that suit its ids in Transformers, its own first.
    transformers: TransformersClass
    # Settings that name no family are a PEGASUS's, unless this holds for them.
    is_implied_by: Callable[[ModelConfig], bool] = lambda model: False
    # What a model takes as it becomes one of this family. No weight's shape may depend on it.
    on_conversion: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def family_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(families.__path__)]


@functools.cache
def family_named(name: str) -> Family:
    names = family_names()
    require(name in names, f"Model.family cannot be {name!r}. {suggest(name, names)}")
    return importlib.import_module(f"pegasus_jax.families.{name}").FAMILY


def pattern_of(model: ModelConfig) -> Pattern:
    return family_named(model.family).parts.pattern(model)


def biases_scores(model: ModelConfig) -> bool:
    return family_named(model.family).parts.positions(model).biases_scores
