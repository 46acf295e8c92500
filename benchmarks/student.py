"""How much faster a student decodes than its teacher.

python -m benchmarks.student runs/student/best runs/bart/best
"""

import argparse
import functools
import os
from pathlib import Path
from typing import Any

from benchmarks import turns
from benchmarks.data import read_texts
from benchmarks.turns import OURS, Round
from pegasus_jax import Summarizer
from pegasus_jax.runtime.memory import keep_freed_memory

_LONG = {"beam_size": 4, "input_length": 512, "min_length": 64, "max_length": 64}
CASES: dict[str, tuple[str, str, int, dict[str, Any]]] = {
    "E-mails, greedy": ("aeslc/validation", "email_body", 64, {"beam_size": 1}),
    "E-mails, beam 4": ("aeslc/validation", "email_body", 32, {"beam_size": 4}),
    "Articles, beam 4, 64 tokens out": ("pairs/cnn_dailymail_test", "document", 8, _LONG),
}


def summarizing(checkpoint: str, documents: list[str], settings: dict[str, Any]) -> Round:
    keep_freed_memory()  # As the commands do.
    summarizer = Summarizer(checkpoint, long_documents="cut", **settings)
    return lambda: (len(documents), summarizer.summarize(documents))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student")
    parser.add_argument("teacher")
    options = parser.parse_args()
    if not (folder := os.environ.get("PEGASUS_TEST_DATA")):
        parser.error("set PEGASUS_TEST_DATA to the folder of the public data sets")
    for title, (name, field, count, settings) in CASES.items():
        file = Path(folder, f"{name}.jsonl.gz")
        documents = read_texts(file, field)[:count]
        contenders: dict[str, turns.Contender] = {
            who: functools.partial(summarizing, checkpoint, documents, settings)
            for who, checkpoint in ((OURS, options.student), ("the teacher", options.teacher))
        }
        turns.show(title, "Documents", turns.take_turns(contenders, rounds=3))


if __name__ == "__main__":
    main()
