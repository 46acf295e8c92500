"""What bart-large-cnn gains and spends by reading long documents whole, beside cutting them.

The scores take about an hour on two cores, and go on after a stop:
python -m benchmarks.whole --workdir runs/whole
"""

import argparse
import functools
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import turns
from benchmarks.data import read_pairs, read_texts
from benchmarks.real_beam import NAME
from benchmarks.turns import OURS, Round
from pegasus_jax.errors import UserError
from pegasus_jax.metrics import intervals, rouge
from pegasus_jax.text.window import LongDocuments

PAPER_TOKENS, BOOK_WORDS, WINDOW, CUT = 15_000, 200_000, 1024, "cut"


def data(name: str) -> Path:
    return Path(os.environ.get("PEGASUS_TEST_DATA", ""), f"{name}.jsonl.gz")


def tokens(texts: Sequence[str]) -> list[int]:
    from pegasus_jax.loading.opening import open_checkpoint

    return [len(ids) + 1 for ids in open_checkpoint(NAME).about.vocabulary.encode_all(texts)]


def reader(way: LongDocuments, documents: list[str]) -> Round:
    from pegasus_jax import Summarizer

    summarizer = Summarizer(NAME, long_documents=way)
    return lambda: (len(documents), [summarizer.summarize([each]) for each in documents])


def compare() -> float | None:
    """Our speed on long papers over that on their cut forms."""
    try:
        papers = read_texts(data("pairs/sumpubmed_sample"), "document")
        articles = read_texts(data("corpus/news_allsides"))
        sizes = turns.apart(tokens, papers)
    except UserError as error:
        print(f"\nWhole documents are left out. {error}")
        return None
    nearest = np.argsort(np.abs(np.subtract(sizes, PAPER_TOKENS)))[:2]
    chosen = [papers[each] for each in nearest]
    ways: dict[str, LongDocuments] = {OURS: "whole", CUT: "cut"}
    readers = {name: functools.partial(reader, way, chosen) for name, way in ways.items()}
    records = turns.take_turns(readers, rounds=2)
    lengths = " and ".join(f"{sizes[each]:,}" for each in nearest)
    turns.show(f"{NAME}, papers of {lengths} tokens, one at a time", "Papers", records)

    count = 1 + int(np.searchsorted(np.cumsum([len(x.split()) for x in articles]), BOOK_WORDS))
    book = functools.partial(reader, "whole", ["\n\n".join(articles[:count])])
    turns.show(f"A book of {BOOK_WORDS:,} words", "Books", turns.take_turns({OURS: book}, 1))
    return turns.speedup(records, CUT)


def predictions(file: Path, way: str, workdir: Path) -> list[dict[str, str]]:
    out = workdir / f"{file.name.partition('.')[0]}-{way}"
    command = [sys.executable, "-m", "pegasus_jax", "evaluate", "--checkpoint", NAME]
    command += ["--data", str(file), "--out", str(out), *["--long-documents", CUT] * (way == CUT)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return list(map(json.loads, (out / "predictions.jsonl").read_bytes().splitlines()))


def over_long_articles(workdir: Path) -> Path:
    file, pairs = workdir / "cnn_dailymail.jsonl", read_pairs(data("pairs/cnn_dailymail_test"))
    if not file.exists():
        sizes = turns.apart(tokens, [document.strip() for document, _ in pairs])
        rows = (pair for pair, size in zip(pairs, sizes, strict=True) if size > WINDOW)
        file.write_text("".join(json.dumps({"document": a, "summary": b}) + "\n" for a, b in rows))
    return file


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole", description=__doc__)
    parser.add_argument("--workdir", type=Path, required=True)
    workdir = parser.parse_args().workdir
    workdir.mkdir(parents=True, exist_ok=True)
    sets = {
        "Papers": [data("more/pubmed"), data("more/sumpubmed_long")],
        "CNN/DailyMail": [over_long_articles(workdir)],
        "Multi-News": [data("more/multi_news")],
    }
    print("| | Documents | Cut | Whole | ROUGE-1 gained | 95% interval |\n" + "|---" * 6 + "|")
    for name, files in sets.items():
        f1 = {}
        for way in CUT, "whole":
            rows = [row for file in files for row in predictions(file, way, workdir)]
            written, wanted = ([row[side] for row in rows] for side in ("prediction", "reference"))
            f1[way] = rouge.f1_per_example(written, wanted, "en")
        means = [
            "/".join(f"{rouge.mean_scores(x)[f'rouge{n}']:.1f}" for n in "12L") for x in f1.values()
        ]
        gains = 100 * np.subtract(f1["whole"]["rouge1"], f1[CUT]["rouge1"])
        interval = " to ".join(f"{end:+.2f}" for end in intervals.mean_interval(list(gains)) or ())
        cells = [name, str(len(gains)), *means, f"{gains.mean():+.2f}", interval]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
