"""Documents a second through the whole input pipeline, beside selection by rouge-score."""

import contextlib
import functools
import itertools

from benchmarks import turns
from benchmarks.data import Data, read_texts
from benchmarks.turns import OURS, Round
from pegasus_jax.text.sentences import split_sentences

PIPELINE_DOCUMENTS, ROUGE_SCORE_DOCUMENTS = 6000, 150


def ours(data: Data) -> Round:
    """From the file to packed 512/256 batches."""
    from pegasus_jax.cli import console

    console.set_up()

    from pegasus_jax.data import registry, settings
    from pegasus_jax.data.config import DataConfig
    from pegasus_jax.data.stream import Stream

    config = DataConfig(files=str(data.articles), vocab=str(data.article_vocabulary))
    in_force, seeds = settings.Settings(config), itertools.count()

    def read() -> tuple[float, None]:
        with settings.use(in_force):
            tasks = registry.find_tasks(pairs=False)
            # A new pipeline each time, so that nothing is made between the rounds.
            layout = registry.batch_layout(tasks, 64)
            stream = Stream(registry.mixing_rates(tasks), layout, next(seeds))
            with contextlib.closing(stream):
                taken = (position["tasks"]["data"]["counts"]["records"] for _, position in stream)
                return next(count for count in taken if count >= PIPELINE_DOCUMENTS), None

    return read


def peer(data: Data) -> Round:
    """Ind-Orig's scores alone: no reading, splitting, tokenizing or packing."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer, texts = RougeScorer(["rouge1"]), read_texts(data.articles)
    sample = texts[:: max(1, len(texts) // ROUGE_SCORE_DOCUMENTS)]
    documents = [[sentence.text for sentence in split_sentences(text)] for text in sample]

    def score() -> tuple[float, None]:
        for sentences in documents:
            for index, sentence in enumerate(sentences):
                scorer.score(" ".join(sentences[:index] + sentences[index + 1 :]), sentence)
        return len(documents), None

    return score


def compare(data: Data) -> float:
    contenders: dict[str, turns.Contender] = {
        OURS: functools.partial(ours, data),
        "rouge-score": functools.partial(peer, data),
    }
    records = turns.take_turns(contenders, rounds=3)
    turns.show("Gap-sentence examples, Ind-Orig", "Documents", records)
    return turns.speedup(records, "rouge-score")
