"""From a stage's configuration to its settings, and to the part of them that names its folder."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pegasus_jax import config, paths
from pegasus_jax.checkpoints.checkpoint import json_digest
from pegasus_jax.studies.sweep.stages import Stage
from pegasus_jax.training.config import SECTIONS, RunConfig
from pegasus_jax.training.defaults import SCALED

# Each of these lists has names of settings, or their starts.
_READING = (
    *("Data.task", "Data.files", "Data.validation_files", "Data.sources", "Data.mixture"),
    *("Data.modules", "Data.tfds_dir", "Data.input_field", "Data.target_field", "Data.text_unit"),
    *("Data.skip_bad_rows", "Data.validation_share"),
)
_TRAINING = tuple(name for name in SECTIONS if name not in ("Objective", "Decoding"))
_USED = {
    "vocab": (
        *_READING,
        "Data.train_split",
        "Data.vocab_pieces",
        "Data.vocab_type",
        "Data.vocab_lowercase",
    ),
    "pretrain": (*_TRAINING, "Objective"),
    "finetune": (*_TRAINING, "Decoding"),
    "evaluate": (
        *(*_READING, "Data.language", "Data.input_length", "Data.target_length"),
        *("Decoding", "Compute", "Mesh"),
    ),
}
# Paths, for which the contents count instead, and what changes a result by rounding at most.
_NOT_DECISIVE = (
    *("Data.files", "Data.validation_files", "Data.sources", "Data.modules", "Data.tfds_dir"),
    *("Training.init_from", "Training.log_every", "Training.profile_steps"),
    *("Checkpoints", "Hardware", "Mesh", "Compute.attention", "Compute.remat"),
    *("Compute.scan_layers", "Compute.loss_chunk_tokens"),
)
# Validation during training is greedy.
_SEARCH = (
    *("Decoding.beam_size", "Decoding.alpha", "Decoding.length_penalty", "Decoding.early_stopping"),
    *("Decoding.temperature", "Decoding.top_k", "Decoding.top_p", "Decoding.seed"),
)
# Unless these are bound they follow from the data or a checkpoint, whatever their defaults.
_DERIVED = (*SCALED, "Model", "Data.language")


def bind(run: RunConfig, values: Mapping[str, Any]) -> RunConfig:
    changed = dataclasses.replace(run, bound=frozenset()).with_defaults(values)
    return dataclasses.replace(changed, bound=run.bound | set(values))


class Stages:
    """Makes stages. Two that would give the same result are one."""

    def __init__(self, workdir: paths.Path) -> None:
        self._folder = workdir / "stages"
        self._made: dict[str, Stage] = {}
        plain = config.load()
        self._defaults = dict.fromkeys(_USED, plain.values())
        self._defaults["finetune"] = plain.for_stage("finetune").values()

    def make(
        self,
        kind: str,
        title: str,
        run: RunConfig,
        parent: Stage | None,
        inputs: Any,
        flags: Mapping[str, Any] | None = None,
    ) -> Stage:
        """`inputs` is JSON for all else that the result depends on."""
        tpu = (run.hardware.tpu, run.hardware.slices) if run.hardware.tpu else None
        settings = {
            key: value
            for key, value in run.values().items()
            if key in run.bound and key.startswith(_USED[kind])
        }
        if kind == "evaluate" and tpu:  # That mesh is the training slice's.
            settings = {key: value for key, value in settings.items() if "Mesh." not in key}
        ignored = _NOT_DECISIVE + (_SEARCH if kind == "finetune" else ())
        if kind != "vocab":  # The vocabulary counts through the parent, or by its digest.
            ignored += ("Data.vocab",)
        decisive = {key: value for key, value in settings.items() if not key.startswith(ignored)}
        # Without defaults, so that a setting from a later release renames no stage.
        unusual = {
            key: value
            for key, value in decisive.items()
            if key.startswith(_DERIVED) or value != self._defaults[kind][key]
        }
        digest = json_digest([kind, unusual, parent and parent.folder.name, inputs])
        folder, tpu = self._folder / f"{kind}-{digest[:12]}", None if kind == "vocab" else tpu
        stage = Stage(kind, folder, title, parent, settings, decisive, flags or {}, tpu)
        return self._made.setdefault(digest, stage)
