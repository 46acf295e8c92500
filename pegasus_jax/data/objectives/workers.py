"""Makes examples in helper processes, since Python threads would share one core for it.

Unlike multiprocessing's workers, these never import the user's main script, and they end when
their pipe closes, so that a killed job leaves none behind.
"""

import atexit
import collections
import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import IO, Any, cast

import numpy as np

from pegasus_jax.data.objectives.examples import ExampleMaker
from pegasus_jax.errors import RunError

SEQUENCES = ("inputs", "targets", "mlm_targets")


def make_arrays(make: ExampleMaker, texts: Sequence[bytes], seeds: Sequence[int]) -> list[Any]:
    """A row of (document, inputs cut, targets cut) for each example; then, for each of SEQUENCES,
    all of its ids and each example's share of them. Each calling thread keeps one helper busy.
    """
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    arrays = worker.ask(make, texts, seeds)
    _idle.append(worker)
    return arrays


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the job, which needs data until it has saved.
        )
        self._make: ExampleMaker | None = None

    def ask(self, make: ExampleMaker, texts: Sequence[bytes], seeds: Sequence[int]) -> list[Any]:
        # The maker holds the vocabulary, so it is sent only when it changes.
        request = (None if make == self._make else make, texts, seeds)
        self._make = make
        try:
            _send(request, cast(IO[bytes], self.process.stdin))
            return pickle.load(cast(IO[bytes], self.process.stdout))
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as error:
            status = self.process.wait()
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            raise RunError(
                f"A preprocessing worker (process {self.process.pid}) {ending}. That usually "
                "means that the machine ran out of memory. Free some, or split very long "
                "documents, and run the same command again."
            ) from error


_idle: collections.deque[_Worker] = collections.deque()


@atexit.register
def dismiss() -> None:
    while _idle:
        _idle.pop().process.communicate()


def _send(value: Any, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _serve() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # To end in silence if the job has gone.
    # Buffered whatever PYTHONUNBUFFERED says: a raw write may be partial.
    with contextlib.suppress(EOFError, pickle.UnpicklingError), open(1, "wb") as replies:
        while True:
            new, texts, seeds = pickle.load(sys.stdin.buffer)
            if new:
                make = new
            examples = make([text.decode(errors="replace") for text in texts], seeds)
            facts = [(each.document, each.inputs_cut, each.targets_cut) for each in examples]
            arrays = [np.array(facts, np.int32).reshape(-1, 3)]
            for key in SEQUENCES:
                rows = [getattr(example, key) for example in examples]
                arrays.append(np.concatenate([np.zeros(0, np.int32), *rows]))
                arrays.append(np.array([len(row) for row in rows], np.int32))
            _send(arrays, replies)


if __name__ == "__main__":
    try:
        _serve()
    except MemoryError:  # The job says so, once.
        sys.exit(1)
