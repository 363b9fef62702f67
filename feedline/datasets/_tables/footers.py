"""Reads the footers of Parquet files: whole, or just the part for one row group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.datasets._storage import File
from feedline.datasets._tables.footer_layout import LIST_OF_ONE_ROW_GROUP, FooterLayout, find_layout

T = TypeVar("T")

# Nanoseconds, the default, silently overflow outside the years 1677 to 2262.
READER_OPTIONS = {"pre_buffer": False, "coerce_int96_timestamp_unit": "us"}

_FOOTERS_AT_ONCE = 32
_KEPT_FOOTERS = 64
_FIRST_READ = 1 << 16  # Most footers are smaller, and then take one request.
_TRAILER = 8  # A file ends with the length of its footer, and then with b"PAR1".


class Footer(NamedTuple):
    metadata: Any
    schema: Any
    encoded: bytes

    def row_counts(self) -> list[int]:
        """By row group. Some writers leave the file's own total at 0."""
        groups = range(self.metadata.num_row_groups)
        return [self.metadata.row_group(group).num_rows for group in groups]


def whole(file: File) -> Footer:
    """A remote file's footer is kept for a while, since it costs a request."""
    return _kept(file) if file.remote else _read(file)


def layout_of(file: File, footer: Footer, file_count: int) -> FooterLayout | None:
    """What `of_row_group` needs. None if it should use the whole footer."""
    if file.remote and file_count <= _KEPT_FOOTERS:
        return None
    start = file.size - _TRAILER - len(footer.encoded)
    return find_layout(footer.encoded, start, footer.metadata)


def of_row_group(file: File, layout: FooterLayout | None, group: int) -> tuple[Footer, int]:
    """A footer that describes the row group, and the row group's number in that footer."""
    if layout is None:
        return _kept(file), group
    start, list_start, edges = layout
    spans = (start, list_start), (edges[group], edges[group + 1]), (edges[-1], file.size - _TRAILER)
    before, description, after = file.read_ranges([(at, end - at) for at, end in spans])
    encoded = b"".join([before, LIST_OF_ONE_ROW_GROUP, description, after])
    return _parse(file, encoded + len(encoded).to_bytes(4, "little") + b"PAR1"), 0


def for_each(files: Sequence[File], look: Callable[[int], T]) -> Iterator[T]:
    """`look` at each file's number. In a store that is mostly waiting, so many wait at once."""
    if not any(file.remote for file in files):
        yield from map(look, range(len(files)))
        return
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        yield from pool.map(look, range(len(files)))


def _read(file: File) -> Footer:
    end = file.read(max(file.size - _FIRST_READ, 0), min(file.size, _FIRST_READ))
    length = _length(end)
    if end.endswith((b"PAR1", b"PARE")) and len(end) < length <= file.size:
        end = file.read(file.size - length, length - len(end)) + end
    return _parse(file, end)


_kept = functools.lru_cache(maxsize=_KEPT_FOOTERS)(_read)


def _length(end: bytes) -> int:
    """Of the footer and the trailer together."""
    return int.from_bytes(end[-_TRAILER:-4], "little") + _TRAILER


def _parse(file: File, end: bytes) -> Footer:
    """Nothing is read from the file here, so an error can only mean that it is damaged."""
    try:
        parquet = pq.ParquetFile(pa.BufferReader(end), **READER_OPTIONS)
        return Footer(parquet.metadata, parquet.schema_arrow, end[-_length(end) : -_TRAILER])
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{file.name} is not a whole, readable Parquet file: {error}") from None
