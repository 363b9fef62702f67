"""Reads one Parquet file's footer and row groups."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.datasets._storage import File, Range

T = TypeVar("T")

READ_AHEAD = 7  # row groups, in a store
_FOOTERS_AT_ONCE = 32
_KEPT_FOOTERS = 64
_HEAD_BUFFER = 1 << 16
_HEAD_BYTES = 9 << 18  # of a column: a dictionary and a page, which writers keep to about 1 MiB


@contextmanager
def _opened(file: File, preload: Iterable[Range] = (), **options: Any) -> Iterator[Any]:
    with file.open(preload) as stream:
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


def for_each(files: Sequence[File], look: Callable[[int], T]) -> Iterator[T]:
    """`look` at each file's number. In a store that is mostly waiting, so many wait at once."""
    if not any(file.remote for file in files):
        yield from map(look, range(len(files)))
        return
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        yield from pool.map(look, range(len(files)))


def row_counts(file: File) -> list[int]:
    """By row group. Some writers leave the file's own total at 0."""
    metadata = footer(file)[0]
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


def read(
    file: File,
    group: int,
    columns: Sequence[str],
    constants: Mapping[str, Any],
    step: int,
    just_the_head: bool = False,
) -> Iterator[Any]:
    """The row group, `step` rows at a time. Columns that the file lacks are constant or null."""
    metadata, schema = footer(file)
    present, rows = set(schema.names), metadata.row_group(group).num_rows
    if not (stored := [name for name in columns if name in present]):
        yield _completed({}, rows, columns, constants)
        return
    lazily = just_the_head and step < rows
    preload = _ranges(metadata.row_group(group), stored, lazily) if file.remote else []
    with _opened(file, preload, metadata=metadata, buffer_size=lazily * _HEAD_BUFFER) as parquet:
        if step < rows:
            chunks = parquet.iter_batches(step, [group], stored, use_threads=False)
        else:
            chunks = [parquet.read_row_group(group, stored, use_threads=False)]
        for chunk in chunks:
            yield _completed({name: chunk[name] for name in stored}, len(chunk), columns, constants)


def _completed(
    arrays: dict[str, Any], rows: int, columns: Sequence[str], constants: Mapping[str, Any]
) -> Any:
    for name in columns:
        if name not in arrays:
            arrays[name] = pa.repeat(constants[name], rows) if name in constants else pa.nulls(rows)
    return pa.table({name: arrays[name] for name in columns})


def _ranges(group: Any, columns: Sequence[str], just_the_head: bool) -> Iterator[Range]:
    """Where the columns' bytes lie. A nested column has a chunk for each of its leaves."""
    prefixes = tuple(f"{name}." for name in columns)
    for chunk in map(group.column, range(group.num_columns)):
        if f"{chunk.path_in_schema}.".startswith(prefixes):
            starts = filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset))
            size = chunk.total_compressed_size
            yield min(starts, default=0), min(size, _HEAD_BYTES) if just_the_head else size
