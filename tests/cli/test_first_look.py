import subprocess
import sys

import pytest

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["jax", "flax", "tensorflow", "seqio", "orbax"]))
from pegasus_jax.cli.main import main
for line in sys.stdin:
    try:
        status = main(line.split())
    except ImportError:
        status = print("got as far as JAX", file=sys.stderr)
    assert status in (2, None)
"""
TRAIN, READ = "finetune --workdir new --data here.jsonl", "--checkpoint owner/model"
REFUSED = {
    "pretrain --workdir new --data gone.jsonl": "gone.jsonl does not exist",
    "finetune --workdir begun --data here.jsonl gone*.csv": "No file matches gone*.csv",
    "finetune --workdir here.jsonl --data here.jsonl": "it is not a folder",
    f"{TRAIN} --validation-data gone": "gone does not exist",
    f"{TRAIN} --init-from ./gone": "There is no checkpoint at",
    f"{TRAIN} --vocab gone": "There is no vocabulary file",
    f"{TRAIN} --module gone.py": "Check the path in --module",
    f"{TRAIN} --gin_file gone.gin": "There is no gin file gone.gin",
    f"{TRAIN} --model huge": "There is no model 'huge'",
    f"{TRAIN} --steps -1": "Training.steps is -1",
    f"{TRAIN} --gin.Training.stepz=3": "there is no setting Training.stepz",
    f"summarize {READ} gone.txt": "gone.txt does not exist",
    f"summarize {READ} --beam-size 0 here.jsonl": "--beam-size is 0",
    "summarize --checkpoint begun/gone here.jsonl": "There is no checkpoint at",
    f"evaluate {READ} --data gone": "gone does not exist",
    "score here.jsonl gone.txt": "gone.txt does not exist",
    "compare here.jsonl gone.jsonl": "gone.jsonl does not exist",
    "prepare --data gone --out new": "gone does not exist",
    "export --checkpoint gone --out new": "There is no checkpoint at",
    "preview --data owner/pairs": "give --data hf:owner/pairs",
    "inspect gone": "There is no checkpoint at",
}
# Only the command can tell whether these are wrong.
LET_THROUGH = [
    "finetune --workdir begun --data here.jsonl --init-from gone --vocab gone",
    "finetune --workdir new --data tfds:xsum h*.jsonl --module a_package --init-from owner/model",
    "summarize --checkpoint model.ckpt-5 -",
    "summarize --checkpoint begun/best here.jsonl",
    "summarize --checkpoint gone --out held.csv here.jsonl",
    f"evaluate {READ} --data here.jsonl --references cut",
    f"summarize {READ} b*",
    "finetune --workdir new --data gone.jsonl --gin.Data.files='here.jsonl'",
    "plan --tpu v5e-16 --data gone.jsonl",
]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """The line that each command prints, in a process that cannot import the large libraries."""
    folder, commands = tmp_path_factory.mktemp("first_look"), [*REFUSED, *LET_THROUGH]
    for name in "here.jsonl", "model.ckpt-5.index", "begun/_draft.txt", ".held.csv.job/job.json":
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    given = {"input": "\n".join(commands), "cwd": folder, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", SCRIPT], check=True, **given)
    assert not (folder / "new").exists()
    return dict(zip(commands, done.stderr.splitlines(), strict=True))


@pytest.mark.parametrize("command", REFUSED)
def test_a_mistake_is_answered_before_the_libraries_load(answers, command):
    assert REFUSED[command] in answers[command]


@pytest.mark.parametrize("command", LET_THROUGH)
def test_what_may_be_right_is_left_to_the_command(answers, command):
    assert answers[command] == "got as far as JAX"
