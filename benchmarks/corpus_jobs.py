"""`prepare` and `overlap` on the public corpus and on ten times as much.

python -m benchmarks.corpus_jobs, with PEGASUS_TEST_DATA set.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.data import read_texts

COPIES = 10


def main() -> None:
    if "PEGASUS_TEST_DATA" not in os.environ:
        raise SystemExit("Set PEGASUS_TEST_DATA to the folder of public data sets.")
    data = Path(os.environ["PEGASUS_TEST_DATA"])
    tests = {"AESLC": data / "aeslc/test.jsonl.gz", "XSum": data / "pairs/xsum_test.jsonl.gz"}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        corpora = {
            "start-up": scratch / "one.txt",
            "1x": data / "corpus",
            "10x": scratch / "copies",
        }
        corpora["start-up"].write_text("One document. " * 50)
        _copy(corpora["1x"], corpora["10x"])
        _measure("overlap AESLC 1x", "overlap", "--data", tests["AESLC"], "--corpus", corpora["1x"])
        whole = ["--data", data / "scored/simcls_xsum_test.jsonl.gz", "--corpus", corpora["1x"]]
        fields = ["--input-field", "prediction", "--target-field", "reference"]
        _measure("overlap all of XSum 1x", "overlap", *whole, *fields)
        for size, corpus in corpora.items():
            _measure(f"overlap XSum {size}", "overlap", "--data", tests["XSum"], "--corpus", corpus)
            flags = ["--data", corpus, "--out", scratch / size, "--min-words", 50]
            _measure(f"prepare {size}", "prepare", *flags)


def _copy(corpus: Path, folder: Path) -> None:
    """Each copy's documents end in a word of their own, so that no copy is a duplicate."""
    folder.mkdir()
    for file in sorted(corpus.iterdir()):
        texts = read_texts(file)
        for copy in range(COPIES):
            with gzip.open(folder / f"{copy}-{file.name}", "wt", compresslevel=1) as out:
                out.writelines(json.dumps({"text": f"{text} copy{copy}"}) + "\n" for text in texts)


def _measure(name: str, *arguments: object) -> None:
    command = [sys.executable, "-m", "pegasus_jax", *map(str, arguments), "--json"]
    job = subprocess.Popen(command, stdout=subprocess.PIPE)
    output = job.stdout.read() if job.stdout else b""
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise SystemExit(f"{name} failed.")
    counts = {key: value for key, value in json.loads(output).items() if isinstance(value, int)}
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{name}: {seconds:.1f} CPU s, {usage.ru_maxrss / 1024:,.0f} MiB, {counts}", flush=True)


if __name__ == "__main__":
    main()
