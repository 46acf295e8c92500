"""Rows as JSON Lines, CSV or Parquet. A value that the format cannot hold is spelled in full."""

import contextlib
import datetime
import decimal
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any

from pegasus_jax.errors import require
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.spool import spooled
from pegasus_jax.text.cells import write_csv

# Each column's name, and a value of its type, or None if its values must tell.
Columns = Mapping[str, Any]
Rows = Iterable[Sequence[Any]]

_GROUP_ROWS = 4096
_LARGEST_EXACT = 1 << 53  # Of the integers, as a float.
_NEGATIVE = re.compile(r"-(0|[1-9][0-9]*)(\.[0-9]+)?")


def writer_for(file: paths.Path) -> Callable[[Columns, Rows, IO[bytes]], None]:
    writers = {".jsonl": _write_json_lines, ".csv": _write_csv, ".parquet": _write_parquet}
    require(
        file.suffix.lower() in writers,
        f"--out {file.name} names no format. End it in {', '.join(writers)}.",
    )
    return writers[file.suffix.lower()]


def _write_json_lines(columns: Columns, rows: Rows, file: IO[bytes]) -> None:
    file.writelines(f"{_json(dict(zip(columns, row, strict=True)))}\n".encode() for row in rows)


def _write_csv(columns: Columns, rows: Rows, file: IO[bytes]) -> None:
    write_csv(itertools.chain([list(columns)], (list(map(_cell, row)) for row in rows)), file)


def _cell(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    text = _text(value)
    # As text it would get the apostrophe that guards against formulas.
    is_negative = text and _NEGATIVE.fullmatch(text) and str(decimal.Decimal(text)) == text
    return decimal.Decimal(str(text)) if is_negative else text


def _write_parquet(columns: Columns, rows: Rows, file: IO[bytes]) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    # A column's type must be known before its first value is written.
    rest = iter(rows)
    by_row = iter(lambda: list(itertools.islice(rest, _GROUP_ROWS)), [])
    groups = spooled(list(zip(*group, strict=True)) for group in by_row)
    types = [
        _type_of(groups, at) if like is None else pa.scalar(like).type
        for at, like in enumerate(columns.values())
    ]
    schema = pa.schema(zip(columns, (each or pa.string() for each in types), strict=True))
    with ParquetWriter(file, schema) as writer:
        for group in groups:
            pairs = zip(group, types, strict=True)
            arrays = [values if its else list(map(_mixed_text, values)) for values, its in pairs]
            writer.write_table(pa.table(arrays, schema=schema))


def _type_of(groups: Iterable[Sequence[Sequence[Any]]], column: int) -> Any:
    """None if no type of Parquet gives back all of the column's values."""
    import pyarrow as pa

    refusals = (pa.ArrowException, OverflowError, OSError, ValueError)
    schema = pa.schema({"values": pa.null()})
    try:
        for group in groups:
            own = pa.schema({"values": pa.array(group[column]).type})
            schema = pa.unify_schemas([schema, own], promote_options="permissive")
        candidates = [schema.types[0], _in_nanoseconds(schema.types[0])]
    except refusals:
        candidates = [pa.uint64()]  # Which pyarrow never infers.
    for each in dict.fromkeys(candidates):
        with contextlib.suppress(*refusals):
            if all(
                _is_same(group[column], _through_parquet(group[column], each)) for group in groups
            ):
                return None if pa.types.is_null(each) else each
    return None


def _in_nanoseconds(kind: Any) -> Any:
    """pyarrow infers microseconds, whatever the values have."""
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return pa.struct({field.name: _in_nanoseconds(field.type) for field in kind})
    if pa.types.is_list(kind):
        return pa.list_(_in_nanoseconds(kind.value_type))
    if pa.types.is_timestamp(kind):
        return pa.timestamp("ns", kind.tz)
    return pa.duration("ns") if pa.types.is_duration(kind) else kind


def _through_parquet(values: Sequence[Any], kind: Any) -> list[Any]:
    """pyarrow converts much without a word, and writes deeper nesting than it reads."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile, write_table

    write_table(pa.table({"values": pa.array(values, kind)}), stored := pa.BufferOutputStream())
    return ParquetFile(stored.getvalue()).read(use_threads=False)["values"].to_pylist()


def _is_same(given: Any, read: Any) -> bool:
    if isinstance(given, dict):
        is_alike = isinstance(read, dict) and given.keys() == read.keys()
        return is_alike and all(_is_same(given[key], read[key]) for key in given)
    if isinstance(given, list | tuple):
        return (
            isinstance(read, list) and len(given) == len(read) and all(map(_is_same, given, read))
        )
    if isinstance(given, datetime.datetime) and isinstance(read, datetime.datetime):
        return given.isoformat() == read.isoformat()
    if isinstance(given, str) and isinstance(read, bytes):
        return given.encode() == read
    if type(given) is int and isinstance(read, float):  # In JSON, 1 and 1.0 are one number.
        return given == read and abs(given) <= _LARGEST_EXACT
    if isinstance(given, float) and isinstance(read, float):
        return repr(given) == repr(read)  # NaN does not equal itself.
    return isinstance(given, bool) == isinstance(read, bool) and given == read


def _mixed_text(value: Any) -> str | None:
    """Among other types, text that reads as JSON is quoted, so that "1" is not taken for 1."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(value)
            return _json(value)
    return _text(value)


def _text(value: Any) -> str | None:
    spelled = for_json(value)
    return spelled if spelled is None or isinstance(spelled, str) else _json(spelled)


def _json(value: Any) -> str:
    return json.dumps(for_json(value), ensure_ascii=False)


def for_json(value: Any) -> Any:
    """What Parquet and spreadsheets have, and JSON has not, becomes text."""
    if isinstance(value, dict):
        return {key: for_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(for_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
        return value.replace(b"\\", b"\\\\").decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
