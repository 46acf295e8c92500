"""Training from Python. The `pretrain` and `finetune` commands call these too."""

from collections.abc import Sequence

from pegasus_jax import config, paths
from pegasus_jax.training.config import Stage


def pretrain(
    workdir: paths.PathLike,
    gin_files: Sequence[paths.PathLike] = (),
    gin_bindings: Sequence[str] = (),
) -> None:
    """Pre-trains in `workdir`, or resumes there. Raises Preempted after a stop that was saved."""
    _train("pretrain", workdir, gin_files, gin_bindings)


def finetune(
    workdir: paths.PathLike,
    gin_files: Sequence[paths.PathLike] = (),
    gin_bindings: Sequence[str] = (),
) -> None:
    """As `pretrain`, on pairs of document and summary."""
    _train("finetune", workdir, gin_files, gin_bindings)


def _train(
    stage: Stage, workdir: paths.PathLike, files: Sequence[paths.PathLike], bindings: Sequence[str]
) -> None:
    files = [files] if isinstance(files, str) else files
    bindings = [bindings] if isinstance(bindings, str) else bindings
    run = config.load(files, bindings).for_stage(stage)

    from pegasus_jax.training.start import train  # TensorFlow loads only for a sound config.

    train(stage, run, paths.as_path(workdir))
