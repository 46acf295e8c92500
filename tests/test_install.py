"""The package as users get it: installed elsewhere, and run outside the checkout."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import setuptools
from packaging.requirements import Requirement

from pegasus_jax.tpu.pod.bundle import project_files
from tests.api.kernels import made_up_emails, run_the_tour
from tests.texts import read_rows

CHECKOUT = Path(__file__).parent.parent


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def declared(monkeypatch):
    """The arguments of setup()."""
    monkeypatch.chdir(CHECKOUT)
    arguments = {}
    monkeypatch.setattr(setuptools, "setup", arguments.update)
    runpy.run_path("setup.py")
    return arguments


def requirements(declared):
    lists = [declared["install_requires"], *declared["extras_require"].values()]
    return [Requirement(line) for lines in lists for line in lines]


def extras_installed_by(target):
    lines = output("make", "--dry-run", "--always-make", target, cwd=CHECKOUT).splitlines()
    packages = [shlex.split(line)[-1] for line in lines if "pip install" in line]
    assert packages
    return set(re.findall(r"\w+", " ".join(packages)))


@pytest.mark.parametrize(
    ("target", "extras"),
    [("install", set()), ("demo", set()), *((each, {"dev"}) for each in ("test", "lint"))],
)
def test_make_installs_no_extra_that_the_target_does_not_need(target, extras):
    assert extras_installed_by(target) == extras


@pytest.mark.parametrize(
    ("extra", "missing", "arguments"),
    [
        ("plan", "libtpu", ["plan", "--tpu", "v5e-16"]),
        ("beam", "apache_beam", ["prepare", "--data", __file__, "--out", "b"]),
        ("beam", "apache_beam", ["overlap", "--data", __file__, "--corpus", __file__]),
        (
            "dataflow",
            "apache_beam.runners.dataflow.internal.apiclient",
            ["prepare", "--data", __file__, "--out", "b", "--runner=DataflowRunner"],
        ),
    ],
)
def test_a_missing_extra_is_named_with_its_make_target(
    command, monkeypatch, declared, extra, missing, arguments
):
    monkeypatch.setitem(sys.modules, missing, None)
    assert f"`make {extra}`" in command(*arguments, status=2).err
    assert extras_installed_by(extra) == {extra} <= set(declared["extras_require"])


def test_the_lock_has_every_requirement_at_a_version_that_is_allowed(declared):
    pins = list(map(Requirement, Path("requirements.lock").read_text().splitlines()))
    for each in requirements(declared):
        versions = [str(pin.specifier).removeprefix("==") for pin in pins if pin.name == each.name]
        assert versions, each
        assert all(version in each.specifier for version in versions), each


def test_ci_runs_every_jax_of_the_lock():
    pins = map(Requirement, (CHECKOUT / "requirements.lock").read_text().splitlines())
    pythons = re.findall(r"(?m)^(?:oldest|newest)=(.*)", (CHECKOUT / ".ci/run").read_text())
    for pin in [pin for pin in pins if pin.name == "jax"]:
        assert any(pin.marker.evaluate({"python_full_version": f"{x}.0"}) for x in pythons), pin


def test_libraries_whose_private_names_we_use_are_capped(declared):
    signs = {
        "jax": r"jax\._src",
        "gin-config": r"gin\.config\._",
        "orbax-checkpoint": "orbax-checkpoint-tmp",
        "seqio": "def _encode_tf",
        "tensorboard": r"tensorboard\.compat",
        "tensorflow-datasets": "read_only_builder",
        "apache-beam": "worker_pool_main",
        "flax": r"flax\._src|nnx\._",
        "optax": r"optax\._src",
        "tensorflow": r"tensorflow\.python",
    }
    code = "".join(file.read_text() for file in Path("pegasus_jax").rglob("*.py"))
    capped = {each.name for each in requirements(declared) if "<" in str(each.specifier)}
    assert {name for name, sign in signs.items() if re.search(sign, code)} == capped


@pytest.mark.parametrize(
    "source",
    [pytest.param("wheel", marks=pytest.mark.slow), pytest.param("git", marks=pytest.mark.full)],
)
def test_the_demo_and_the_notebook_run_from_an_install(tmp_path, source, small_checker):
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
    # The workers get from an install what they get from the checkout.
    listing = "from pegasus_jax.tpu.pod.bundle import *; [*map(print, project_files().values())]"
    shipped = output(sys.executable, "-S", "-c", listing, **elsewhere).splitlines()
    assert all(Path(file).is_relative_to(target) for file in shipped)
    tracked = output("git", "-C", CHECKOUT, "ls-files", *project_files()).splitlines()
    assert sorted(Path(f).name for f in shipped) == sorted(Path(f).name for f in tracked)
    pod = ["pod", "pretrain", "--tpu", "v5e-256", "--zone", "us-west4-a", "--workdir", "gs://b/r"]
    pod += ["--data", "gs://b/corpus", "--vocab", "gs://b/spiece.model", "--dry-run"]
    assert "queued-resources create" in output(*program, *pod, **elsewhere)
    shown = output(*program, "demo", "--steps", 2, **elsewhere)
    assert "first sentence" in shown
    assert "not the paper's quality" in shown

    data = elsewhere["cwd"] / "runs" / "demo" / "data"
    corpus = {row["text"] for row in read_rows(data / "corpus.jsonl")}
    for name, is_in_corpus in (("train", True), ("validation", False), ("test", False)):
        texts = [f"{row['summary']} {row['document']}" for row in read_rows(data / f"{name}.jsonl")]
        assert {text in corpus for text in texts} == {is_in_corpus}

    models, python = (small_checker, small_checker), (sys.executable, "-S")
    run_the_tour(elsewhere["cwd"], *models, made_up_emails(), python=python, **variables)
