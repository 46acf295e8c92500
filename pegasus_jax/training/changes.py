"""Which settings a run keeps when it resumes, and which may differ."""

from collections.abc import Mapping
from typing import Any

from pegasus_jax import paths
from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.data.config import TFDS_PREFIX
from pegasus_jax.errors import require
from pegasus_jax.training.config import default_values

# Anything else would change what the weights or the saved data position mean.
_FREE = (
    *("Optimizer", "Checkpoints", "Hardware", "Mesh", "Compute", "Decoding"),
    "Data.mixture",  # Its weights; its tasks are checked against the position.
    "Data.modules",
    "Data.skip_bad_rows",
    "Data.tfds_dir",  # The manifest checks the contents.
    "Data.vocab_pieces",  # Every --model sets it, whether or not a vocabulary was trained.
    "Step.dropout",
    "Step.label_smoothing",
    "Step.microbatches",
    "Training.batch_size",
    "Training.deterministic",
    "Training.eval_every",
    "Training.log_every",
    "Training.profile_steps",
    "Training.skip_batches",
    "Training.steps",
)

# Data may move to another folder. The manifest then checks that it is the same.
_MOVABLE = ("Data.files", "Data.validation_files", "Data.sources")

# These say where a run finds its data and devices, so they come from each command anew.
_NOT_KEPT = (
    *("Data.task", "Data.modules", "Data.mixture", "Data.tfds_dir", "Data.vocab", *_MOVABLE),
    *("Hardware", "Mesh", "Compute", "Step.microbatches"),
    *("Training.deterministic", "Training.profile_steps"),
)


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


def settings_to_keep(earlier: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a resumed run for what its command leaves out."""
    return {key: _tuples(value) for key, value in earlier.items() if not _is_in(key, _NOT_KEPT)}


def _is_in(key: str, names: tuple[str, ...]) -> bool:
    return key in names or key.partition(".")[0] in names


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def allowed_changes(
    old: Mapping[str, Any], new: Mapping[str, Any], workdir: paths.Path
) -> list[str]:
    """Describes the differences, and refuses those that would corrupt the run."""
    changes = {
        key: f"{key}: {old[key]!r} -> {value!r}"
        for key, value in new.items()
        if old[key] != value and key != "Data.vocab"  # That is checked by its hash.
    }
    refused = [
        change
        for key, change in changes.items()
        if not _is_in(key, _FREE)
        and not (key in _MOVABLE and _last_names(old[key]) == _last_names(new[key]))
    ]
    listed = "".join(f"\n  {change}" for change in refused)
    require(
        not refused,
        f"{workdir} holds a run with other settings, and these cannot change:{listed}\n"
        f"Resume with --gin_file {workdir / 'config.gin'}, or choose a new --workdir "
        f"(--init-from {workdir} starts it from these weights).",
    )
    return list(changes.values())


def _last_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _last_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_last_names, value))
    return value if value.startswith(TFDS_PREFIX) else value.rpartition("/")[2]
