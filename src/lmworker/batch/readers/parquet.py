"""A Parquet file, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from lmworker.batch.readers.table import Candidate, Record, Wanted, find_header
from lmworker.errors import ConfigError

ROWS_AT_ONCE = 1024
_BUFFER_BYTES = 2**20


class Parquet:
    """A row's line is its number, counted from 1. No row is skipped."""

    def __init__(self, path: Path, wanted: Wanted) -> None:
        self._path = path
        with _explaining(path), ParquetFile(path) as file:
            self.names = find_header([Candidate(file.schema_arrow.names)], wanted).names

    def __iter__(self) -> Iterator[Record]:
        line = 0
        for batch in batches(self._path):
            with _explaining(self._path):
                columns = list(map(_values, batch.columns))
            for cells in zip(*columns, strict=True):
                line += 1
                yield Record(line, list(cells))


def batches(path: Path) -> Iterator[Any]:
    """Its rows in Arrow's own form. A row group is not read whole."""
    with _explaining(path), ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        for group in range(file.num_row_groups):
            yield from file.iter_batches(ROWS_AT_ONCE, [group], use_threads=False)


def _values(column: Any) -> list[Any]:
    if pa.types.is_float32(column.type):  # or 19.99 would become 19.989999771118164
        column = column.cast(pa.string()).cast(pa.float64())
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no year past 9999
        return list(column.cast(_as_text(column.type)).to_pylist())


def _as_text(kind: Any) -> Any:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _as_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_as_text(kind.key_type), _as_text(kind.item_type))
    return pa.large_list(_as_text(kind.value_type)) if pa.types.is_nested(kind) else pa.string()


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"{path} cannot be read as Parquet ({error})") from None
