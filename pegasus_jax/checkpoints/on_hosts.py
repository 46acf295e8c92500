"""One checkpoint for all the hosts of a job."""

from pegasus_jax import hosts, paths
from pegasus_jax.checkpoints.checkpoint import Checkpoint


def find_on_all_hosts(name: paths.PathLike) -> Checkpoint:
    """The first host picks the step: a run that still trains may save between two hosts' looks."""
    own = hosts.together(lambda: Checkpoint.find(name))
    step = hosts.gather(own.about.step)[0]
    is_chosen = own.foreign or own.about.step == step
    return hosts.together(
        lambda: own if is_chosen else Checkpoint.find(own.path.parent / str(step))
    )
