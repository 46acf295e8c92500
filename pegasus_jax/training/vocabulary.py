"""Which vocabulary a run uses."""

import logging
from collections.abc import Mapping

import jax
import seqio

from pegasus_jax import paths
from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.data import registry, settings
from pegasus_jax.data.sampling import sample_texts, vocabulary_sample_size
from pegasus_jax.errors import require
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.vocabulary_training import train_vocabulary

log = logging.getLogger(__name__)


def choose_vocabulary(
    rates: Mapping[seqio.Task, float], parent: Checkpoint | None, workdir: paths.Path
) -> Vocabulary:
    """The checkpoint's, else --vocab's, else PEGASUS_VOCAB's, else a task's own, else a new one."""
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
    if own := registry.own_vocabulary(rates):
        return own

    require(
        jax.process_count() == 1,
        "A job on several hosts needs a vocabulary. Make one with `pegasus-jax vocab`, and pass "
        "it as --vocab.",
    )
    pieces, file = current.data.vocab_pieces, workdir / "spiece.model"
    log.info("No --vocab is given, so training up to %s pieces into %s.", f"{pieces:,}", file)
    texts = sample_texts(rates, vocabulary_sample_size(pieces), seed=0)
    vocabulary = train_vocabulary(texts, pieces, exact_size=False)
    paths.write_bytes(file, vocabulary.model)
    return vocabulary
