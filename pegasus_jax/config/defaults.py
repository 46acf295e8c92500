"""What a run takes for the settings that it was not given, layer by layer."""

from typing import Any

from pegasus_jax.checkpoints import warm_start
from pegasus_jax.checkpoints.checkpoint import Checkpoint, Description
from pegasus_jax.config.sections import RunConfig, TrainingStage, default_values, section_values
from pegasus_jax.config.table import rule
from pegasus_jax.data.config import DataConfig
from pegasus_jax.errors import require
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.family import family_named, family_names, pattern_of
from pegasus_jax.runtime import paths

Values = dict[str, Any]  # By gin name.

ROWS_PER_DEVICE = 8
STAGE_DEFAULTS: dict[str, dict[str, Any]] = {
    "finetune": {"Step.label_smoothing": 0.1, "Data.target_length": 128}
}
# These teach a tiny model to copy within minutes: see docs/results.md.
_SHORT_WINDOWS = {
    "Objective.long_documents": "window",
    "Objective.unmasked_share": 0.7,
    "Objective.score_noise": 0.2,
    "Data.input_length": 64,
    "Data.target_length": 24,
}
_LONG_INPUTS = {"pretrain": 4096, "finetune": 16_384}  # The PEGASUS-X paper's.
_LONG_TOKENS_PER_DEVICE, _LONG_GROUPS, _SHORTEST_GROUP = 32_768, 5, 512


def complete(
    config: RunConfig,
    stage: TrainingStage,
    source: Checkpoint | None,
    resumed: Checkpoint | None,
    *,
    row_shards: int,
    makes_gaps: bool,
) -> RunConfig:
    """Each layer lies over those before it, and gin and the flags lie over all."""
    groups = row_shards * config.step.microbatches
    ours = STAGE_DEFAULTS.get(stage, {}) | {"Training.batch_size": ROWS_PER_DEVICE * groups}
    family = family_named(config.given.get("Model.family", ModelConfig.family))
    ours |= {"Data.pack": False} if config.calibration.candidates else {}
    config = config.with_defaults(ours | _of_model(family.defaults))
    if resumed:
        return _resuming(config, resumed)
    if source:
        config = config.with_defaults(_from_source(config, source))

    # These follow from what has been chosen by now.
    config = config.with_defaults(_of_conversion(config, source))
    if pattern_of(config.model).is_local:
        config = config.with_defaults(_for_long_documents(config, stage, groups))
    elif makes_gaps and _is_tiny_and_plain(config):
        config = config.with_defaults(_SHORT_WINDOWS)
    for name, length in config.data.sequence_length.items():
        key = f"Data.{name.removesuffix('s')}_length"
        length = config.model.within_positions(length, is_input=name == "inputs")
        config = config.with_defaults({key: length})
    return config


def to_use(about: Description, config: RunConfig) -> Values:
    """For going on with the task that a checkpoint has learned."""
    decoding = about.decoding.under(config.given_decoding())
    return section_values("Decoding", decoding) | {
        "Data.language": about.given_language or DataConfig.language,
        "Data.input_length": about.input_length,
        "Data.target_length": about.target_length,
        "Data.preferred_fields": about.fields,
        "Data.prefix": about.prefix,
        "Data.truncation_side": about.truncation_side,
        "Data.long_documents": about.long_documents,
    }


def settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """A setting that its release lacked was at its default."""
    defaults, stored = default_values(), checkpoint.about.run["config"]
    unknown = ", ".join(key for key in stored if key not in defaults)
    require(
        not unknown,
        f"{checkpoint.path} was saved by a release with other settings ({unknown}). Resume with "
        "that release, or start a new --workdir with --init-from this one.",
    )
    return defaults | stored


def _resuming(config: RunConfig, resumed: Checkpoint) -> RunConfig:
    earlier = settings_of(resumed)
    kept = (key for key in earlier if rule(key).inherited != "never")
    decoding = section_values("Decoding", resumed.about.decoding.under(config.given_decoding()))
    config = config.with_defaults({key: _tuples(earlier[key]) for key in kept} | decoding)
    # Whether a/b is a path or a hub name depends on a folder that may have come or gone.
    then, now = earlier["Training.init_from"], config.training.init_from
    is_same = then and now and paths.as_path(then) == paths.as_path(now)
    return config.with_bound({"Training.init_from": then}) if is_same else config


def _from_source(config: RunConfig, source: Checkpoint) -> Values:
    """Calibration goes on with the source's task. Other runs begin one of their own."""
    theirs = to_use(source.about, config)
    if not config.calibration.candidates:
        theirs = {key: value for key, value in theirs.items() if rule(key).inherited == "always"}
    if config.lora.rank and source.about.adaptation:
        theirs |= section_values("Lora", source.about.adaptation.lora)
    return theirs | _of_model(vars(warm_start.shortened(source, config.training.kept_layers)))


def _of_conversion(config: RunConfig, source: Checkpoint | None) -> Values:
    """A PEGASUS becomes what its settings make it, once: its checkpoints then name that family."""
    usual, given = ModelConfig.family, config.given.get("Model.family")
    if source and source.about.model.family != usual:
        return {}
    model = config.model
    implied = next((x for x in family_names() if family_named(x).is_implied_by(model)), usual)
    require(
        given != usual or implied == usual,
        f"Model.family is {usual!r}, but the other settings make this a "
        f"{family_named(implied).title}. Set Model.family to {implied!r}, or leave it out.",
    )
    name = given or implied
    return _of_model({**family_named(name).on_conversion, "family": name})


def _for_long_documents(config: RunConfig, stage: TrainingStage, groups: int) -> Values:
    lengths = {"Data.input_length": _LONG_INPUTS[stage], "Data.target_length": 256}
    lengths = {} if config.calibration.candidates else lengths  # Which keeps its source's.
    model, length = config.model, config.with_defaults(lengths).data.input_length
    block = pattern_of(model).attentions(length)[0][0]
    rows = min(max(_LONG_TOKENS_PER_DEVICE // length, 1), ROWS_PER_DEVICE)
    halvings = (length // max(block, _SHORTEST_GROUP)).bit_length()
    is_extended = model.learned_positions and model.block_size and not config.lora.rank
    return lengths | {
        "Data.pack": False,
        "Data.length_groups": min(max(halvings, 1), _LONG_GROUPS),
        "Training.batch_size": rows * groups,
        "Model.learned_positions": max(model.learned_positions, length if is_extended else 0),
    }


def _is_tiny_and_plain(config: RunConfig) -> bool:
    is_chosen = any(key.startswith("Objective.") or key in _SHORT_WINDOWS for key in config.bound)
    is_tiny = config.model.hidden_size <= ModelConfig.hidden_size
    return is_tiny and not (is_chosen or config.training.init_from)


def _of_model(settings: Any) -> Values:
    return {f"Model.{name}": value for name, value in settings.items()}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
