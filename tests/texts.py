"""Seeded synthetic text, and files of it."""

import gzip
import json
import random

NOUNS = ["cat", "dog", "bird", "river", "garden", "engine", "market", "teacher", "window", "storm"]
VERBS = ["finds", "follows", "watches", "paints", "moves", "visits", "builds", "quits", "jumps"]
ADJECTIVES = ["small", "bright", "heavy", "quiet", "yellow", "lazy", "extra", "kind"]


def sentence(rng, topic=None):
    subject = topic or rng.choice(NOUNS)
    adjectives = " ".join(rng.choices(ADJECTIVES, k=rng.randint(1, 2)))
    return f"The {adjectives} {subject} {rng.choice(VERBS)} the {rng.choice(NOUNS)}."


def documents(count, seed=0, sentences=(2, 7)):
    rng = random.Random(seed)
    return [
        "".join(
            sentence(rng) + rng.choice([" ", " ", "\n"]) for _ in range(rng.randint(*sentences))
        ).strip()
        for _ in range(count)
    ]


def pairs(count, seed=0):
    """The summary names the subject of the document's sentences, which a tiny model can learn."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        topic = rng.choice(NOUNS)
        document = " ".join(sentence(rng, topic) for _ in range(rng.randint(2, 3)))
        rows.append({"document": document, "summary": f"The {topic}"})
    return rows


def write_rows(path, rows):
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    content = path.read_bytes()
    content = gzip.decompress(content) if path.suffix == ".gz" else content
    return [json.loads(line) for line in content.split(b"\n") if line]
