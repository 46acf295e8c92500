"""The keywords are the flags, and what is wrong with a call is refused before any work."""

import argparse
import ast
import inspect
import os
import pydoc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pegasus_jax
from pegasus_jax import UserError
from pegasus_jax.api.keywords import as_options
from pegasus_jax.api.options import EvaluateFlags
from pegasus_jax.api.settings import load
from pegasus_jax.cli.main import build_parser
from pegasus_jax.runtime.display import quiet_tensorflow

COMMANDS = "pretrain", "finetune", "evaluate", "compare", "export", "preview"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_a_keyword_with_its_help(name):
    (commands,) = (x for x in build_parser()._actions if isinstance(x, argparse._SubParsersAction))
    spelled = (x.option_strings[0] for x in commands.choices[name]._actions if x.option_strings)
    flags = {each[2:].replace("-", "_") for each in spelled} - {"", "json"}
    flags = {"gin_files" if each == "gin_file" else each for each in flags}
    function = getattr(pegasus_jax, name)
    assert set(inspect.signature(function).parameters) - {"systems"} == flags
    shown = pydoc.plain(pydoc.render_doc(function))
    keywords = flags - {"workdir", "checkpoint", "out", "gin_files", "gin_bindings"}
    assert all(f"\n    {each}: " in shown for each in keywords)


def test_editors_and_dir_see_every_public_name():
    tree = ast.parse(Path(pegasus_jax.__file__).read_text())
    (for_editors,) = (node for node in tree.body if isinstance(node, ast.If))
    homes = {node.names[0].asname: node.module for node in for_editors.body}
    assert sorted(homes) == dir(pegasus_jax)
    assert {name: getattr(pegasus_jax, name).__module__ for name in homes} == homes


@pytest.mark.parametrize(
    ("command", "keywords", "flags"),
    [
        (
            "pretrain --workdir w",
            {
                "data": [Path("a b.jsonl"), "it's.csv"],
                "steps": np.int64(7),
                "learning_rate": np.float64(1e-3),
                "batch_size": 1.6e1,
                "mesh": {"data": 2, "fsdp": 4},
                "tracker": "wandb",
                "module": Path("m.py"),
                "profile_steps": [2, 3],
                "keep_decoder_layers": range(0, 4, 2),
                "model": "small",
                "objective": "lead",
                "tpu": "v5e-8",
                "prefix": "",
                "skip_bad_rows": True,
                "seed": None,
            },
            "--data|a b.jsonl|it's.csv|--steps|7|--learning-rate|.001|--batch-size|16|--mesh|"
            "data=2,fsdp=4|--tracker|wandb|--module|m.py|--profile-steps|2|3|--keep-decoder-layers|"
            "0|2|--model|small|--objective|lead|--tpu|v5e-8|--prefix||--skip-bad-rows",
        ),
        (
            "evaluate --checkpoint c",
            {"data": "a", "early_stopping": "never", "force_end": False, "long_documents": "cut"},
            "--data|a|--early-stopping|never|--no-force-end|--long-documents|cut",
        ),
    ],
)
def test_keywords_give_the_settings_that_flags_do(command, keywords, flags, monkeypatch):
    parsed = build_parser().parse_args([*command.split(), *flags.split("|")])
    parsed.gin_overrides = []

    class Loaded(Exception):
        pass

    def stop(options):
        raise Loaded(load(options).given)

    monkeypatch.setattr("pegasus_jax.api.settings.load", stop)
    with pytest.raises(Loaded) as found:
        getattr(pegasus_jax, command.split()[0])("x", **keywords)
    assert found.value.args[0] == load(parsed).given


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("finetune('w', step=3)", r"finetune\(\) has no keyword 'step'. Did you mean 'steps'"),
        ("finetune('w', max_steps=3)", "Did you mean 'steps'"),
        ("finetune('w', dropout=0.1)", "goes in gin_bindings"),
        ("finetune('w', objective='lead')", "no keyword 'objective'"),
        ("finetune('w', steps='3')", "steps is '3', but must be a whole number"),
        ("finetune('w', steps=True)", "must be a whole number"),
        ("finetune('w', steps=2.5)", "must be a whole number"),
        ("finetune('w', learning_rate=float('nan'))", "must be a number"),
        ("finetune('w', skip_bad_rows='no')", "must be True or False"),
        ("finetune('w', profile_steps=[1])", "a list of 2"),
        ("finetune('w', long_documents='all')", "one of 'whole', 'cut'"),
        ("finetune('w', data=(row for row in ()))", "a table of rows"),
        ("finetune('w', [{'text': 'a'}])", "gin_files is"),
        ("finetune(None)", "workdir is None"),
        ("evaluate('c', beams=4)", "Did you mean 'beam_size'"),
        ("export('c', 'o', format='onnx')", "one of 'transformers'"),
        ("compare('a', 'b', langauge='de')", "Did you mean 'language'"),
        ("score(['a'], ['a'], interval=True)", "Did you mean 'intervals'"),
        ("Checker(checkpont='a')", r"Checker\(\) has no keyword.*'checkpoint'"),
        ("register_pretraining_task('a', 'b', input_feild='c')", "Did you mean 'input_field'"),
        ("Summarizer('absent', beams=4)", "Did you mean 'beam_size'"),
        ("Checker(3)", "checkpoint is 3"),
    ],
)
def test_a_wrong_keyword_or_type_is_refused(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match=message) as refused:
        eval(f"pegasus_jax.{call}")
    assert isinstance(refused.value, UserError)
    assert not list(tmp_path.iterdir())


def test_that_needs_no_heavy_library():
    program = """
import sys
sys.modules.update(dict.fromkeys(["jax", "tensorflow", "gin", "scipy"]))
import pegasus_jax
try:
    pegasus_jax.finetune("w", step=3)
except TypeError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Did you mean 'steps'?" in done.stdout, done.stderr


def test_a_message_that_names_flags_gets_their_keywords(tmp_path):
    with pytest.raises(UserError, match="--data FILE or --task") as refused:
        pegasus_jax.finetune(tmp_path / "run")
    assert refused.value.__notes__ == ["In Python, --data is data=, and --task is task="]


def test_threads_leave_the_environment_as_it_was(monkeypatch):
    def enter(_):
        with quiet_tensorflow():
            time.sleep(0.001)

    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    before = dict(os.environ)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(enter, range(200)))
    assert dict(os.environ) == before


def test_a_count_must_be_positive():
    with pytest.raises(UserError, match="limit is 0"):
        as_options(EvaluateFlags, {"limit": 0})


def test_a_data_frame_is_not_taken_for_its_column_names():
    frame = pd.DataFrame({"a": ["x", "y"], "b": ["x", "y"]})
    with pytest.raises(UserError, match="Give one of its columns"):
        pegasus_jax.score(frame, frame["b"])
    assert pegasus_jax.score(frame["a"], frame["b"])["rouge1"] == 100
