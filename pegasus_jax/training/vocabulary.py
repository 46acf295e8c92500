"""Which vocabulary a run uses."""

import logging
from collections.abc import Iterable, Mapping

import jax
import seqio

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.data import registry, settings
from pegasus_jax.data.sampling import sample_texts, vocabulary_sample_size
from pegasus_jax.errors import require
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.vocabulary_training import train_vocabulary

log = logging.getLogger(__name__)


def given_vocabulary(tasks: Iterable[seqio.Task], parent: Checkpoint | None) -> Vocabulary | None:
    """The checkpoint's, else --vocab's, else PEGASUS_VOCAB's, else a task's own."""
    current = settings.current()
    if parent:
        theirs = parent.about.vocabulary
        given = Vocabulary.load(current.data.vocab) if current.data.vocab else theirs
        require(
            given.digest == theirs.digest,
            f"The vocabulary {current.data.vocab} ({given}) is not that of {parent.path} "
            f"({theirs}): its ids would mean other pieces. Leave out --vocab to take the "
            "checkpoint's.",
        )
        return theirs
    if current.vocabulary_path:
        return current.resolve_vocabulary()
    own = registry.own_vocabulary(tasks)
    require(
        own is not None or jax.process_count() == 1,
        "A job on several hosts needs a vocabulary. Make one with `pegasus-jax vocab`, and pass "
        "it as --vocab.",
    )
    return own


def new_vocabulary(rates: Mapping[seqio.Task, float]) -> Vocabulary:
    pieces = settings.current().data.vocab_pieces
    log.info(f"No --vocab is given, so training up to {pieces:,} pieces. Checkpoints hold them.")
    return vocabulary_from_sample(rates, vocabulary_sample_size(pieces))


def vocabulary_from_sample(rates: Mapping[seqio.Task, float], characters: int) -> Vocabulary:
    data = settings.current().data
    texts = sample_texts(rates, characters, seed=0)
    return train_vocabulary(
        texts, data.vocab_pieces, data.vocab_type, lowercase=data.vocab_lowercase, exact_size=False
    )
