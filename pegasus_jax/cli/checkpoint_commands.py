"""inspect, import, export and average."""

import dataclasses
import logging
from typing import Any

from pegasus_jax.api import exporting
from pegasus_jax.api.options import VOCAB_HELP, ExportFlags
from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options

log = logging.getLogger(__name__)


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, inspect)
    parser.add_argument("path", metavar="PATH", help=flags.CHECKPOINT_HELP)
    flags.add_json(parser)

    parser = flags.add_command(commands, import_, "import")
    text = "a hub name, a Transformers or PEFT folder, or a checkpoint of T5X or TensorFlow"
    parser.add_argument("source", metavar="SOURCE", help=text)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    text = "where an adapter's base is, if not where the adapter says"
    parser.add_argument("--base", metavar="PATH", help=text)
    parser.add_argument("--vocab", metavar="FILE", help=VOCAB_HELP)

    parser = flags.add_command(commands, export)
    flags.add_checkpoint(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    flags.add(parser, ExportFlags)

    parser = flags.add_command(commands, average)
    text = "a work directory for its last steps, WORKDIR/best for its best, or several checkpoints"
    parser.add_argument("paths", nargs="+", metavar="PATH", help=text)
    text = "how many of the last or best (default: all that were kept)"
    parser.add_argument("--count", type=flags.positive, metavar="N", help=text)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")


def inspect(options: Options) -> None:
    """Verify a checkpoint, and show its step, model, vocabulary, origin and digest."""
    _stay_on_cpu()
    from pegasus_jax.checkpoints.arrays import digest
    from pegasus_jax.loading.opening import open_checkpoint
    from pegasus_jax.loading.weights import load_weights, one_device
    from pegasus_jax.model.weights import count_parameters

    checkpoint = open_checkpoint(options.path)
    about = checkpoint.about
    facts: dict[str, Any] = {
        "path": str(checkpoint.path),
        "step": about.step,
        "parameters": count_parameters(about.model),
        "digest": digest(load_weights(checkpoint, one_device())),
        "model": dataclasses.asdict(about.model),
        "vocabulary": {"ids": about.vocabulary.size, "sha256": about.vocabulary.digest},
        "language": about.language,
        "fields": [name or None for name in about.fields],
        "fine_tuned_on": len(about.documents),
        "input_length": about.input_length,
        "target_length": about.target_length,
        "prefix": about.prefix,
        "long_documents": about.long_documents,
        "truncation_side": about.truncation_side,
        "decoding": dataclasses.asdict(about.decoding),
        "origin": about.origin,
    }
    if causes := list(about.unfollowed.values()):
        facts["unfollowed"] = about.unfollowed if options.json else " ".join(causes)
    if adaptation := about.adaptation:
        facts["adapter"] = dataclasses.asdict(adaptation.lora) | {"base": adaptation.base}
    if not options.json:
        for name in facts.keys() & {"model", "decoding", "adapter"}:
            facts[name] = ", ".join(f"{key}={value}" for key, value in facts[name].items())
        facts["vocabulary"] = str(about.vocabulary)
        facts["fields"] = " and ".join(filter(None, about.fields)) or "the usual ones"
        facts["prefix"] = repr(about.prefix) if about.prefix else "none"
        facts["fine_tuned_on"] = f"{len(about.documents):,} known documents"
        facts["origin"] = ", then ".join(map(_describe_stage, about.origin))
    console.show_facts(facts, as_json=options.json)


def import_(options: Options) -> None:
    """Turn a Transformers, PEFT, T5X or TensorFlow model into a checkpoint."""
    _stay_on_cpu()
    from pegasus_jax.loading.conversion import import_model
    from pegasus_jax.model.weights import count_parameters
    from pegasus_jax.runtime import paths

    out = paths.as_path(options.out)
    about = import_model(options.source, out, options.base, options.vocab).about
    what = f"{count_parameters(about.model):,} parameters"
    what = f"an adapter of {about.adaptation.base}" if about.adaptation else what
    log.info(f"Imported {what} into {out}. Give that folder to --checkpoint or --init-from.")


def export(options: Options) -> None:
    """Write a checkpoint as a folder that Transformers, CTranslate2 or PEFT loads."""
    _stay_on_cpu()
    exporting.write(options)


def average(options: Options) -> None:
    """Average the weights of a run's last or best checkpoints into a new one."""
    _stay_on_cpu()
    from pegasus_jax.loading import averaging
    from pegasus_jax.runtime import paths

    out = paths.as_path(options.out)
    sources = averaging.average(options.paths, options.count, out)
    log.info("Averaged %s into %s.", ", ".join(str(each.path) for each in sources), out)


def _stay_on_cpu() -> None:
    """One CPU reads any checkpoint, and leaves the accelerators to the job that is using them."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def _describe_stage(stage: dict[str, Any]) -> str:
    if stage["stage"] == "import":
        return f"import of {stage['init_from']} ({stage['source_format']})"
    if stage["stage"] == "average":
        return f"average of {len(stage['init_from'])} checkpoints"
    data = f" on {' + '.join(stage['tasks'])}" if stage["tasks"] else ""
    return f"{stage['stage']}{data} for {stage['steps']:,} steps"
