"""bart-large-cnn at its own settings on 50 news articles, beside CTranslate2.

To find each side's best batch size: python -m benchmarks.real_beam 4 8 16
"""

import functools
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import turns
from benchmarks.data import read_texts
from benchmarks.turns import OURS, Round
from pegasus_jax.errors import RunError, UserError

NAME, PEER = "facebook/bart-large-cnn", "CTranslate2"
OUR_BATCH, THEIR_BATCH = 16, 16


def ours(documents: list[str], batch_size: int) -> Round:
    from pegasus_jax.inference.writer import Writer
    from pegasus_jax.loading.opening import open_checkpoint
    from pegasus_jax.runtime.memory import keep_freed_memory

    keep_freed_memory()  # As the commands do.
    writer = Writer(
        open_checkpoint(NAME), {}, reading={"long_documents": "cut"}, batch_size=batch_size
    )

    def summarize() -> tuple[float, list[str]]:
        results = writer.stream_ids(iter([list(map(writer.document_ids, documents))]))
        return len(documents), [result.summary for result in results]

    return summarize


def peer(documents: list[str], batch_size: int, folder: Path) -> Round:
    import ctranslate2
    import tokenizers

    threads = len(os.sched_getaffinity(0))
    model = ctranslate2.Translator(str(folder), compute_type="float32", intra_threads=threads)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(1024)
    id_of = tokenizer.get_vocab()

    def summarize() -> tuple[float, list[str]]:
        results = model.translate_batch(
            [tokenizer.encode(text.strip()).tokens for text in documents],
            target_prefix=[["<s>"]] * len(documents),
            max_batch_size=batch_size,  # It sorts by length, and drops finished rows.
            beam_size=4,
            length_penalty=2,
            no_repeat_ngram_size=3,
            min_decoding_length=55,
            max_decoding_length=140,
        )
        ids = ([id_of[token] for token in each.hypotheses[0]] for each in results)
        return len(documents), [tokenizer.decode(each).strip() for each in ids]

    return summarize


def convert(folder: Path) -> None:
    from pegasus_jax.loading.conversion import export_for_ctranslate2
    from pegasus_jax.runtime import paths

    export_for_ctranslate2(NAME, paths.Path(folder), "float32")


def articles_file() -> Path:
    return Path(os.environ.get("PEGASUS_TEST_DATA", ""), "scored/bart_cnndm_50.jsonl.gz")


def compare(batch_sizes: Sequence[int] = ()) -> float | None:
    with tempfile.TemporaryDirectory() as name:
        try:
            documents = read_texts(articles_file(), "document")
            turns.apart(convert, folder := Path(name))
        except (RunError, UserError) as error:
            print(f"\nBeam search on real work is left out. {error}")
            return None
        for pair in [(size, size) for size in batch_sizes] or [(OUR_BATCH, THEIR_BATCH)]:
            contenders: dict[str, turns.Contender] = {
                OURS: functools.partial(ours, documents, pair[0]),
                PEER: functools.partial(peer, documents, pair[1], folder),
            }
            records = turns.take_turns(contenders, rounds=2)
            title = f"{NAME}, {len(documents)} articles, in batches of {pair[0]} and {pair[1]}"
            turns.show(title, "Documents", records)
    summaries = zip(records[OURS].first_result, records[PEER].first_result, strict=True)
    print(f"{PEER} wrote {sum(a == b for a, b in summaries)} of our summaries.")
    return turns.speedup(records, PEER)


if __name__ == "__main__":
    compare(list(map(int, sys.argv[1:])))
