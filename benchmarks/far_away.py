"""Whether a model learns to copy one marked sentence from anywhere in 4,096 tokens.

python -m benchmarks.far_away --workdir runs/far

It takes a user's way: a dense model learns on short documents, and is then made a long one.
"""

import argparse
import functools
import json
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.vocabulary_training import train_vocabulary

LENGTH, CUT, TEST_DOCUMENTS = 4096, 512, 400
MARK = "Note:"
WORDS = (
    "small bright heavy quiet yellow lazy extra kind young brave calm proud",
    "cat dog bird river garden engine market teacher window storm pilot farmer",
    "finds follows watches paints moves visits builds lifts hides greets sells keeps",
    "stones apples books chairs boats coins lamps maps roses shoes tents wheels",
)
MODEL = {"hidden_size": 64, "ffn_size": 128, "heads": 4, "encoder_layers": 2, "decoder_layers": 1}


def sentence(rng: random.Random) -> str:
    return " ".join(rng.choice(words.split()) for words in WORDS).capitalize() + "."


def write_task(
    file: Path, count: int, vocabulary: Vocabulary, tokens: Callable[[random.Random], float]
) -> None:
    """Each document fills so many tokens. Only its mark tells the answer from the rest."""
    rng = random.Random(file.name)
    length = functools.cache(lambda text: len(vocabulary.encode(text)))
    with file.open("x") as out:
        for _ in range(count):
            room, document = tokens(rng) - length(MARK) - 1, []
            while (room := room - length(text := sentence(rng))) >= 0:
                document.append(text)
            place = rng.randrange(len(document))
            summary, document[place] = document[place], f"{MARK} {document[place]}"
            print(json.dumps({"document": " ".join(document), "summary": summary}), file=out)


def prepare(folder: Path) -> None:
    folder.mkdir(parents=True)
    rng = random.Random(0)
    texts = [f"{sentence(rng)} {MARK} {sentence(rng)}" for _ in range(2000)]
    vocabulary: Vocabulary = train_vocabulary(texts, 200, exact_size=False)
    (folder / "spiece.model").write_bytes(vocabulary.model)
    write_task(folder / "short.jsonl", 30_000, vocabulary, lambda rng: rng.randint(24, 64))
    write_task(folder / "long.jsonl", 8000, vocabulary, lambda rng: LENGTH / 2 ** rng.uniform(0, 4))
    write_task(folder / "held_out.jsonl", 64, vocabulary, lambda _: LENGTH)
    write_task(folder / "unseen.jsonl", TEST_DOCUMENTS, vocabulary, lambda _: LENGTH)


def pegasus(*arguments: object) -> str:
    command = [sys.executable, "-m", "pegasus_jax", *map(str, arguments)]
    return subprocess.check_output(command, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", required=True, type=Path)
    folder = parser.parse_args().workdir
    if not (data := folder / "data").exists():
        prepare(data)
    shared = ["--target-length=16", "--gin.Step.dropout=0.0", "--gin.Decoding.beam_size=1"]
    pegasus(
        *("finetune", "--workdir", folder / "dense", "--data", data / "short.jsonl", *shared),
        *(f"--gin.Model.{name}={value}" for name, value in MODEL.items()),
        *("--vocab", data / "spiece.model", "--input-length=64", "--gin.Data.pack=False"),
        *("--batch-size=32", "--steps=1000", "--eval-every=500"),
    )
    pegasus(
        *("finetune", "--workdir", folder / "long", "--init-from", folder / "dense", *shared),
        *("--gin.Model.block_size=64", "--gin.Model.global_tokens=8", f"--input-length={LENGTH}"),
        *("--data", data / "long.jsonl", "--validation-data", data / "held_out.jsonl"),
        *("--batch-size=8", "--steps=2000", "--eval-every=200", "--gin.Optimizer.flat_steps=1000"),
    )
    test = data / "unseen.jsonl"
    answers = [json.loads(line)["summary"] for line in test.read_text().splitlines()]
    copied = {}
    for length in LENGTH, CUT:
        best = folder / "long" / "best"
        reading = f"--input-length={length}", "--long-documents=cut"
        lines = pegasus("summarize", "--checkpoint", best, *reading, test)
        pairs = zip(lines.splitlines(), answers, strict=True)
        copied[length] = sum(written == answer for written, answer in pairs) / len(answers)
    print(json.dumps({"copied_exactly_by_input_length": copied}))


if __name__ == "__main__":
    main()
