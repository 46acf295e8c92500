"""What `pretrain` and `finetune` return."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from pegasus_jax.api.options import Path
from pegasus_jax.runtime import display

if TYPE_CHECKING:
    from pegasus_jax.inference.summarizer import Summarizer

_VALIDATIONS_SHOWN = 12
_SCORES_SHOWN = "loss", "rouge1", "rouge2", "rougeL", "unsupported_facts", "support"


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A finished run. Where a checkpoint is wanted, it stands for its best one."""

    workdir: str
    step: int
    best_checkpoint: str  # WORKDIR/best, or the work directory of a run without validation.
    best_step: int
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)  # The rows of metrics.jsonl.

    @classmethod
    def read(cls, workdir: Path) -> "TrainedRun":
        from pegasus_jax.checkpoints.checkpoint import whole_steps
        from pegasus_jax.loading.opening import open_checkpoint
        from pegasus_jax.runtime import hosts, paths

        def facts() -> list[Any]:
            path, file = paths.as_path(workdir), paths.as_path(workdir) / "metrics.jsonl"
            best = path / "best" if whole_steps(path / "best") else path
            steps = [open_checkpoint(each).about.step for each in (path, best)]
            lines = paths.read_bytes(file).splitlines() if paths.exists(file) else []
            return [str(path), steps[0], str(best), steps[1], list(map(json.loads, lines))]

        return cls(*hosts.from_first(facts))

    def summarizer(self, **settings: Any) -> "Summarizer":
        """Loads the best checkpoint. The settings are those of `Summarizer`."""
        from pegasus_jax.inference.summarizer import Summarizer

        return Summarizer(self.best_checkpoint, **settings)

    def __fspath__(self) -> str:
        return self.best_checkpoint

    def _repr_html_(self) -> str:
        from pegasus_jax.evaluation import plots
        from pegasus_jax.training.config import VALIDATION_PREFIX

        parts: list[display.Part] = [
            f"Trained to step {self.step:,}. The best checkpoint is step {self.best_step:,}, in "
            f"{self.best_checkpoint}."
        ]
        scores = {
            row["step"]: {
                name.removeprefix(VALIDATION_PREFIX): value
                for name, value in row.items()
                if name.startswith(VALIDATION_PREFIX)
            }
            for row in self.metrics
        }
        if scores := {step: own for step, own in scores.items() if own}:
            last = scores[max(scores)]
            names = [name for name in last if name.rpartition("/")[2] in _SCORES_SHOWN]
            shown = {*list(scores)[-_VALIDATIONS_SHOWN:], self.best_step} & scores.keys()
            rows = [
                [display.as_text(x) for x in (step, *(scores[step].get(k, "") for k in names))]
                for step in sorted(shown)
            ]
            parts.append([["Validation at step", *names], *rows])
        losses = {row["step"]: row["loss"] for row in self.metrics}
        return display.as_html(parts, plots.draw_training(losses, scores) if losses else None)
