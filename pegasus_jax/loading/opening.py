"""From the name that a user gives to a checkpoint, in our format or in another."""

import dataclasses

from pegasus_jax.checkpoints.checkpoint import (
    ABOUT,
    Checkpoint,
    is_whole_step,
    whole_steps,
)
from pegasus_jax.errors import UserError, require
from pegasus_jax.interop.folders import (
    CHECKPOINT_KINDS,
    CONFIG_FILE,
    is_hub_name,
    require_some_checkpoint,
)
from pegasus_jax.interop.foreign_model import Vocab
from pegasus_jax.interop.peft_format import PEFT
from pegasus_jax.interop.reading import foreign_model_in, open_foreign
from pegasus_jax.interop.tokenizer_files import given_vocabulary
from pegasus_jax.runtime import hosts, paths


def open_checkpoint(
    name: paths.PathLike, base: str | None = None, vocab: Vocab = None
) -> Checkpoint:
    """A work directory's latest step, WORKDIR/best, one step, or a model in another format.

    `base` is where an adapter's base is, if not where the adapter says.
    """
    found = _open(name, base, vocab)
    if not base or (found.read_foreign and found.about.origin[-1]["source_format"] == PEFT):
        return found  # PEFT's was opened over that base.
    if not found.about.adaptation:
        raise UserError(f"{name} is not an adapter, so it has no base. Leave out --base.")
    place = _open(base, None, found.about.vocabulary, as_base=True).path
    moved = dataclasses.replace(found.about.adaptation, base=str(place), copy=None)
    return dataclasses.replace(found, about=dataclasses.replace(found.about, adaptation=moved))


def check_vocab(checkpoint: Checkpoint, file: str) -> None:
    """--vocab can supply a vocabulary, but not replace one."""
    theirs = checkpoint.about.vocabulary
    given = given_vocabulary(file, (theirs.kind,), checkpoint.about.model.vocab_size)
    require(
        given.encodes_like(theirs),
        f"The vocabulary {file} ({given}) is not that of {checkpoint.path} ({theirs}): its ids "
        "would mean other pieces. Leave out --vocab to take the checkpoint's.",
    )


def _open(
    name: paths.PathLike, base: str | None, vocab: Vocab, *, as_base: bool = False
) -> Checkpoint:
    def open_base(other: str) -> Checkpoint:
        return _open(other, None, vocab, as_base=True)

    own = None if is_hub_name(name) else _step_of_run(name)
    return own or open_foreign(name, base, vocab, open_base, as_base=as_base) or _single_step(name)


def _step_of_run(name: paths.PathLike) -> Checkpoint | None:
    path = paths.as_path(name)
    if latest := Checkpoint.latest_in(path):
        require(
            CONFIG_FILE not in paths.names_in(path) or not foreign_model_in(path),
            f"{name} holds both a model in another format and a run. Give {latest.path} for the "
            f"run's weights, or move {latest.path.parent} away for the model's.",
        )
        return latest
    require(
        not whole_steps(path / "best"),
        f"{name} has no latest step, only its best weights. Give {path / 'best'} instead.",
    )
    require(
        path.name != "best" or paths.exists(path) or not whole_steps(path.parent / "checkpoints"),
        f"There is no checkpoint at {name}, since that run has not validated. Give {path.parent} "
        "for its latest step.",
    )
    return None


def _single_step(name: paths.PathLike) -> Checkpoint:
    path = paths.as_path(name)
    require_some_checkpoint(name)
    is_step = {ABOUT, "weights", "adapter"} & set(paths.names_in(path))
    require(bool(is_step), f"There is no checkpoint in {name}. {CHECKPOINT_KINDS}")
    require(is_whole_step(path), f"The save of {name} was never finished. Name another step.")
    return Checkpoint.read(path)


def open_on_all_hosts(
    name: paths.PathLike, vocab: Vocab = None, *, as_base: bool = False
) -> Checkpoint:
    """The first host picks the step: a run that still trains may save between two hosts' looks."""
    own = hosts.together(lambda: _open(name, None, vocab, as_base=as_base))
    step = hosts.gather(own.about.step)[0]
    is_chosen = own.read_foreign or own.about.step == step
    return hosts.together(
        lambda: own if is_chosen else open_checkpoint(own.path.parent / str(step))
    )
