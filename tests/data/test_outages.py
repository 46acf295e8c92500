"""A pod's supervisor retries a failure of storage, and never an error of the user's."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pegasus_jax import paths
from pegasus_jax.data import registry
from pegasus_jax.data.files import parquet
from pegasus_jax.data.files.source import Source


def outage(*_):
    raise ConnectionResetError("reset")


def test_reading_parquet():
    class Failing(io.BytesIO):
        broken = False

        def read(self, size=-1):
            return outage() if self.broken else super().read(size)

    pq.write_table(pa.table({"text": ["a"]}), file := Failing())
    source = Source("gs://bucket/a.parquet", file, len(file.getvalue()))
    file.broken = True
    with pytest.raises(paths.StorageError), parquet._open(source):
        pass


def test_importing_a_module(monkeypatch):
    monkeypatch.setattr(paths, "exists", lambda path: True)
    monkeypatch.setattr(paths, "_storage", outage)
    with pytest.raises(paths.StorageError):
        registry.import_tasks(["gs://bucket/tasks.py"])
