"""What evaluate and summarize share: their flags, and the Summarizer that these describe."""

import dataclasses
from typing import TYPE_CHECKING

from pegasus_jax.cli import flags
from pegasus_jax.cli.flags import Options, Parser, bind

if TYPE_CHECKING:
    from pegasus_jax.checkpoints.checkpoint import Checkpoint
    from pegasus_jax.summarizer import Summarizer
    from pegasus_jax.training.config import RunConfig


def add_decoding(parser: Parser) -> None:
    parser.add_argument("--checkpoint", required=True, metavar="PATH", help=flags.CHECKPOINT_HELP)
    bind(parser, "--beam-size", "Decoding.beam_size", "1 is greedy", type=int)
    bind(parser, "--alpha", "Decoding.alpha", "the length penalty", type=float, metavar="A")
    bind(parser, "--min-length", "Decoding.min_length", "tokens in a summary", type=int)
    bind(parser, "--max-length", "Decoding.max_length", "tokens in a summary", type=int)
    flags.add_input_length(parser)
    parser.add_argument(
        "--batch-size", type=flags.positive, default=16, metavar="N", help="documents at a time"
    )
    flags.add_mesh(parser)
    flags.add_json(parser)
    flags.add_gin(parser)


def open_checkpoint(options: Options) -> tuple["Checkpoint", "RunConfig"]:
    """The checkpoint, and the configuration with its settings where none are given."""
    from pegasus_jax import config, hosts
    from pegasus_jax.checkpoints.checkpoint import Checkpoint
    from pegasus_jax.training.config import section_values

    run = config.load(*flags.gin_inputs(options))
    hosts.connect()
    checkpoint = Checkpoint.find(options.checkpoint)
    about = checkpoint.about
    own = {
        f"Data.{key}": getattr(about, key) for key in ("language", "input_length", "target_length")
    }
    return checkpoint, run.with_defaults(own | section_values("Decoding", about.decoding))


def summarizer(checkpoint: "Checkpoint", run: "RunConfig", options: Options) -> "Summarizer":
    from pegasus_jax.summarizer import Summarizer

    return Summarizer(
        checkpoint,
        **dataclasses.asdict(run.decoding),
        input_length=run.data.input_length,
        batch_size=options.batch_size,
        mesh=run.mesh,
        compute=run.compute,
    )
