"""Each test target's highest bigram recall in any document of a corpus, and ROUGE without them."""

import collections
import dataclasses
import functools
import json
import logging
import operator
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import apache_beam as beam
import numpy as np
from apache_beam.options.pipeline_options import PipelineOptions

from pegasus_jax.corpus import runner
from pegasus_jax.corpus.bigrams import TargetIndex
from pegasus_jax.corpus.folders import CorpusOutput, Output, write_lines
from pegasus_jax.corpus.sources import Corpus, Piece, Reader
from pegasus_jax.data.config import HUB_PREFIX, TFDS_PREFIX
from pegasus_jax.data.readers import BadRow
from pegasus_jax.errors import require
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import stable_hash
from pegasus_jax.store.folder import json_bytes
from pegasus_jax.text.words import split_words

if TYPE_CHECKING:  # Workers import this module, and need neither.
    from pegasus_jax.corpus.targets import Target
    from pegasus_jax.evaluation.scores import Scored

log = logging.getLogger(__name__)

TARGETS, DOCUMENTS = "targets.jsonl", "documents"
SHARD_BYTES = 32 << 20
# What is compared at once. These bound the memory, whatever the corpus.
BATCH_PAIRS = 4 << 20
_BATCH_CHARACTERS = 1 << 19


class _ReportOutput(Output):
    record, subfolder = "overlap.json", DOCUMENTS
    contents = re.compile(rf"targets\.jsonl|{DOCUMENTS}/\d{{5,}}(-\d{{5,}}){{2}}\.jsonl")
    samples = (TARGETS, f"{DOCUMENTS}/00000-00000-00000.jsonl")


