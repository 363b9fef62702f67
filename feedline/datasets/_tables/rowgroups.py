"""Reads one Parquet file's footer and row groups."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.datasets._storage import File

_HEAD_BUFFER = 1 << 16
_KEPT_FOOTERS = 32


@contextmanager
def _opened(file: File, **options: Any) -> Iterator[Any]:
    with file.open() as stream:
        # Nanoseconds, the default, silently overflow outside the years 1677 to 2262.
        yield pq.ParquetFile(stream, pre_buffer=False, coerce_int96_timestamp_unit="us", **options)


@functools.lru_cache(maxsize=_KEPT_FOOTERS)
def footer(file: File) -> tuple[Any, Any]:
    """The file's metadata and its Arrow schema."""
    try:
        with _opened(file) as parquet:
            return parquet.metadata, parquet.schema_arrow
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None) or file.name in str(error):
            raise
        raise ValueError(f"{file.name} is not a whole, readable Parquet file: {error}") from None


def row_counts(file: File) -> list[int]:
    """By row group. Some writers leave the file's own total at 0."""
    metadata = footer(file)[0]
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


def read(
    file: File, group: int, columns: Sequence[str], constants: Mapping[str, Any], head: int | None
) -> Any:
    """The row group, or its first `head` rows. Columns that the file lacks are constant or null."""
    metadata, schema = footer(file)
    present = set(schema.names)
    stored = [name for name in columns if name in present]
    rows, arrays = metadata.row_group(group).num_rows, {}
    head = None if head is None or head >= rows else head
    if stored:
        buffer = _HEAD_BUFFER if head else 0
        with _opened(file, metadata=metadata, buffer_size=buffer) as parquet:
            if head is None:
                table = parquet.read_row_group(group, stored, use_threads=False)
            else:
                table = _first_rows(parquet, group, stored, head)
        rows, arrays = len(table), {name: table[name] for name in stored}
    for name in columns:
        if name not in arrays:
            arrays[name] = pa.repeat(constants[name], rows) if name in constants else pa.nulls(rows)
    return pa.table({name: arrays[name] for name in columns})


def _first_rows(parquet: Any, group: int, columns: list[str], rows: int) -> Any:
    batches = []
    for batch in parquet.iter_batches(rows, [group], columns, use_threads=False):
        batches.append(batch)
        if (rows := rows - len(batch)) <= 0:
            break
    return pa.Table.from_batches(batches)
