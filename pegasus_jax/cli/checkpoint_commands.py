"""inspect."""

import dataclasses
from typing import TYPE_CHECKING, Any

from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options

if TYPE_CHECKING:
    pass


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, inspect)
    parser.add_argument("path", metavar="PATH", help=flags.CHECKPOINT_HELP)
    flags.add_json(parser)


def inspect(options: Options) -> None:
    """Verify a checkpoint, and show its step, model, vocabulary, origin and digest."""
    import jax

    # One CPU reads any checkpoint, and leaves the accelerators to the job that is using them.
    jax.config.update("jax_platforms", "cpu")

    from pegasus_jax.checkpoints.arrays import digest, restore
    from pegasus_jax.checkpoints.checkpoint import Checkpoint
    from pegasus_jax.model.weights import abstract_weights, count_parameters
    from pegasus_jax.sharding import MeshConfig, make_mesh

    checkpoint = Checkpoint.find(options.path)
    about = checkpoint.about
    abstract = abstract_weights(about.model, make_mesh(MeshConfig(), jax.devices()[:1]))
    facts: dict[str, Any] = {
        "path": str(checkpoint.path),
        "step": about.step,
        "parameters": count_parameters(about.model),
        "digest": digest(restore(checkpoint, {"weights": abstract})["weights"]),
        "model": dataclasses.asdict(about.model),
        "vocabulary": {"ids": about.vocabulary.size, "sha256": about.vocabulary.digest},
        "language": about.language,
        "input_length": about.input_length,
        "target_length": about.target_length,
        "origin": about.origin,
    }
    if not options.json:
        facts["model"] = ", ".join(f"{key}={value}" for key, value in facts["model"].items())
        facts["vocabulary"] = str(about.vocabulary)
        facts["origin"] = ", then ".join(
            f"{each['stage']} on {' + '.join(each['tasks'])} for {each['steps']:,} steps"
            for each in about.origin
        )
    console.show_facts(facts, as_json=options.json)
