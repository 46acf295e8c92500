"""The package as users get it: installed elsewhere, and run outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.texts import read_rows

CHECKOUT = Path(__file__).parent.parent


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "source",
    [pytest.param("wheel", marks=pytest.mark.slow), pytest.param("git", marks=pytest.mark.full)],
)
def test_the_demo_runs_from_an_install(tmp_path, source):
    pip, target = [sys.executable, "-m", "pip"], tmp_path / "installed"
    package = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        output("git", "clone", CHECKOUT, tmp_path / "clone")
        output(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "clone")
        (package,) = tmp_path.glob("*.whl")
    output(*pip, "install", "--no-deps", "--target", target, package)

    # The libraries are this environment's, but without its editable link to the checkout.
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    variables = {
        "PYTHONPATH": os.pathsep.join([str(target), *libraries]),
        "JAX_NUM_CPU_DEVICES": "1",
    }
    program = [sys.executable, "-S", target / "bin" / "pegasus-jax"]
    elsewhere = {"cwd": tmp_path / "empty", "env": os.environ | variables}
    elsewhere["cwd"].mkdir()
    assert "cnn_dailymail" in output(*program, "tasks", **elsewhere)
    shown = output(*program, "demo", "--steps", 2, **elsewhere)
    assert "first sentence" in shown
    assert "not the paper's quality" in shown

    data = elsewhere["cwd"] / "runs" / "demo" / "data"
    corpus = {row["text"] for row in read_rows(data / "corpus.jsonl")}
    for name, is_in_corpus in (("train", True), ("validation", False), ("test", False)):
        texts = [f"{row['summary']} {row['document']}" for row in read_rows(data / f"{name}.jsonl")]
        assert {text in corpus for text in texts} == {is_in_corpus}
