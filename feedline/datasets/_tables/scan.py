"""A table's chosen columns and rows, as blocks of known length."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._system.checks import integer
from feedline._system.errors import located
from feedline.datasets._blocks import Piece
from feedline.datasets._tables import filters, schemas
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.selection import Selection
from feedline.datasets._tables.stores import redacting_errors

_WINDOW_BYTES = 64 << 20
_MOST_WINDOW_ROWS = 1 << 20
_SAMPLED_ROWS = 256
_COUNTING_THREADS = 4


class Scan:
    def __init__(
        self, adapter: TableAdapter, columns: Sequence[str] | None, filter: Any, limit: int | None
    ) -> None:
        self.adapter, self._filter = adapter, filters.expression(filter)
        self._selection = Selection(adapter.schema, columns)
        self.schema, sources = self._selection.schema, self._selection.sources
        whole = sources if filter is None else Selection(adapter.schema, None).schema
        names = filters.tested_by(self._filter, filters.retyped(whole, adapter._filter_types)).names
        tested = pa.schema(map(whole.field, names))
        self._to_read = pa.schema([*sources, *(f for f in tested if f not in sources)])
        self._to_count = tested if len(tested) else _cheapest_column(whole)

        self._splits: list[tuple[int, Any, int]] = []  # number, split, rows before the limit
        counts, left = [], limit
        counted = self._counted(lazily=limit is not None)
        with redacting_errors(adapter._storage_options), closing(counted):
            while left != 0 and (entry := next(counted, None)):
                if rows := entry[2]:
                    self._splits.append(entry)
                    counts.append(rows if left is None else min(rows, left))
                    left = left and left - counts[-1]
        self.counts = np.array(counts, np.int64)

    def name(self, block: int) -> str:
        return self._name(*self._splits[block][:2])

    def fingerprint(self) -> dict[str, Any]:
        numbers = [number for number, _, _ in self._splits]
        layout = np.array([numbers, self.counts], "<i8")
        return {
            "snapshot": self.adapter.snapshot,
            "blocks": len(self.counts),
            "block_lengths": zlib.crc32(layout.tobytes()),
            "filter": None if self._filter is None else zlib.crc32(str(self._filter).encode()),
        }

    def decode(self, piece: Piece) -> Generator[Any, None, None]:
        _, split, count = self._splits[piece.block]
        whole, seen = piece.stop == count, 0
        head = None if whole or self._filter is not None else piece.stop
        with closing(self._read(split, self._to_read, head)) as tables:
            for table in tables:
                start, stop = max(piece.start - seen, 0), min(piece.stop - seen, len(table))
                if start < stop:
                    yield self._selection.take(table.slice(start, stop - start))
                seen += len(table)
                if seen >= piece.stop and not whole:
                    return
        if seen != count:
            raise RuntimeError(
                f"Found {seen} rows where {count} were counted, so the data has changed since the "
                "dataset was made. Create the dataset again."
            )

    @functools.cached_property
    def window_rows(self) -> int:
        widths = [schemas.width(field.type) for field in self.schema]
        size = float(sum(filter(None, widths)))
        if None in widths and (blocks := len(self.counts)):
            rows = min(_SAMPLED_ROWS, int(self.counts[blocks // 2]))
            try:
                size = sum(t.nbytes for t in self.decode(Piece(blocks // 2, 0, rows))) / rows
            except Exception as error:
                raise located(error, f"while reading {self.name(blocks // 2)}") from None
        least = self.adapter._window_splits * int(self.counts.sum()) // max(len(self.counts), 1)
        return max(1, least, min(_MOST_WINDOW_ROWS, int(_WINDOW_BYTES / max(size, 1))))

    def _name(self, number: int, split: Any) -> str:
        return self.adapter.name(split) or f"split {number}"

    def _counted(self, lazily: bool) -> Generator[tuple[int, Any, int], None, None]:
        splits = enumerate(self.adapter.splits(self._filter))
        entries = (
            (n, s, None if self._filter is not None else self.adapter.count(s)) for n, s in splits
        )
        if lazily:
            yield from map(self._count, entries)
            return
        known = list(entries)
        with ThreadPoolExecutor(_COUNTING_THREADS) as pool:
            counted = pool.map(self._count, [entry for entry in known if entry[2] is None])
            for entry in known:
                yield next(counted) if entry[2] is None else self._count(entry)

    def _count(self, entry: tuple[int, Any, int | None]) -> tuple[int, Any, int]:
        number, split, rows = entry
        try:
            if rows is None:
                rows = sum(map(len, self._read(split, self._to_count, None)))
            return number, split, integer("a split's count", rows)
        except Exception as error:
            raise located(error, f"while counting {self._name(number, split)}") from None

    def _read(self, split: Any, schema: Any, head: int | None) -> Generator[Any, None, None]:
        adapter, names = self.adapter, schema.names
        with redacting_errors(adapter._storage_options):
            chunks = adapter.head(split, names, head) if head else adapter.read(split, names)
            try:
                for chunk in [chunks] if isinstance(chunks, (pa.Table, pa.RecordBatch)) else chunks:
                    table = schemas.conform(chunk, schema)
                    if self._filter is not None:
                        table = filters.passing(table, self._filter, adapter._filter_values(split))
                    yield table
            finally:
                if hasattr(chunks, "close"):
                    chunks.close()


def _cheapest_column(schema: Any) -> Any:
    return pa.schema([min(schema, key=lambda field: schemas.width(field.type) or np.inf)])
