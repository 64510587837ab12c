"""Parquet. A Parquet input's columns are copied with their own types."""

import itertools
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from lmworker.batch.answers import Answered
from lmworker.batch.cells import Formatted, text_of
from lmworker.batch.readers.parquet import ROWS_AT_ONCE, batches

_TEXT = pa.string()
_FLOATS = pa.list_(pa.float64())
_VECTOR = pa.list_(pa.float32())
_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    datetime: pa.timestamp("us"),
    date: pa.date32(),
    time: pa.time64("us"),
    timedelta: pa.duration("us"),
}


def write(path: Path, table: Answered) -> None:
    """Any other column has the one type that all its cells have, or else is text."""
    is_copied = table.source.kind == "parquet"
    first = len(table.input_names) if is_copied else 0
    names = [name or f"column {at + 1}" for at, name in enumerate(table.names)][first:]
    found: list[set[Any]] = [set() for _ in names]
    for cells in table:
        for types, cell in zip(found, cells[first:], strict=True):
            if cell is not None:
                types.add(_type_of(cell))
    kinds = list(map(_common_type, found))
    if table.vector_column is not None and kinds[table.vector_column - first] == _FLOATS:
        kinds[table.vector_column - first] = _VECTOR
    fields = list(map(pa.field, names, kinds))

    rows = iter(table)
    originals = batches(table.source.path) if is_copied else itertools.repeat(None)
    parts = _parts(rows, originals, fields, first)
    opening = next(parts)
    with ParquetWriter(path, opening.schema) as writer:
        for part in itertools.chain([opening], parts):
            writer.write_table(part)


def _parts(
    rows: Iterator[list[Any]], originals: Iterator[Any], fields: list[Any], first: int
) -> Iterator[Any]:
    for original in originals:
        some = list(itertools.islice(rows, ROWS_AT_ONCE if original is None else len(original)))
        if not some:
            return
        columns = [
            pa.array([_value(cells[at], field.type) for cells in some], field.type)
            for at, field in enumerate(fields, start=first)
        ]
        if original is None:
            yield pa.table(columns, pa.schema(fields))
        else:
            schema = pa.schema([*original.schema, *fields], original.schema.metadata)
            yield pa.table([*original.columns, *columns], schema)


def _type_of(cell: Any) -> Any:
    if isinstance(cell, Formatted):
        return _TEXT if cell.is_padded else _type_of(cell.value)
    if isinstance(cell, list) and cell and all(type(number) is float for number in cell):
        return _FLOATS
    if type(cell) is int and abs(cell) >= 2**63:
        return _TEXT
    return _TYPES.get(type(cell), _TEXT)


def _common_type(types: set[Any]) -> Any:
    if types == {_TYPES[int], _TYPES[float]}:
        return _TYPES[float]
    return next(iter(types)) if len(types) == 1 else _TEXT


def _value(cell: Any, kind: Any) -> Any:
    if cell is None:
        return None
    if kind == _TEXT:
        return text_of(cell).encode(errors="backslashreplace").decode()
    value = cell.value if isinstance(cell, Formatted) else cell
    return float(value) if kind == _TYPES[float] else value
