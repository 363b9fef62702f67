"""Cuts a dataset's blocks into ranks, windows and batches, by arithmetic alone.

The blocks are shuffled and laid end to end, and each rank takes one stretch of the rows. A window
ends with the first batch that reaches past a block's end. So windows need nothing from each other,
and all that is decoded twice is less than a batch from the start of a block.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from feedline._random.permutation import Indices, shuffled
from feedline._random.seeding import derive
from feedline._system.ranks import Shard
from feedline.datasets._blocks import Piece, Window
from feedline.samplers._order import batch_count


@dataclass(frozen=True, eq=False)
class Layout:
    """All that decides an epoch's batches, apart from the seed and its number."""

    counts: Indices
    batch_size: int | None  # None: each block is a batch.
    shuffle: bool
    window_rows: int
    drop_last: bool
    shard: Shard
    steps_per_epoch: int | None

    def length(self) -> int:
        if self.steps_per_epoch is not None:
            return self.steps_per_epoch
        if self.batch_size is None:
            return -(-len(self.counts) // self.shard.world)
        rows_per_step = self.batch_size * self.shard.world
        return batch_count(int(self.counts.sum()), rows_per_step, self.drop_last)

    def open(self, seed: int, epoch: int) -> Windows:
        if self.steps_per_epoch and not len(self.counts):
            raise ValueError("can't fill steps_per_epoch from an empty dataset")
        return (_WholeBlocks if self.batch_size is None else _EvenBatches)(self, seed, epoch)


class Windows(ABC):
    """One rank's epoch. With `steps_per_epoch` it is a stretch of endless laps over the data."""

    def __init__(self, layout: Layout, seed: int, epoch: int) -> None:
        self._layout, self._seed = layout, seed
        self._endless = layout.steps_per_epoch is not None
        self._epoch = 0 if self._endless else epoch
        self._origin = epoch * (layout.steps_per_epoch or 0)
        self._order = lru_cache(maxsize=2)(self._shuffle_blocks)

    @abstractmethod
    def at(self, step: int, workers: int) -> Window:
        """The window that holds this batch. `workers` matters only where it changes no batch."""

    def _key(self, *parts: int | str) -> int | None:
        return derive(self._seed, "blocks", self._epoch, *parts) if self._layout.shuffle else None

    def _shuffle_blocks(self, lap: int) -> tuple[Indices, Indices]:
        """The lap's blocks, and where each one ends."""
        counts, key = self._layout.counts, self._key("order", lap)
        blocks = np.arange(len(counts)) if key is None else shuffled(key, len(counts))
        return blocks, np.cumsum(counts[blocks])


class _WholeBlocks(Windows):
    def at(self, step: int, workers: int) -> Window:
        counts, (rank, world) = self._layout.counts, self._layout.shard
        turn = (self._origin + step) * world + rank
        lap, place = divmod(turn, len(counts))
        block = int(self._order(lap if self._endless else 0)[0][place])
        rows = int(counts[block])
        padding = rows if lap and not self._endless else 0
        steps = range(step, step + 1)
        return Window((Piece(block, 0, rows),), steps, rows, self._key("rows", turn), padding)


class _EvenBatches(Windows):
    def __init__(self, layout: Layout, seed: int, epoch: int) -> None:
        super().__init__(layout, seed, epoch)
        self._size = size = layout.batch_size or 1
        self._total = total = int(layout.counts.sum())
        self._cuts = lru_cache(maxsize=1)(self._cut)
        rank, world = layout.shard
        if self._endless:
            self._share = -(-total // world)
            self._first, self._padding = rank * self._share, 0
        else:
            # The ranks share what is left for the last step evenly, as they do for any dataset.
            full, left = divmod(total, size * world)
            left = 0 if layout.drop_last else left
            last = -(-left // world)
            self._share = full * size + last
            self._first = rank * full * size + min(rank * last, left)
            self._padding = min(max((rank + 1) * last - left, 0), last)

    def at(self, step: int, workers: int) -> Window:
        size, step = self._size, self._origin + step
        shuffle, rows = self._layout.shuffle, min(self._layout.window_rows, self._share)
        if not shuffle and workers:
            rows = min(rows, self._share // workers)
        cuts = self._cuts(step * size // self._share, max(1, rows))
        after = int(np.searchsorted(cuts, step, "right"))
        first, last = int(cuts[after - 1]) if shuffle else step, int(cuts[after])
        stop = last * size if self._endless else min(last * size, self._share)
        return Window(
            tuple(self._pieces(first * size, stop)),
            range(first - self._origin, last - self._origin),
            size,
            self._key("rows", self._layout.shard.rank, first),
            self._padding if stop == self._share else 0,
        )

    def _offset(self, lap: int) -> int:
        """Where this rank's rows start."""
        layout, key = self._layout, self._key("offset", lap)
        # With few blocks, the same rows would be dropped, or go to the same rank, in every epoch.
        turn = key is not None and (layout.drop_last or layout.shard.world > 1)
        return self._first + (key % self._total if key and turn else 0)

    def _cut(self, lap: int, rows: int) -> Indices:
        """The steps at which the lap's windows start, and the one after its last."""
        ends = np.sort((self._order(lap)[1] - self._offset(lap)) % self._total)
        ends = ends[ends < self._share]
        ends = ends[np.diff(ends // rows, prepend=0) > 0]
        cuts: Indices = -(-(lap * self._share + np.r_[0, ends, self._share]) // self._size)
        return cuts

    def _pieces(self, start: int, stop: int) -> Iterator[Piece]:
        while start < stop:
            lap, row = divmod(start, self._share)
            blocks, ends = self._order(lap)
            at = (self._offset(lap) + row) % self._total
            place = int(np.searchsorted(ends, at, "right"))
            skipped = at - (int(ends[place - 1]) if place else 0)
            rows = min(int(ends[place]) - at, stop - start, self._share - row)
            yield Piece(int(blocks[place]), skipped, skipped + rows)
            start += rows
