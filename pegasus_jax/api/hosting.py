"""A command ends with its process. A call must leave its caller's process as it found it."""

import contextlib
import gc
import traceback
from collections.abc import Iterator

from tqdm import tqdm

from pegasus_jax.errors import Preempted, RunError, UserError, lack_of_memory
from pegasus_jax.runtime import display, memory

_UNDERSTOOD = UserError, RunError, Preempted, KeyboardInterrupt


@contextlib.contextmanager
def as_a_guest() -> Iterator[None]:
    with display.quiet_tensorflow(), contextlib.ExitStack() as stack:
        from pegasus_jax.data.objectives import workers
        from pegasus_jax.runtime.compilation_cache import placed_for_a_while

        stack.enter_context(placed_for_a_while())
        # Other libraries' bars would each start a thread that never ends.
        stack.callback(setattr, tqdm, "monitor_interval", tqdm.monitor_interval)
        tqdm.monitor_interval = 0
        for tidy in memory.give_back, gc.collect, workers.dismiss, display.forget_what_was_said:
            stack.callback(tidy)
        try:
            yield
        except BaseException as error:
            if isinstance(error, _UNDERSTOOD) or lack_of_memory(error):  # A bug's are for %debug.
                _let_go_of_frames(error)
            raise


def _let_go_of_frames(error: BaseException | None) -> None:
    """A notebook keeps its last error, whose frames would hold the weights on the devices."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