def overlap(
    targets: Sequence["Target"],
    corpus: Corpus,
    options: PipelineOptions,
    *,
    target_patterns: Sequence[str] = (),
    min_words: int = 2,
    predictions: Sequence[str] = (),
    out: str | None = None,
    clean_corpus: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    require(
        bool(out) or runner.is_local(options),
        "A cluster hands its results back through a folder. Pass --out gs://BUCKET/PATH.",
    )
    require(min_words >= 2, "A bigram has two words. Give --min-target-words 2 or more.")
    report = _ReportOutput(out) if out else None
    clean = CorpusOutput(clean_corpus) if clean_corpus else None
    outputs = [output for output in (report, clean) if output]
    if len(outputs) == 2:
        outer, inner = sorted((f"{output.path}/" for output in outputs), key=len)
        require(not inner.startswith(outer), "--out and --clean-corpus overlap. Give two folders.")
    for output in outputs:
        output.check(corpus.files, [*corpus.patterns, *target_patterns], overwrite=overwrite)
    scored = {name: _score(name, targets) for name in predictions}
    for output in outputs:
        output.begin()

    words = [len(split_words(target.text)) for target in targets]
    bigrams = [count - 1 if count >= min_words else 0 for count in words]
    target_files = paths.expand(
        p for p in target_patterns if not p.startswith((TFDS_PREFIX, HUB_PREFIX))
    )
    modes = (paths.narrowest_mode([*corpus.files, *target_files], each.path) for each in outputs)
    mode = functools.reduce(operator.and_, modes, paths.PUBLIC)
    texts = [target.text if size else "" for target, size in zip(targets, bigrams, strict=True)]
    job = {"targets": texts, "numbers": [each.number for each in targets], "files": corpus.files}
    found = _scan(job, corpus, report, clean, options, mode)
    counts = {
        key: found["counts"].get(key, 0) for key in ("records", "bad_row", "empty", "matching")
    }
    documents = counts["records"] - counts["bad_row"] - counts["empty"]
    require(documents > 0, "The corpus has no documents. Check --corpus and --corpus-field.")

    rows = [
        {
            "index": target.number,
            "target": target.text,
            "recall": found["shared"][at] / bigrams[at] if bigrams[at] else None,
            "file": corpus.files[found["file"][at]] if found["shared"][at] else None,
            "line": found["line"][at] or None,
            "matching_documents": found["matches"][at],
        }
        for at, target in enumerate(targets)
    ]
    matches = [row for row in rows if row["matching_documents"]]
    matched = {
        "above_0.8": {row["index"] for row in matches},
        "at_1.0": {row["index"] for row in matches if row["recall"] == 1},
    }
    result = {
        "examples": len(rows),
        **{name: len(numbers) for name, numbers in matched.items()},
        "shares": {name: len(numbers) / len(rows) for name, numbers in matched.items()},
        "too_short": bigrams.count(0),
        "min_target_words": min_words,
        "documents": documents,
        "matching_documents": counts["matching"],
        "bad_rows": counts["bad_row"],
        "scores": {name: _without(each, matched) for name, each in scored.items()},
        "matches": matches,
    }
    listings = [name for name in found["written"] if name.startswith(DOCUMENTS)]
    if clean:
        shards = dict(sorted(item for item in found["written"].items() if item[0] not in listings))
        record = {"records": counts.pop("records"), "train": sum(shards.values()), "validation": 0}
        clean.finish(record | {"dropped": counts, "shards": shards}, shards)
    if report:
        write_lines(str(report.path), TARGETS, map(json_bytes, rows), mode)
        report.finish(result, [TARGETS, *listings])
    return result


def _scan(
    job: dict[str, Any],
    corpus: Corpus,
    report: Output | None,
    clean: Output | None,
    options: PipelineOptions,
    mode: int,
) -> dict[str, Any]:
    targets = len(job["targets"])
    log.info(f"Comparing {targets:,} targets with about {corpus.estimated_bytes / 2**20:,.1f} MiB.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = report.path if report else paths.Path(scratch)
        with runner.scratch_file(folder) as job_file:
            paths.write_bytes(job_file, json.dumps(job).encode(), mode=mode)
            folders = (str(output.path) if output else None for output in (report, clean))
            scan = runner.Work(_scan_piece, corpus.reader, str(job_file), mode, *folders)

            def build(pipeline: beam.Pipeline) -> beam.PCollection:
                findings = corpus.pieces(pipeline) | "Scan" >> beam.ParDo(scan)
                merged = findings | "Merge" >> beam.CombineGlobally(_merge, targets)
                return merged | "To JSON" >> beam.Map(Findings.to_json)

            return runner.run(build, options, folder)


def _score(name: str, targets: Sequence["Target"]) -> "Scored":
    """Refuses predictions of another test set, before the corpus is read."""
    from pegasus_jax.evaluation.scores import read_predictions, score

    scored = score(read_predictions(name))
    by_number = {target.number: target for target in targets}
    are_cut = scored.setup and scored.setup.references == "cut"
    for row in scored.rows:
        target = by_number.get(row.index)
        require(
            target is not None
            and (
                target.document_hash == stable_hash(row.document or "")
                if are_cut
                else target.text == row.reference.strip()
            ),
            f"{name} is not of this test set: its example {row.index} has the reference "
            f"{row.reference[:60]!r}. Give the --data, or --task and --split, that was evaluated.",
        )
    if len(scored.rows) < len(targets):
        log.warning(
            f"{name} has predictions for {len(scored.rows):,} of {len(targets):,} examples."
        )
    return scored


def _without(scored: "Scored", matched: dict[str, set[int]]) -> dict[str, Any]:
    from pegasus_jax.metrics.rouge import mean_scores

    def means(left_out: set[int]) -> dict[str, Any]:
        kept = [at for at, row in enumerate(scored.rows) if row.index not in left_out]
        f1 = {name: [values[at] for at in kept] for name, values in scored.f1.items()}
        return {"examples": len(kept), **(mean_scores(f1) if kept else {})}

    return {"all": means(set())} | {
        f"without_{name}": means(each) for name, each in matched.items()
    }


# The rest runs on the workers: a piece of the corpus against the index of the targets.


class Document(NamedTuple):
    file: int
    line: int
    text: str


@dataclasses.dataclass
class Findings:
    # By target: the most bigrams in one document, the first that has them, and its matches.
    shared: np.ndarray
    file: np.ndarray
    line: np.ndarray
    matches: np.ndarray
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    written: dict[str, int] = dataclasses.field(default_factory=dict)  # Lines, by file name.

    @classmethod
    def nothing(cls, targets: int) -> "Findings":
        return cls(*np.zeros((4, targets), np.int64))

    def to_json(self) -> Any:
        values = vars(self).items()
        return {k: v.tolist() if isinstance(v, np.ndarray) else dict(v) for k, v in values}


def _merge(parts: Iterable[Any], targets: int) -> Any:
    """Gives the same findings in any order."""
    ours = Findings.nothing(targets)
    for theirs in parts:
        earlier = np.where(
            theirs.file == ours.file, theirs.line < ours.line, theirs.file < ours.file
        )
        better = np.where(theirs.shared == ours.shared, earlier, theirs.shared > ours.shared)
        for name in ("shared", "file", "line"):
            np.copyto(getattr(ours, name), getattr(theirs, name), where=better)
        ours.matches += theirs.matches
        ours.counts.update(theirs.counts)
        ours.written.update(theirs.written)
    return ours


def _scan_piece(
    piece: Piece, reader: Reader, job_file: str, mode: int, report: str | None, out: str | None
) -> Iterator[Findings]:
    """The file holds the targets and the corpus's file names, too many for a job's graph."""
    index, numbers, files = _load(job_file)
    found = Findings.nothing(len(numbers))
    matching = _Shards(found.written, mode, report, f"{DOCUMENTS}/{piece.name}")
    clean = _Shards(found.written, mode, out, f"train-{piece.name}")
    most = max(1, BATCH_PAIRS // len(numbers))
    for batch in _batches(_documents(reader, piece, found.counts), most):
        matched = _compare(index, batch, found)
        found.counts["matching"] += len(matched)
        for at, (file, line, text) in enumerate(batch):
            if at in matched:
                targets = sorted(numbers[target] for target in matched[at])
                matching.add(file=files[file], line=line, targets=targets, text=text)
            else:
                clean.add(text=text)
    matching.flush()
    clean.flush()
    yield found


def _documents(reader: Reader, piece: Piece, counts: dict[str, int]) -> Iterator[Document]:
    for file, record in reader.read(piece):
        counts["records"] += 1
        if isinstance(record, BadRow):
            counts["bad_row"] += 1
        elif text := record.values[0].strip():
            yield Document(file, record.line, text)
        else:
            counts["empty"] += 1


def _compare(index: TargetIndex, batch: list[Document], found: Findings) -> dict[int, list[int]]:
    """Adds to the findings, and returns the targets that each matching document matches."""
    to_match = 4 * index.sizes // 5 + 1  # For a recall above 0.8.
    document, target, shared = index.pairs(
        [each.text for each in batch], np.minimum(found.shared + 1, to_match)
    )
    # The most shared bigrams, and among equals the first document.
    rank = np.zeros_like(found.shared)
    np.maximum.at(rank, target, shared * len(batch) + len(batch) - 1 - document)
    most, from_end = np.divmod(rank, len(batch))
    better = most > found.shared
    places = np.array([each[:2] for each in reversed(batch)])[from_end[better]]
    found.shared[better], found.file[better], found.line[better] = most[better], *places.T

    is_match = shared >= to_match[target]
    np.add.at(found.matches, target[is_match], 1)
    matched = collections.defaultdict(list)
    for at, number in zip(document[is_match].tolist(), target[is_match].tolist(), strict=True):
        matched[at].append(number)
    return dict(matched)


def _batches(documents: Iterable[Document], most: int) -> Iterator[list[Document]]:
    batch, characters = [], 0
    for document in documents:
        batch.append(document)
        characters += len(document.text)
        if len(batch) == most or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


@functools.lru_cache(maxsize=1)
def _load(job_file: str) -> tuple[TargetIndex, list[int], list[str]]:
    job = json.loads(paths.read_bytes(paths.Path(job_file)))
    return TargetIndex(job["targets"]), job["numbers"], job["files"]


class _Shards:
    """Writes rows in files of bounded size, or nowhere if there is no folder."""

    def __init__(self, written: dict[str, int], mode: int, folder: str | None, stem: str) -> None:
        self._folder, self._stem, self._written, self._mode = folder, stem, written, mode
        self._lines: list[bytes] = []
        self._size = self._number = 0

    def add(self, **fields: Any) -> None:
        if self._folder:
            self._lines.append(json_bytes(fields))
            self._size += len(self._lines[-1])
            if self._size >= SHARD_BYTES:
                self.flush()

    def flush(self) -> None:
        if self._folder and self._lines:
            name = f"{self._stem}-{self._number:05}.jsonl"
            write_lines(self._folder, name, self._lines, self._mode)
            self._written[name] = len(self._lines)
            self._lines, self._size, self._number = [], 0, self._number + 1
