"""ROUGE F1 through rouge-score: the same values, from less work."""

import collections
import functools
import itertools
import logging
import re
import statistics
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import regex
from nltk.stem import porter
from rouge_score import rouge_scorer, scoring, tokenize, tokenizers

from pegasus_jax.errors import require
from pegasus_jax.text.sentences import split_sentences
from pegasus_jax.text.words import language_code, split_words

log = logging.getLogger(__name__)

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
MAX_WORD_PAIRS = 25_000_000  # ROUGE-L fills a table with a cell for each.

_OTHER_LETTER = regex.compile(r"[\p{L}--[a-zA-Z]]", regex.VERSION1)
_NOT_A_TO_Z = bytes(byte for byte in range(256) if not bytes([byte]).isalpha())
# English has about one accent in 10,000 letters, and German, Spanish or French over one in 100.
_STRAY_SHARE, _STRAY_LETTERS = 0.01, 10
_INNER_STOP = re.compile(r"[.?!][^\w.?!]*+\w")
_SURROGATE = re.compile("[\ud800-\udfff]")  # The sentence splitter takes only valid Unicode.
_SPELLED_TOKENS = {
    "<n>": "Transformers' PEGASUS writes it for a newline, so replace it with one",
    **dict.fromkeys(("</s>", "<pad>"), "Remove it, or decode with skip_special_tokens=True"),
}

Words = list[str]
Reference = str | Sequence[str]  # Or several, of which any would do.


def score(
    predictions: Sequence[str],
    references: Sequence[Reference],
    language: str | None = None,
    *,
    with_intervals: bool = False,
) -> dict[str, Any]:
    """Mean ROUGE-1, -2, -L and -Lsum F1, from 0 to 100.

    English is scored as in the paper: stemmed, on the letters a to z and digits. Other
    languages keep every letter and are not stemmed. With no language given it is English, unless
    most of the references' letters are outside a to z. ROUGE-Lsum takes lines as sentences, and
    splits a text of one line. A list in place of a reference holds several, and the best counts.
    """
    _check(predictions, references)
    texts = list(each_reference(references))
    language = language or language_for(texts)
    f1 = f1_per_example(predictions, references, language)
    scores = means_and_intervals(f1) if with_intervals else mean_scores(f1)
    warn_of_ignored_letters(texts, language)
    warn_of_spelled_tokens([*predictions, *texts])
    return scores


def alternatives(reference: Reference) -> Sequence[str]:
    return reference if isinstance(reference, list | tuple) else [reference]  # type: ignore[list-item]


def each_reference(references: Iterable[Reference]) -> Iterator[str]:
    return itertools.chain.from_iterable(map(alternatives, references))


def f1_per_example(
    predictions: Collection[str], references: Collection[Reference], language: str = "en"
) -> dict[str, list[float]]:
    """By ROUGE type, each example's F1 from 0 to 1. An empty prediction has 0."""
    _check(predictions, references)
    any_script = functools.partial(split_words, language=language)
    split = _english_splitter() if is_stemmed(language) else any_script
    ngrams = rouge_scorer.RougeScorer(ROUGE_TYPES[:2], tokenizer=_AlreadySplit())

    def f1_of(number: int, *texts: str) -> list[float]:
        reference, prediction = map(split, texts)
        require(
            len(reference) * len(prediction) <= MAX_WORD_PAIRS,
            f"Example {number} has {len(prediction):,} words against {len(reference):,}, and the "
            f"limit for their product is {MAX_WORD_PAIRS:,}. Check that both are summaries.",
        )
        f1 = [value.fmeasure for value in ngrams.score(reference, prediction).values()]
        whole = by_sentence = _lcs_hits(reference, prediction)
        parts = [_sentences(text, language) for text in texts]
        if max(map(len, parts)) > 1:
            by_sentence = _union_lcs_hits(*(list(map(split, each)) for each in parts))
        sizes = max(1, len(prediction)), max(1, len(reference))
        return f1 + [scoring.fmeasure(x / sizes[0], x / sizes[1]) for x in (whole, by_sentence)]

    columns: dict[str, list[float]] = {name: [] for name in ROUGE_TYPES}
    for number, (wanted, written) in enumerate(zip(references, predictions, strict=True), 1):
        found = (f1_of(number, each, written) for each in alternatives(wanted))
        for column, values in zip(columns.values(), zip(*found, strict=True), strict=True):
            column.append(max(values))
    return columns


def _check(predictions: Collection[str], references: Collection[Reference]) -> None:
    require(
        not isinstance(predictions, str) and not isinstance(references, str),
        "score() takes lists of texts. Put a single prediction and reference in lists.",
    )
    require(
        len(predictions) == len(references),
        f"There are {len(predictions)} predictions for {len(references)} references. "
        "Give one of each per example.",
    )
    require(len(references) > 0, "There is nothing to score. Give at least one example.")
    for number, (wanted, written) in enumerate(zip(references, predictions, strict=True), 1):
        require(
            wanted not in ([], ())
            and all(isinstance(x, str) for x in (written, *alternatives(wanted))),
            f"Example {number} has a prediction or reference that is not text. Give strings.",
        )


