"""Which settings a run keeps when it resumes, and which may differ."""

from collections.abc import Mapping
from typing import Any

from pegasus_jax import paths
from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.data.config import TFDS_PREFIX
from pegasus_jax.errors import require
from pegasus_jax.training.config import default_values

# Anything else would change what the weights or the saved data position mean.
_FREE_SECTIONS = ("Optimizer", "Checkpoints", "Hardware", "Mesh", "Compute", "Decoding")
_FREE_SETTINGS = (
    "Data.mixture",  # Its weights; its tasks are checked against the position.
    "Data.modules",
    "Data.skip_bad_rows",
    "Data.tfds_dir",  # The manifest checks the contents.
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
    return default_values() | checkpoint.about.run["config"]


def settings_to_keep(earlier: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a resumed run for what its command leaves out."""
    return {key: _tuples(value) for key, value in earlier.items() if not key.startswith(_NOT_KEPT)}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def allowed_changes(
    old: Mapping[str, Any], new: Mapping[str, Any], workdir: paths.Path
) -> list[str]:
    """Describes the differences, and refuses those that would corrupt the run."""
    changes = {
        key: f"{key}: {old[key]!r} -> {value!r}"
        for key, value in new.items()
        # The vocabulary is the checkpoint's. One that is given is checked by its hash.
        if old[key] != value and not key.startswith("Data.vocab")
    }
    refused = [
        change
        for key, change in changes.items()
        if key.split(".")[0] not in _FREE_SECTIONS
        and key not in _FREE_SETTINGS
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
