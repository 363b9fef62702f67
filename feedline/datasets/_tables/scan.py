"""A table's chosen columns and rows, as blocks of known length."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import acero

from feedline._checks import integer
from feedline._errors import located
from feedline.datasets._blocks import Piece
from feedline.datasets._tables import schemas
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.stores import discreet

_WINDOW_BYTES = 64 << 20
_MOST_WINDOW_ROWS = 1 << 20
_SAMPLED_ROWS = 256
_COUNTING_THREADS = 4


class Scan:
    def __init__(
        self, adapter: TableAdapter, columns: Sequence[str] | None, filter: Any, limit: int | None
    ) -> None:
        self.adapter, self._filter = adapter, expression(filter)
        self.schema = chosen_columns(adapter.schema, columns)
        whole = chosen_columns(adapter.schema, None) if filter is not None else self.schema
        tested = tested_by(self._filter, whole)
        self._to_read = pa.schema([*self.schema, *(f for f in tested if f not in self.schema)])
        self._to_count = tested if len(tested) else _cheapest_column(whole)

        self._splits: list[tuple[int, Any, int]] = []  # number, split, rows before the limit
        counts, left = [], limit
        counted = self._counted(lazily=limit is not None)
        with discreet(adapter._storage_options), closing(counted):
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
                    yield table.select(self.schema.names).slice(start, stop - start)
                seen += len(table)
                if seen >= piece.stop and not whole:
                    return
        if seen != count:
            raise RuntimeError(f"Found {seen} rows where {count} were counted: the data changed")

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
        with discreet(adapter._storage_options):
            chunks = adapter.head(split, names, head) if head else adapter.read(split, names)
            try:
                for chunk in _one_or_many(chunks):
                    table = schemas.conform(chunk, schema)
                    yield table if self._filter is None else _filtered(table, self._filter)
            finally:
                if hasattr(chunks, "close"):
                    chunks.close()


def _one_or_many(chunks: Any) -> Iterator[Any]:
    return iter([chunks] if isinstance(chunks, (pa.Table, pa.RecordBatch)) else chunks)


def expression(filter: Any) -> Any:
    if filter is None or isinstance(filter, pc.Expression):
        return filter
    if isinstance(filter, tuple) and filter and isinstance(filter[0], str):
        filter = [filter]
    try:
        if isinstance(filter, (str, bytes)):
            raise TypeError("text isn't parsed")
        return pq.filters_to_expression(filter)
    except (TypeError, ValueError, IndexError) as error:
        raise TypeError(
            'filter must be a pyarrow expression, or tuples such as [("year", ">=", 2020)], '
            f"got {filter!r:.80}: {error}"
        ) from None


def chosen_columns(schema: Any, columns: Sequence[str] | None) -> Any:
    names = schema.names if columns is None else [columns] if isinstance(columns, str) else columns
    if not (names := list(names)):
        raise ValueError("there are no columns to read")
    schemas.require_columns("columns", names, schema)
    if len(set(names)) < len(names):
        raise ValueError(f"column {max(names, key=names.count)!r} appears more than once")
    return pa.schema([(name, schemas.plain(schema.field(name).type)) for name in names])


def may_need(columns: Sequence[str] | None, filter: Any) -> Callable[[str], bool]:
    """Tells, before there is a schema, whether a column is chosen or may be in the filter."""
    chosen = None if columns is None else {columns} if isinstance(columns, str) else set(columns)
    tested = "" if filter is None else str(expression(filter))
    return lambda name: chosen is None or name in chosen or name in tested


def binds(filter: Any, schema: Any) -> bool:
    """Whether these columns are enough to evaluate the filter."""
    try:
        _filtered(schema.empty_table(), filter)
    except pa.ArrowException:
        return False
    return True


def tested_by(filter: Any, schema: Any) -> Any:
    """The columns that the filter needs, which pyarrow has no way to list."""
    if filter is None:
        return pa.schema([])
    try:
        _filtered(schema.empty_table(), filter)
    except pa.ArrowException as error:
        why = str(error).partition("\n")[0]
        raise ValueError(
            f"filter {filter} doesn't suit the columns {schema.names}: {why}"
        ) from None
    text = str(filter)
    named = [field for field in schema if field.name in text]
    if not binds(filter, pa.schema(named)):
        return schema
    return pa.schema(
        [f for f in named if not binds(filter, pa.schema([g for g in named if g is not f]))]
    )


def _filtered(table: Any, filter: Any) -> Any:
    """On this thread alone, which also keeps the rows in order."""
    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("filter", acero.FilterNodeOptions(filter)),
    ]
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False)


def _cheapest_column(schema: Any) -> Any:
    return pa.schema([min(schema, key=lambda field: schemas.width(field.type) or np.inf)])