def _sentences(text: str, language: str) -> list[str]:
    """Its lines, or the sentences of its only line."""
    text = text.strip()
    if "\n" in text or (text.isascii() and not _INNER_STOP.search(text)):
        return text.split("\n")
    return [each.text for each in split_sentences(_SURROGATE.sub(" ", text), language)]


def splits_a_line(texts: Iterable[str], language: str) -> bool:
    """Whether ROUGE-Lsum takes anything but lines as sentences, which is all rouge-score does."""
    return any("\n" not in text.strip() and len(_sentences(text, language)) > 1 for text in texts)


def mean_scores(f1: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: 100 * statistics.fmean(values) for name, values in f1.items()}


def means_and_intervals(f1: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    from pegasus_jax.metrics.intervals import mean_interval  # SciPy is slow to load.

    shares = {name: mean_interval(values) for name, values in f1.items()}
    percent = {name: ends and [100 * end for end in ends] for name, ends in shares.items()}
    return {**mean_scores(f1), "intervals": percent}


def is_stemmed(language: str) -> bool:
    return language_code(language) == "en"


def language_for(references: Iterable[str], usual: str = "en") -> str:
    """`usual`, or und where that is English and most of the letters are outside a to z.

    Give all of a data set's references and no predictions, so that any two systems compare.
    """
    if not is_stemmed(usual):
        return usual
    a_to_z, others = _count_letters(references)
    return "und" if others.total() > a_to_z else usual


def _count_letters(texts: Iterable[str]) -> tuple[int, collections.Counter[str]]:
    """How many are from a to z, and how often each other one occurs."""
    a_to_z, others = 0, collections.Counter[str]()
    for text in texts:
        composed = unicodedata.normalize("NFC", text)
        a_to_z += len(composed.encode("ascii", "ignore").translate(None, _NOT_A_TO_Z))
        if not composed.isascii():
            others.update(_OTHER_LETTER.findall(composed))
    return a_to_z, others


def count_ignored_letters(texts: Iterable[str], language: str) -> int:
    return _count_letters(texts)[1].total() if is_stemmed(language) else 0


def describe_ignored_letters(references: Iterable[str], language: str) -> str:
    """Nothing for the stray accents of English text."""
    a_to_z, lost = _count_letters(references if is_stemmed(language) else ())
    stray = max(_STRAY_LETTERS, _STRAY_SHARE * a_to_z)
    if lost.total() <= min(stray, a_to_z):
        return ""
    share = lost.total() / (a_to_z + lost.total())
    return (
        f"English ROUGE, like the paper's, ignores letters other than a to z: {share:.0%} of the "
        f"references' letters, such as {', '.join(letter for letter, _ in lost.most_common(3))}. "
        "To keep them, give the text's language, as in --language fr, or und for any."
    )


def warn_of_ignored_letters(references: Iterable[str], language: str) -> None:
    if description := describe_ignored_letters(references, language):
        log.warning("%s", description)


def warn_of_spelled_tokens(texts: Iterable[str]) -> None:
    found = collections.Counter(each for text in texts for each in _SPELLED_TOKENS if each in text)
    for token, remedy in _SPELLED_TOKENS.items():
        if count := found[token]:
            log.warning(
                '%s of the texts hold %s, which is scored as the word "%s". %s.',
                *(f"{count:,}", token, token.strip("</>"), remedy),
            )


class _AlreadySplit(tokenizers.Tokenizer):
    def tokenize(self, text: Words) -> Words:
        return text


def _english_splitter() -> Callable[[str], Words]:
    """rouge-score's stemming tokenizer, run once for each distinct word."""
    stemmer = porter.PorterStemmer()
    tokens = functools.lru_cache(1 << 18)(lambda word: tokenize.tokenize(word, stemmer))
    words = tokenize.NON_ALPHANUM_RE.split
    return lambda line: [token for word in words(line.lower()) for token in tokens(word)]


def _lcs_hits(reference: Words, prediction: Words) -> int:
    # Words that only one side has are in no common subsequence, and are most of the table.
    shared = set(reference).intersection(prediction)
    kept = ([word for word in words if word in shared] for words in (reference, prediction))
    return len(rouge_scorer.lcs_ind(*kept))


def _union_lcs_hits(reference: list[Words], prediction: list[Words]) -> int:
    """The reference's words in an LCS with any predicted sentence, as often as predicted."""
    found: collections.Counter[str] = collections.Counter()
    for line in reference:
        places = {place for other in prediction for place in _lcs_places(line, other)}
        found.update(line[place] for place in places)
    return (found & collections.Counter(itertools.chain(*prediction))).total()


def _lcs_places(reference: Words, prediction: Words) -> list[int]:
    shared = set(reference).intersection(prediction)
    places = [place for place, word in enumerate(reference) if word in shared]
    # Which of several LCSs rouge-score picks depends on where the prediction has other words,
    # but not on how many. So each run of them leaves one blank.
    kept: Words = []
    for word in prediction:
        if word in shared:
            kept.append(word)
        elif kept and kept[-1]:
            kept.append("")
    return [places[at] for at in rouge_scorer.lcs_ind([reference[p] for p in places], kept)]
