"""Records from data files as people save them, in blocks that can be read in any order."""

from pegasus_jax.data.files.fields import Fields
from pegasus_jax.data.files.index import FileIndex, index_file
from pegasus_jax.data.files.reading import read_block, read_file, read_standard_input
from pegasus_jax.data.files.records import MAX_RECORD_BYTES, BadRow, Row

__all__ = [
    "MAX_RECORD_BYTES",
    "BadRow",
    "Fields",
    "FileIndex",
    "Row",
    "index_file",
    "read_block",
    "read_file",
    "read_standard_input",
]
