"""The training pairs that are left out, since their documents do not support their references."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Sequence

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.data.seqio.bound import BoundTask, narrowest_mode
from pegasus_jax.errors import require
from pegasus_jax.evaluation.cases import Case
from pegasus_jax.inference.checker import Checker
from pegasus_jax.inference.saved_checks import open_checks
from pegasus_jax.metrics import rouge
from pegasus_jax.runtime import hosts, paths
from pegasus_jax.store.folder import json_bytes
from pegasus_jax.training.examples import training_cases
from pegasus_jax.training.ownership import UNSUPPORTED

log = logging.getLogger(__name__)


def write_unsupported(
    tasks: Sequence[BoundTask], checker: Checker, language: str | None, workdir: paths.Path
) -> None:
    """All hosts call it, and only the first reads. What an earlier start checked is reused."""
    mode = hosts.from_first(lambda: narrowest_mode(tasks, workdir))
    saved, lines = hosts.together(lambda: open_checks(workdir, mode)), list[bytes]()
    for task in (each for each in tasks if not each.makes_gaps):
        cases: dict[str, Case] = {}

        def read(task: BoundTask = task, cases: dict[str, Case] = cases) -> tuple[int, str]:
            cases |= training_cases(task, "drop unsupported pairs")
            return len(cases), language or rouge.language_for(x.reference for x in cases.values())

        total, spoken = hosts.from_first(read)
        pairs = ((case.document, case.reference) for case in cases.values())
        checks = list(checker.checks(pairs, spoken, saved, total))
        count = sum(each.is_doubtful for each in checks)
        require(
            count < total,
            f"None of the {total:,} references of {task.name} is supported by its document, so "
            "nothing would be left to train on. Check --input-field, --target-field and "
            "--checker, or leave out --drop-unsupported.",
        )
        log.info(
            f"{task.name}: {count:,} of {total:,} pairs ({count / total:.1%}) are left out as "
            f"unsupported. {workdir / UNSUPPORTED} lists them."
        )
        for (key, case), check in zip(cases.items(), checks, strict=False):
            row = {"example": key, "task": task.name, "reference": case.reference}
            lines += [json_bytes(row | dataclasses.asdict(check))] * check.is_doubtful
    hosts.from_first(lambda: paths.write_bytes(workdir / UNSUPPORTED, b"".join(lines), mode=mode))


class Unsupported:
    """Every host holds all the keys."""

    def __init__(self, workdir: paths.Path, resumed: Checkpoint | None) -> None:
        file = workdir / UNSUPPORTED
        content = paths.read_bytes(file) if paths.exists(file) else b""
        self.digest = hashlib.sha256(content).hexdigest()
        require(
            not resumed or resumed.about.run["unsupported"] == self.digest,
            f"{file} is missing, or is not what this run has left out. Put it back, or start a "
            "new --workdir with --init-from this one.",
        )
        self.keys = {json.loads(line)["example"] for line in content.splitlines()}
