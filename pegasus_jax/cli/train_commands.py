"""pretrain and finetune, and plan, which takes their flags."""

import logging
from typing import Any

from pegasus_jax.api import settings, training
from pegasus_jax.api.options import FinetuneFlags, PretrainFlags
from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options

log = logging.getLogger(__name__)

_MOST_UNSHARDED = 0.02
STAGE_FLAGS: dict[str, type] = {"pretrain": PretrainFlags, "finetune": FinetuneFlags}


def add_commands(commands: Commands) -> None:
    for command in (pretrain, finetune, plan):
        parser = flags.add_command(commands, command)
        text = "ignored, so that a job's flags fit" if command is plan else "local or gs://"
        parser.add_argument("--workdir", required=command is not plan, metavar="DIR", help=text)
        flags.add(
            parser, *STAGE_FLAGS.values() if command is plan else [STAGE_FLAGS[command.__name__]]
        )
        flags.add_gin(parser)
        if command is plan:
            parser.set_defaults(is_for_a_pod=True)
            parser.add_argument("--stage", choices=("pretrain", "finetune"), default="pretrain")
            text = "choose and estimate by arithmetic alone, without the TPU compiler"
            parser.add_argument("--rough", action="store_true", help=text)
            flags.add_json(parser)


def pretrain(options: Options) -> None:
    """Pre-train on documents. The same command again resumes."""
    training.train("pretrain", options)


def finetune(options: Options) -> None:
    """Train on documents and their summaries. The same command again resumes."""
    training.train("finetune", options)


def plan(options: Options) -> None:
    """Compile a job's step for a TPU slice, and estimate its memory and time. Needs no TPU."""
    from pegasus_jax.tpu import planning

    run = settings.load(options)
    facts = planning.plan(options.stage, run, compiles=not options.rough)
    if facts["mesh"]["fsdp"] > 1 and facts.get("unsharded_share", 0) > _MOST_UNSHARDED:
        log.warning(
            "Every chip holds %.0f%% of the parameters whole. In --mesh, make fsdp a divisor of "
            "the hidden size.",
            100 * facts["unsharded_share"],
        )
    console.show_facts(facts if options.json else _in_words(facts), as_json=options.json)


def _in_words(facts: dict[str, Any]) -> dict[str, str]:
    def say(template: str) -> str:
        return template.format(**facts)

    lines = {
        "Hardware": say("{slices} x {tpu}: {chips} chips on {hosts} host(s)"),
        "Mesh": ",".join(f"{axis}={size}" for axis, size in facts["mesh"].items()),
        "Model": say("{parameters:,} parameters; remat {remat}; weights gathered ")
        + ("once a step" if facts["keep_gathered"] else "for every pass"),
        "Batch": say(
            "{batch_size:,} rows of {input_length}/{target_length} tokens; {rows_per_chip} a chip, "
            "in {microbatches} microbatch(es)"
        ),
        "Model FLOPs": say("{model_flops:.3g} a step"),
    }
    if cheaper := facts["cheaper"]:
        lines["Cheaper (estimate)"] = (
            "{slices} x {tpu} does the same steps in {chip_hours_ratio:.0%} of the chip-hours, and "
            "{time_ratio:.1f} times as long"
        ).format(**cheaper)
    if "fits" not in facts:
        verdict = "likely" if facts["likely_fits"] else "NOT likely"
        sent = facts["rough_collective_bytes"] / 1e6
        return lines | {
            "Fits": verdict
            + say(": about {rough_hbm_gib:.1f} GiB of a chip's {hbm_gib} GiB of HBM"),
            "Collectives": f"about {sent:,.0f} MB sent by each chip in a step",
            "Basis": "arithmetic; nothing was compiled, or run on a TPU",
        }
    lines["Model"] += say("; {attention} attention")
    if not facts["fits"]:
        return lines | {
            "Fits": say("NO: it needs {peak_hbm_gib:.1f} GiB of a chip's {hbm_gib} GiB of HBM"),
            "Try": ", or ".join(facts["try"]),
        }
    step = say("{estimated_step_seconds:.3f} s; {estimated_utilization:.0%} utilization")
    if facts["kernel_seconds"][1]:
        step += say("; {best_step_seconds:.3f} s if Splash ran at the matrix units' peak")
    if facts["length_groups"] > 1:
        step += "; batches of shorter documents take less"
    sent = ", ".join(
        f"{kind} {size / 1e6:,.0f}" for kind, size in facts["collective_bytes"].items()
    )
    hiding = "compute can hide" if facts["compute_can_hide_collectives"] else "compute CANNOT hide"
    packing = ", times the documents packed in a row" if facts["packed"] else ""
    guess = "" if facts["steps_given"] else " (a guess: give --steps)"
    return lines | {
        "Fits": say("yes: at most {peak_hbm_gib:.1f} GiB of a chip's {hbm_gib} GiB of HBM"),
        "Step (estimate)": step,
        "Collectives": f"{sent} MB sent by each chip in a step" if sent else "none",
        "Their time (estimate)": say(
            f"{{collective_seconds:.3f}} s, which {hiding}; "
            "with none hidden, a step takes {unhidden_step_seconds:.3f} s"
        ),
        "Run (estimate)": say(
            "{estimated_days:,.2f} days, {estimated_chip_hours:,.0f} chip-hours for {steps:,} steps"
        )
        + guess,
        "Input": say("each host must feed {rows_per_second_per_host:,.0f} documents a second")
        + packing,
        "Basis": "the TPU compiler's cycle estimates; nothing was run on a TPU",
    }
