"""The paper's corpora and downstream tasks, registered with SeqIO. Importing reads no data."""

import seqio

_earlier = set(seqio.TaskRegistry.names())

from . import corpora, downstream  # noqa: E402

NAMES = frozenset(seqio.TaskRegistry.names() - _earlier)  # A user's task may not replace these.
__all__ = ["corpora", "downstream"]
