"""Datasets whose rows come in blocks that can only be decoded from the start: row groups, say."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from feedline._batches.collate import Allocate
from feedline._random.permutation import Indices, hashes
from feedline.datasets._base import IterableDataset
from feedline.datasets._traits import Builtin

Places = slice | Indices  # the places of a batch's rows in a shuffled window
Batcher = Callable[[Places, Allocate], Any]


class Piece(NamedTuple):
    block: int
    start: int
    stop: int


class BlockDataset(Builtin, IterableDataset[Any]):
    """The loader decodes a window of a few blocks at a time, and has whole batches made from it."""

    _counts: Indices  # rows in each block; none is empty
    _read_ahead = 0  # blocks to decode while waiting for an earlier one
    _costly = False  # A batch may take far more time or memory to make than its rows to decode.
    _by_row = False  # A batch is a list of samples.

    def __len__(self) -> int:
        return int(self._counts.sum())

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} is read a batch at a time, not by index. Iterate it, or "
            "give it to one of feedline's loaders."
        )

    @abstractmethod
    def _share(self, lane: int, lanes: int) -> Iterator[Any]:
        """One lane's part of what iterating gives."""

    @abstractmethod
    def _decode(self, piece: Piece) -> Generator[Any, None, None]:
        """The piece's rows, in chunks. The loader may stop after any of them."""

    @abstractmethod
    def _batcher(self, chunks: list[Any], order: Indices | None) -> Batcher:
        """Return a function that batches the rows in this order. This may empty `chunks`."""

    @abstractmethod
    def _name(self, block: int) -> str: ...

    @abstractmethod
    def _window_rows(self) -> int:
        """How many rows to decode and shuffle together, if the user doesn't say."""


def rows_of(batch: Any) -> list[Any]:
    """Split a table's batch of columns into samples, each with the structure of the batch."""
    if hasattr(batch, "to_pylist"):  # an Arrow batch
        return list(batch.to_pylist())
    if not isinstance(batch, (Mapping, tuple)):
        return list(batch)
    columns = [rows_of(c) for c in (batch.values() if isinstance(batch, Mapping) else batch)]
    if len(lengths := set(map(len, columns))) > 1:
        raise ValueError(f"Can't split a batch into rows: its columns have the lengths {lengths}")
    rows = zip(*columns, strict=True)
    return [
        dict(zip(batch, row, strict=True)) if isinstance(batch, Mapping) else row for row in rows
    ]


class Window(NamedTuple):
    """Rows that are decoded and shuffled together, and the consecutive batches that they make."""

    pieces: tuple[Piece, ...]
    steps: range
    batch_size: int
    key: int | None  # of the shuffle
    padding: int = 0  # The last rows are repeats that keep the ranks in step, and stay last.
    selection: bytes | None = None  # which of the pieces' rows it has, as int64, if not all

    def row_order(self) -> Indices:
        """For each of its rows in turn, the row's place among those of the pieces."""
        selected = None if self.selection is None else np.frombuffer(self.selection, np.int64)
        rows = sum(stop - start for _, start, stop in self.pieces)
        order = np.arange(rows if selected is None else len(selected), dtype=np.int64)
        if self.key is not None:
            # Sorting hashes that carry their position in the low bits is far quicker than argsort.
            real = order[: len(order) - self.padding].view(np.uint64)
            low = np.uint64((1 << len(real).bit_length()) - 1)
            real |= hashes(self.key, real) & ~low
            real.sort()
            real &= low
        return order if selected is None else selected[order]
