"""Reads one row group of a Parquet file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.datasets._storage import File, Range
from feedline.datasets._tables import footers
from feedline.datasets._tables.footer_layout import FooterLayout

READ_AHEAD = 7  # row groups, in a store
_BUFFER = 1 << 16
_HEAD_BYTES = 9 << 18  # of a column: a dictionary and a page, which writers keep to about 1 MiB
_CHUNK_BYTES = 128 << 20
# Words from the errors that pyarrow has for a nested column that outgrows 32-bit offsets.
_OVERFLOWS = ("chunked array outputs", "overflow", "cannot contain more than")


class RowGroup:
    def __init__(self, file: File, layout: FooterLayout | None, group: int) -> None:
        self._file = file
        footer, self._number = footers.of_row_group(file, layout, group)
        self._metadata, self.schema = footer.metadata, footer.schema
        self._description = self._metadata.row_group(self._number)

    def read(self, paths: Sequence[str], step: int, just_the_head: bool = False) -> Iterator[Any]:
        """Tables of at most `step` rows. A path is the name of a column, or `column.field`."""
        rows = self._description.num_rows
        if not paths:
            yield pa.table({"": pa.nulls(rows)}).select([])
            return
        lazily = just_the_head and step < rows
        preload = self._ranges(paths, lazily) if self._file.remote else []
        most = max(1, rows * _CHUNK_BYTES // max(self._description.total_byte_size, 1))
        with self._file.open(preload) as stream:
            buffer_size = _BUFFER if lazily or most < rows else 0
            parquet = pq.ParquetFile(
                stream, metadata=self._metadata, buffer_size=buffer_size, **footers.READER_OPTIONS
            )

            def chunks(size: int) -> Any:
                if size < rows:
                    return parquet.iter_batches(size, [self._number], paths, use_threads=False)
                return [parquet.read_row_group(self._number, paths, use_threads=False)]

            yield from in_chunks_that_fit(chunks, min(step, most))

    def _ranges(self, paths: Sequence[str], just_the_head: bool) -> Iterator[Range]:
        """Where the columns' bytes lie. A nested column has a chunk for each of its leaves."""
        prefixes = tuple(f"{path}." for path in paths)
        for chunk in map(self._description.column, range(self._description.num_columns)):
            if f"{chunk.path_in_schema}.".startswith(prefixes):
                starts = filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset))
                size = chunk.total_compressed_size
                yield min(starts, default=0), min(size, _HEAD_BYTES) if just_the_head else size


def in_chunks_that_fit(read: Callable[[int], Iterable[Any]], size: int) -> Iterator[Any]:
    """The rows of `read(size)`, which is begun again with a smaller size if a chunk overflows.

    A row group's recorded size can't rule that out, since a value that repeats is stored only once.
    """
    given = 0
    while True:
        seen = 0
        try:
            for chunk in read(size):
                seen += len(chunk)
                if seen > given:
                    new, given = seen - given, seen
                    yield chunk if new == len(chunk) else chunk.slice(len(chunk) - new)
            return
        except (pa.ArrowException, OSError) as error:
            if size <= 1 or not is_overflow(error):
                raise
        size = max(1, size // 8)


def is_overflow(error: Exception) -> bool:
    return any(words in str(error) for words in _OVERFLOWS)


def completed(
    arrays: Mapping[str, Any], rows: int, columns: Sequence[str], constants: Mapping[str, Any]
) -> Any:
    """A table of these columns. Those that the file lacks are constant or null."""

    def column(name: str) -> Any:
        if name in arrays:
            return arrays[name]
        return pa.repeat(constants[name], rows) if name in constants else pa.nulls(rows)

    return pa.table({name: column(name) for name in columns})
