"""Measures us beside the peers. The last line is a JSON object of our speed over theirs."""

import argparse
import functools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    beam,
    big_files,
    finetune,
    fingerprints,
    growth,
    gsg,
    long,
    lora,
    real_beam,
    restart,
    rouge,
    sentences,
    starting,
    support,
    train_step,
    turns,
    whole,
)
from benchmarks.data import Data, find_data

USUAL = (
    "train_step",
    "finetune",
    "lora",
    "long",
    "whole",
    "beam",
    "beam_ctranslate2",
    "first_summary",
    "mistakes",
    "t5_train_step",
    "t5_beam",
    "support",
    "rouge",
    "gsg",
    "restart",
)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "compiled")
        data: Callable[[], Data] = functools.cache(lambda: turns.apart(find_data, scratch))
        cases: dict[str, Callable[[], float | None]] = {
            "train_step": train_step.compare,
            "finetune": lambda: finetune.compare(data()),
            "lora": lambda: lora.compare(data()),
            "long": long.compare,
            "whole": whole.compare,
            "beam": beam.compare,
            "beam_ctranslate2": real_beam.compare,
            "first_summary": lambda: starting.first_summary(scratch),
            "mistakes": lambda: starting.mistakes(scratch),
            "t5_train_step": lambda: train_step.compare("t5_small", rows=4),
            "t5_beam": lambda: beam.compare("t5_small"),
            "support": support.compare,
            "rouge": lambda: rouge.compare(data()),
            "gsg": lambda: gsg.compare(data()),
            "sentences": lambda: sentences.measure(data()),
            "restart": lambda: restart.measure(data(), scratch),
            "big_files": lambda: big_files.measure(data(), scratch),
            "fingerprints": lambda: fingerprints.measure(data(), scratch),
            "growth": lambda: growth.measure(data(), scratch),
            "large": growth.measure_large,
        }
        parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
        parser.add_argument("cases", nargs="*", default=USUAL, help=f"of {', '.join(cases)}")
        chosen = parser.parse_args().cases
        if unknown := set(chosen) - cases.keys():
            parser.error(f"there is no case {min(unknown)}; choose from {', '.join(cases)}")
        ratios = {case: cases[case]() for case in chosen}
    print(json.dumps({case: round(ratio, 2) for case, ratio in ratios.items() if ratio}))


if __name__ == "__main__":
    main()
