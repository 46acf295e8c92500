"""Whole processes, from their start: the README's first summary, and the answer to a mistake."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.data import read_texts
from benchmarks.real_beam import NAME, articles_file
from pegasus_jax.errors import UserError

ROUNDS = 5
OURS = sys.executable, "-m", "pegasus_jax"
PEER = f"""
import sys
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({NAME!r})
model = AutoModelForSeq2SeqLM.from_pretrained({NAME!r})
text = open(sys.argv[1]).read().strip()
ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=1024)
print(tokenizer.decode(model.generate(**ids)[0], skip_special_tokens=True))
"""
MISTAKES = {
    "a missing data file": "finetune --workdir run --data missing.jsonl",
    "a missing checkpoint": "summarize --checkpoint missing",
    "an unknown flag": "finetune --workdir run --stepz 3",
    "a wrong value": "finetune --workdir run --steps -3",
    "an unknown setting": "finetune --workdir run --gin.Training.stepz=3",
}


def first_summary(scratch: Path) -> float | None:
    """One article warms each side's caches. Every round has another, which may need compiling."""
    try:
        articles = read_texts(articles_file(), "document")[: 1 + ROUNDS]
    except UserError as error:
        print(f"\nThe first summary is left out. {error}")
        return None
    commands = (*OURS, "summarize", "--checkpoint", NAME), (sys.executable, "-c", PEER)
    rounds = []
    for article in articles:
        (scratch / "article.txt").write_text(article)
        rounds.append([_timed([*command, "article.txt"], scratch) for command in commands])
    print(f"\nThe first summary: {NAME}, {ROUNDS} articles\n")
    print("| | Seconds | Range | Peak GiB | With nothing compiled |\n|---|---|---|---|---|")
    for name, (first, *others) in zip(
        ("pegasus-jax", "Transformers"), zip(*rounds, strict=True), strict=True
    ):
        seconds, peaks, _ = zip(*others, strict=True)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        median = statistics.median(seconds)
        print(f"| {name} | {median:.1f} | {spread} | {max(peaks):.1f} | {first[0]:.1f} |")
    same = sum(ours[2].split() == theirs[2].split() for ours, theirs in rounds)
    print(f"\nTransformers wrote {same} of our {len(rounds)} summaries.")
    return statistics.median(theirs[0] / ours[0] for ours, theirs in rounds[1:])


def mistakes(scratch: Path) -> None:
    print("\nTo the message\n\n| | Seconds | Times `--help` |\n|---|---|---|")
    seconds = {}
    for name, line in ({"`--help`": "--help"} | MISTAKES).items():
        runs = (
            _timed([*OURS, *line.split()], scratch, 2 * (name in MISTAKES)) for _ in range(ROUNDS)
        )
        seconds[name] = statistics.median(each[0] for each in runs)
        print(f"| {name} | {seconds[name]:.2f} | {seconds[name] / seconds['`--help`']:.1f} |")


def _timed(command: list[str], folder: Path, status: int = 0) -> tuple[float, float, str]:
    """Its seconds, peak GiB and output. Its caches are a new user's, but for the hub's models."""
    from huggingface_hub.constants import HF_HOME

    unset = "JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"XDG_CACHE_HOME": str(folder / "home"), "HF_HOME": HF_HOME}
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        start = time.perf_counter()
        job = subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=err)
        _, ending, usage = os.wait4(job.pid, 0)
        seconds = time.perf_counter() - start
    if os.waitstatus_to_exitcode(ending) != status:
        raise SystemExit((folder / "err").read_text())
    return seconds, usage.ru_maxrss / 2**20, (folder / "out").read_text()
