"""pretrain and finetune."""

from typing import TYPE_CHECKING, Unpack

from pegasus_jax.api import settings
from pegasus_jax.api.keywords import Options, as_options, gin_options, with_keywords
from pegasus_jax.api.options import Bindings, FinetuneFlags, GinFiles, Path, PretrainFlags
from pegasus_jax.api.trained_run import TrainedRun
from pegasus_jax.runtime import stop

if TYPE_CHECKING:
    from pegasus_jax.config.sections import TrainingStage


@with_keywords
def pretrain(
    workdir: Path,
    gin_files: GinFiles = (),
    gin_bindings: Bindings = (),
    **flags: Unpack[PretrainFlags],
) -> TrainedRun:
    """Pre-trains on documents in `workdir`, or resumes there.

    `data` may also be a list of dictionaries, a data frame, a Dataset or a DatasetDict. An
    interrupt saves the run, and raises Preempted. The keywords are the command's flags:
    """
    gin = gin_options(gin_files, gin_bindings)
    train("pretrain", as_options(PretrainFlags, flags, workdir=workdir, **gin))
    return TrainedRun.read(workdir)


@with_keywords
def finetune(
    workdir: Path,
    gin_files: GinFiles = (),
    gin_bindings: Bindings = (),
    **flags: Unpack[FinetuneFlags],
) -> TrainedRun:
    """Trains on documents and their summaries in `workdir`, or resumes there.

    `data` may also be a list of dictionaries, a data frame, a Dataset or a DatasetDict. An
    interrupt saves the run, and raises Preempted. The keywords are the command's flags:
    """
    gin = gin_options(gin_files, gin_bindings)
    train("finetune", as_options(FinetuneFlags, flags, workdir=workdir, **gin))
    return TrainedRun.read(workdir)


def train(stage: "TrainingStage", options: Options) -> None:
    with stop.listening():
        config = settings.load(options)

        from pegasus_jax import assembly  # TensorFlow loads only for a sound config.
        from pegasus_jax.runtime import paths

        assembly.train(stage, config, paths.as_path(options.workdir))
