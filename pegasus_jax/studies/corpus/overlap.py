"""Each test target's highest bigram recall in any document of a corpus, and ROUGE without them."""

import json
import logging
import re
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from pegasus_jax import paths
from pegasus_jax.data.hashing import stable_hash
from pegasus_jax.errors import require
from pegasus_jax.studies.corpus import runner
from pegasus_jax.studies.corpus.folders import Output, json_line, write_lines
from pegasus_jax.studies.corpus.scanning import DOCUMENTS, Merge, Scanner
from pegasus_jax.studies.corpus.sources import Corpus
from pegasus_jax.studies.corpus.targets import Target
from pegasus_jax.text.words import split_words

if TYPE_CHECKING:
    from pegasus_jax.evaluation.scores import Scored

log = logging.getLogger(__name__)

REPORT, TARGETS = "overlap.json", "targets.jsonl"
_REPORT_FILES = re.compile(rf"targets\.jsonl|{DOCUMENTS}/[\d-]+\.jsonl")
_SAMPLES = (TARGETS, f"{DOCUMENTS}/00000-00000-00000.jsonl")


def overlap(
    targets: Sequence[Target],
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
    report = Output(paths.as_path(out), REPORT, DOCUMENTS, _REPORT_FILES, _SAMPLES) if out else None
    clean = Output.corpus(clean_corpus) if clean_corpus else None
    outputs = [output for output in (report, clean) if output]
    if len(outputs) == 2:
        outer, inner = sorted((f"{output.folder}/" for output in outputs), key=len)
        require(not inner.startswith(outer), "--out and --clean-corpus overlap. Give two folders.")
    for output in outputs:
        output.check(corpus.files, [*corpus.patterns, *target_patterns], overwrite=overwrite)
    scored = {name: _score(name, targets) for name in predictions}
    for output in outputs:
        output.begin()

    words = [len(split_words(target.text)) for target in targets]
    bigrams = [count - 1 if count >= min_words else 0 for count in words]
    found = _scan(targets, bigrams, corpus, report, clean, options)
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
        write_lines(str(report.folder), TARGETS, (json_line(**row) for row in rows))
        report.finish(result, [TARGETS, *listings])
    return result


def _scan(
    targets: Sequence[Target],
    bigrams: Sequence[int],
    corpus: Corpus,
    report: Output | None,
    clean: Output | None,
    options: PipelineOptions,
) -> dict[str, Any]:
    job = {
        "targets": [
            target.text if size else "" for target, size in zip(targets, bigrams, strict=True)
        ],
        "numbers": [target.number for target in targets],
        "files": corpus.files,
    }
    log.info(
        f"Comparing {len(targets):,} targets with about {corpus.estimated_bytes / 2**20:,.1f} MiB."
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = report.folder if report else paths.Path(scratch)
        with runner.scratch_file(folder) as job_file:
            paths.write_bytes(job_file, json.dumps(job).encode())
            folders = (str(output.folder) if output else None for output in (report, clean))
            scanner = Scanner(corpus.reader, str(job_file), *folders)

            def build(pipeline: beam.Pipeline) -> beam.PCollection:
                findings = corpus.pieces(pipeline) | "Scan" >> beam.Map(scanner.scan)
                return findings | "Merge" >> beam.CombineGlobally(Merge(len(targets)))

            return runner.run(build, options, folder)


def _score(name: str, targets: Sequence[Target]) -> "Scored":
    """Refuses predictions of another test set, before the corpus is read."""
    from pegasus_jax.evaluation.rescoring import score_file

    scored, by_number = score_file(name), {target.number: target for target in targets}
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
