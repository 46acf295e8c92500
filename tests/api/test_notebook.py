"""The library in a real kernel."""

import ast
import re

import nbformat
import pytest

from tests.api.kernels import NOTEBOOK, kernel, made_up_emails, run_the_tour
from tests.jobs import outcome

NOISE = re.compile(r"(?i)cuda|cuinit|onednn|absl|tensorflow")


def test_the_notebook_is_stored_without_outputs():
    notebook = nbformat.read(NOTEBOOK, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.slow
def test_the_tour_runs(tmp_path, small_checker):
    cells = run_the_tour(tmp_path, small_checker, small_checker, made_up_emails())
    _, preview, pretraining, tuning, check, scores, _, comparison = cells
    assert "<mark>While the office is closed" in preview.html[-1]
    for cell, steps in (pretraining, 10), (tuning, 30):
        assert re.search(rf'<progress value="{steps}" max="{steps}">.* loss \d', cell.html[-2])
        assert re.search(r"<table>.*<img", cell.html[-1])
    assert "because of a fire" in check.html[-1]
    assert re.search(r"rouge1.*Examples: 16.*<img", scores.html[-1])
    assert re.search(r"tuned against untrained.*rouge1.*<img", comparison.html[-1])
    everything = "".join(x.printed for x in cells) + (tmp_path / "kernel.log").read_text()
    assert not NOISE.search(everything)


@pytest.fixture
def run(tmp_path, micro, vocab_file):
    start = f"""
import gc, signal, threading, jax, pandas, psutil, pegasus_jax

def train(workdir, steps):
    return pegasus_jax.finetune(
        workdir, {[str(micro.folder / name) for name in ("model.gin", "rows.gin")]},
        data=pandas.read_json({micro.pairs!r}, lines=True), vocab={str(vocab_file)!r},
        validation_data={micro.held_out!r}, steps=steps, eval_every=500,
    )

def held():
    return {{
        "threads": sorted(each.name for each in threading.enumerate()),
        "handlers": [repr(signal.getsignal(each)) for each in (signal.SIGINT, signal.SIGTERM)],
        "arrays": len(jax.live_arrays()),
        "processes": len(psutil.Process().children()),
        "cache": jax.config.jax_compilation_cache_dir,
    }}
"""
    with kernel(tmp_path) as run:
        assert not run(start).error
        run.value = lambda code: ast.literal_eval(run(f"print([{code}])").printed)
        yield run


@pytest.mark.slow
def test_an_interrupted_cell_ends_as_an_unbroken_one(run, tmp_path):
    before = run.value("held()")
    stopped = run("train('broken', 1000)", interrupt_at="loss")
    step = re.fullmatch(r"Stopped, and saved step (\d+)\. Run the cell again.*", stopped.error)[1]
    assert 0 < int(step) < 1000
    assert run.value("held()") == before

    again = run("train('broken', 1000)")
    assert f"checkpoints/{step}." in again.printed
    assert "Changed" not in again.printed
    assert not run("train('unbroken', 1000)").error
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "unbroken")
    assert not NOISE.search(stopped.warned + again.warned)


@pytest.mark.slow
def test_ten_runs_hold_no_more_than_two(run, micro):
    before, sizes = run.value("held()"), []
    for number in range(10):
        cell = run(f"train('run{number}', 2)")
        assert not cell.error
        sizes.append(
            run.value("psutil.Process().memory_info().rss, psutil.Process().num_threads()")
        )
    assert run.value("held()") == before
    (memory_of_two, threads_of_two), (memory, threads) = sizes[1], sizes[9]
    assert memory <= 1.02 * memory_of_two  # It wanders by about 1%.
    assert threads < threads_of_two + 8  # Native pools vary a little. A leak adds one a run.

    gaps = f"pegasus_jax.pretrain('gaps', init_from='run0', data={micro.corpus!r}, steps=2)"
    assert not run(gaps).error
    assert run.value("held()") == before
