"""Whether calibrating by support makes a small model invent less, as the rules judge it.

It takes about half an hour on two cores, and goes on after a stop:
python -m benchmarks.faithful test --workdir runs/faithful
"""

import argparse
import gzip
import json
import random
import sys
from pathlib import Path

from benchmarks.whole import data
from pegasus_jax.cli.main import main as pegasus_jax

MODEL, CHECKER = "google/flan-t5-small", "google/flan-t5-base"
READING = "--prefix", "Summarize this article in one sentence: ", "--input-length", 256
# In place of the checkpoint's, which are for summaries of at least 30 tokens.
DECODING = (
    *("--gin.Decoding.min_length=0", "--gin.Decoding.max_length=40", "--gin.Decoding.beam_size=4"),
    *("--gin.Decoding.length_penalty='paper'", "--gin.Decoding.alpha=0.8"),
    "--gin.Decoding.no_repeat_ngram_size=3",
)
MOST_WORDS, VALIDATION, TEST = 140, 150, 600
TRAINING = (
    *("--target-length", 40, "--batch-size", 4, "--steps", 84, "--eval-every", 0),
    *("--learning-rate", 1e-3, "--gin.Step.dropout=0", "--gin.Data.pack=False"),
    "--gin.Data.validation_share=0",
)
ARMS = {
    "control": (),
    "support": ("--candidates", 6, "--rank-by", "support", "--checker", CHECKER),
}


def write_splits(folder: Path) -> None:
    """The shortest articles are trained on, since they are the quickest to check."""
    with gzip.open(data("pairs/xsum_test")) as lines:
        rows = list(map(json.loads, lines))
    random.Random(0).shuffle(rows)
    short = [row for row in rows if len(row["document"].split()) <= MOST_WORDS]
    others = [row for row in rows if row not in short]
    splits = {"train": short, "validation": others[:VALIDATION], "test": others[-TEST:]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in splits.items():
        if not (file := folder / f"{name}.jsonl").exists():
            file.write_text("".join(json.dumps(row) + "\n" for row in own))


def run(*arguments: object) -> None:
    if status := pegasus_jax(list(map(str, arguments))):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faithful", description=__doc__)
    parser.add_argument("split", choices=("validation", "test"))
    parser.add_argument("--workdir", type=Path, required=True)
    options = parser.parse_args()
    folder, split = options.workdir, options.split
    write_splits(folder / "data")
    start = "--init-from", MODEL, "--data", folder / "data/train.jsonl", *READING, *TRAINING
    for name, flags in ARMS.items():
        run("finetune", "--workdir", folder / name, *start, *DECODING, *flags)
    models = {"start": MODEL} | {name: folder / name for name in ARMS}
    scored = "--data", folder / f"data/{split}.jsonl", *READING, *DECODING
    for name, model in models.items():
        run("evaluate", "--checkpoint", model, *scored, "--out", folder / split / name)
    for first in "start", "control":
        run("compare", folder / split / first, folder / split / "support")


if __name__ == "__main__":
    main()
