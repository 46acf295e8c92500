"""From what earlier releases stored to what today's code reads. Nothing here writes."""

import hashlib
import logging
import math
import re
from collections.abc import Sequence
from typing import Any

from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import require
from pegasus_jax.runtime.hashing import digest
from pegasus_jax.text.window import unusual

log = logging.getLogger(__name__)

Facts = dict[str, Any]

_RULES = "Objective.sentence_rules"  # Always 1 in the first release. The second's default was 2.
# A task's metric of such a name now goes by another.
_NOW_OURS = re.compile(r"^((?:validation_)?(?:.*/)?)(support|unsupported_facts)$")
CUT = {"Data.long_documents": "cut"}  # All that those releases could do.
# The model's settings that entered a digest: these always, and those unless they had this value.
# fmt: off
_FIRST_MODEL = (
    "vocab_size", "hidden_size", "ffn_size", "heads", "encoder_layers", "decoder_layers",
    "attention_bias", "logit_bias", "position_frequencies", "start_token", "layer_norm_epsilon",
)
_SECOND_MODEL = {
    "norm": "before", "learned_positions": 0, "scale_embedding": True, "activation": "relu",
    "block_size": 0, "global_tokens": 0, "stagger_blocks": True,
}
# fmt: on


def _checkpoint_2(facts: Facts) -> Facts:
    """Formats 1 and 2 lack the family, fields and documents, and leave out later defaults."""
    model = facts["model"] | {"family": _family(_SECOND_MODEL | facts["model"])}
    run, stages = facts["run"], list(facts["origin"])
    config = run.get("config", {})
    fields = [config.get(f"Data.{side}_field") or "" for side in ("input", "target")]
    trained = [each["stage"] for each in stages if each["stage"] in ("pretrain", "finetune")]
    if config:  # The first release read whole folders, and a position refers to those files.
        kept = {key: value for key, value in config.items() if key != _RULES}
        for key in filter(kept.get, ("Training.best_metric", "Calibration.rank_by")):
            kept[key] = _NOW_OURS.sub(r"\1task_\2", kept[key])
        run = run | {
            "config": {"Data.splits_by_name": False, "Model.family": model["family"]} | CUT | kept
        }
    if "manifest" in run:
        path = [{key: x for key, x in stage.items() if key != "steps"} for stage in stages]
        stages[-1] = stages[-1] | {"run": digest([path, config["Step.seed"], run["manifest"]])}
        run = _run_2(run, stages[-1]["stage"] == "pretrain" and config.get(_RULES) != 2, model)
    is_tuned = trained[-1:] == ["finetune"]
    unsaid = {"vocabulary_file": "spiece.model", "adaptation": None}
    new = {"fields": fields if is_tuned else ["", ""], "documents": hashlib.sha256().hexdigest()}
    return unsaid | facts | new | {"model": model, "run": run, "origin": stages}


def _family(model: Facts) -> str:
    if model["learned_positions"]:
        return "bart" if model["norm"] == "after" else "pegasus"
    return "pegasus_x" if model["block_size"] else "pegasus"


def _run_2(run: Facts, had_other_sentences: bool, model: Facts) -> Facts:
    note = "It was saved by an earlier release, and goes on under this release's rules."
    if had_other_sentences:
        note += " Some texts are split into other sentences than before."
    first_loss = 2.5 * math.log(model["vocab_size"])  # Gives their limits of a blow-up.
    unknown: Facts = {"sound_step": None, "streak": {}, "contents": None}  # To the first release.
    return unknown | run | {"first_loss": first_loss, "migrated": note}


def _job_1(facts: Facts) -> Facts:
    """Of a batch job or of candidates, whose format 1 counted the ranking among its settings."""
    settings = {name: x for name, x in facts["settings"].items() if name != "rank_by"}
    origin = {"weights": facts["model"], "data": facts["data"], "settings": settings}
    return {"origin": origin, "checksum": facts["checksum"]}


def _evaluation_1(facts: Facts) -> Facts:
    """A decoding setting that a release lacked was at its default."""
    return facts | {"decoding": vars(DecodingConfig()) | facts["decoding"]}


def gin_text(text: str, file: object) -> str:
    """The second release's config.gin names the sentence rules, of which only 2 are left."""
    line = rf"(?m)^([\w/]+/)?{re.escape(_RULES)} *= *%d\s*?$"
    require(
        not re.search(line % 1, text),
        f"{file} asks for the first release's sentence rules, which are gone. Delete its line "
        f"{_RULES}. A run then goes on where it was, with today's.",
    )
    return re.sub(line % 2, "", text)


def weights(stored: str | None, now: Any) -> str | None:
    """A stored digest of weights, as today's if it is the one that this Checkpoint had."""
    if not now:
        return stored
    about = now.about
    then = digest([now.checksums, _model(about.model), about.vocabulary.digest, *_adapter(about)])
    return now.digest if stored == then else stored


def _model(model: Any) -> Facts:
    later = [name for name, usual in _SECOND_MODEL.items() if getattr(model, name) != usual]
    return {name: getattr(model, name) for name in (*_FIRST_MODEL, *later)}


def _adapter(about: Any) -> list[Any]:
    own = about.adaptation
    return [own.lora.scale, own.lora.base_dtype, own.base_digest or own.base] if own else []


# From each format to the next. One that has no entry is read as the next is.
UPGRADES = {
    ("checkpoint", 2): _checkpoint_2,
    ("batch job", 1): _job_1,
    ("evaluation", 1): _evaluation_1,
}


def stage_names(
    kind: str, settings: Facts, read: Sequence[str], flags: Facts, start: Any
) -> list[str]:
    """What earlier releases called a sweep's stage, the later first. `start` is its Start."""
    outside = start.vocabulary
    settings = {key: value for key, value in settings.items() if (key, value) not in CUT.items()}
    if source := start.source:
        about, model = source.about, {f"Model.{k}": x for k, x in _model(start.model).items()}
        outside = [source.checksums, model, about.vocabulary.digest, about.language]
        outside += _adapter(about)
        outside += unusual(about.prefix, about.truncation_side).items()  # They heeded neither.
        settings = settings if kind == "evaluate" else settings | model
    inputs = {"vocab": read, "evaluate": [*read, outside, flags]}.get(kind, [read, outside])
    return [
        f"{kind}-{digest([[kind, named, parent, inputs]])[:12]}"
        for parent in (start.stage.earlier_names if start.stage else [None])
        for named in ([settings | {_RULES: 2}, settings] if kind == "pretrain" else [settings])
    ]


def go_on_cutting(config: Any, work: object) -> Any:
    """The RunConfig with which work from such a release ends as it began."""
    if CUT.keys() <= config.given.keys():
        return config
    log.info("An earlier release began %s by cutting long documents, and it goes on so.", work)
    return config.with_bound(CUT)


def report_stage(kind: str, name: str, earlier_names: Sequence[str]) -> None:
    """Says if a stage that was found under one of its `stage_names` had other rules."""
    if kind == "pretrain" and name == earlier_names[-1]:
        log.warning(
            "%s began with the first release's sentence rules, and is kept. Further pre-training "
            "has today's. To treat all arms alike, choose a new --workdir.",
            name,
        )
