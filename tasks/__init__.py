"""The paper's corpora and downstream tasks, registered with SeqIO. Importing reads no data."""

from . import corpora, downstream

__all__ = ["corpora", "downstream"]
