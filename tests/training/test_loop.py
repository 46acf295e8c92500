"""The loop alone, with a step that counts, and what its callbacks are told."""

import contextlib
import itertools
import os
import signal

import jax
import numpy as np
import pytest

from pegasus_jax.data.stream.prefetch import Prefetcher
from pegasus_jax.runtime import stop
from pegasus_jax.runtime.hardware import MeshConfig
from pegasus_jax.runtime.sharding import make_mesh
from pegasus_jax.training import loop
from pegasus_jax.training.progress import Heartbeat


class Listener(loop.Callback):
    def __init__(self, pause_at=None, stop_at=None):
        self.pause_at, self.stop_at, self.heard = pause_at, stop_at, []

    def before_step(self, step, state):
        if step == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def wants_pause(self, step):
        return step == self.pause_at

    def after_step(self, report):
        total = int(report.state["total"]) if report.state else None
        self.heard.append((report.step, report.row["loss"], total))

    def close(self):
        self.heard.append("closed")


@jax.jit
def add_up(state, batch):
    return {"total": state["total"] + batch["inputs"][0, 0]}, {"loss": batch["inputs"][0, 0]}


class Counting:
    documents = ()

    def __init__(self):
        self.numbers = itertools.count(10, 10)

    def __next__(self):
        return {"inputs": np.int32([[next(self.numbers)]])}, {}

    def close(self):
        pass


def train(*callbacks):
    mesh = make_mesh(MeshConfig(), jax.devices()[:1])
    stream = Counting()
    state = {"total": jax.numpy.int32(0)}
    with stop.listening(), contextlib.closing(Prefetcher(stream, mesh, 1, 0, ())) as batches:
        return loop.train(add_up, state, batches, range(1, 5), callbacks)


def test_every_step_is_told_once_and_a_pause_has_that_steps_state():
    asking, other = Listener(pause_at=2), Listener()
    assert train(asking, other).is_last
    assert asking.heard == [(1, 10, None), (2, 20, 30), (3, 30, None), (4, 40, 100), "closed"]
    assert other.heard == asking.heard


def test_a_stop_ends_the_loop_after_a_whole_step():
    listener = Listener(stop_at=2)
    assert train(listener).verdict == loop.Ballot.STOP
    assert listener.heard == [(1, 10, None), (2, 20, 30), "closed"]


def test_callbacks_are_closed_when_one_fails():
    class Failing(loop.Callback):
        def after_step(self, report):
            raise ZeroDivisionError

    listener = Listener()
    with pytest.raises(ZeroDivisionError):
        train(Failing(), listener)
    assert listener.heard == ["closed"]


def test_the_heartbeat_holds_the_latest_step_and_cannot_stop_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PEGASUS_HEARTBEAT_FILE", str(tmp_path / "gone" / "heartbeat"))
    assert train(Heartbeat()).is_last
    (tmp_path / "gone").mkdir()
    train(Heartbeat())
    assert (tmp_path / "gone" / "heartbeat").read_text() == "4"
