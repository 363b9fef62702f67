"""Cuts a dataset's blocks into ranks, windows and batches, by arithmetic alone.

The blocks are shuffled and laid end to end, and each rank takes one stretch of the rows. A window
ends with the first batch that reaches past a block's end. So windows need nothing from each other,
and all that is decoded twice is less than a batch from the start of a block.

When the job changes its shape, the rows that the ranks have left are laid end to end, and the new
ranks divide those in the same way.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from feedline._random.permutation import Indices, shuffled
from feedline._random.seeding import derive
from feedline._sources.tables.laps import Lap, Leftovers, Runs
from feedline._system.ranks import Shard
from feedline.datasets._blocks import Piece, Window
from feedline.samplers._order import batch_count


class Stage(NamedTuple):
    """A shape that the job has had, and for how many steps."""

    batch_size: int | None
    world: int
    is_endless: bool  # It had `steps_per_epoch`.
    steps: int


class History(NamedTuple):
    """The job's earlier shapes, and where the present one began."""

    stages: tuple[Stage, ...] = ()
    order_epoch: int = 0  # the epoch whose shuffles the first stage used
    epoch: int = 0
    step: int = 0
    serial: int = 0  # the number, over all ranks, of the first batch in the present shape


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

    def unchanged(self, epoch: int) -> History:
        """The history of a job that has always had this shape."""
        return History((), epoch, epoch) if self.steps_per_epoch is None else History()

    def steps_before(self, epoch: int, history: History) -> int:
        """How many steps the present shape has made before this epoch's step 0."""
        return (epoch - history.epoch) * (self.steps_per_epoch or 0) - history.step

    def open(self, seed: int, epoch: int, history: History) -> Windows:
        if self.steps_per_epoch and not len(self.counts):
            raise ValueError("steps_per_epoch can't be reached with an empty dataset")
        kind, origin = _EvenBatches if self.batch_size else _WholeBlocks, 0
        windows: Windows | None = None
        steps = 0
        for stage in history.stages:
            earlier = replace(
                self,
                batch_size=stage.batch_size,
                shard=Shard(0, stage.world),
                steps_per_epoch=1 if stage.is_endless else None,
            )
            windows = kind(earlier, seed, history.order_epoch, origin, windows, steps)
            steps = stage.steps
        origin = self.steps_before(epoch, history)
        return kind(self, seed, history.order_epoch, origin, windows, steps)


class Windows(ABC):
    """One rank's epoch. With `steps_per_epoch` it is a stretch of endless laps over the data.

    `before` is the job's previous shape, if it had one, in which it made `steps_before` steps.
    """

    steps: int

    def __init__(
        self,
        layout: Layout,
        seed: int,
        epoch: int,
        origin: int,
        before: Windows | None,
        steps_before: int,
    ) -> None:
        self._layout, self._seed, self._epoch, self._origin = layout, seed, epoch, origin
        self._endless = layout.steps_per_epoch is not None
        self._order = lru_cache(maxsize=2)(self._shuffle_blocks)
        self._take_over(before, steps_before)

    @abstractmethod
    def at(self, step: int, workers: int) -> Window:
        """The window that holds this batch. `workers` matters only where it changes no batch."""

    @abstractmethod
    def _take_over(self, before: Windows | None, steps: int) -> None:
        """Work out what is left to deliver, and set `steps`."""

    def _key(self, *parts: int | str) -> int | None:
        return derive(self._seed, "blocks", self._epoch, *parts) if self._layout.shuffle else None

    def _shuffle_blocks(self, lap: int) -> Indices:
        count, key = len(self._layout.counts), self._key("order", lap)
        return np.arange(count) if key is None else shuffled(key, count)


class _WholeBlocks(Windows):
    """The ranks take a block each in turn."""

    _first = 0  # the turn at which this shape begins
    _end: int  # the turn at which its lap ends

    def _take_over(self, before: Windows | None, steps: int) -> None:
        count, world = len(self._layout.counts), self._layout.shard.world
        self._end = count
        if isinstance(before, _WholeBlocks):
            self._first = before._first + steps * before._layout.shard.world
            self._end = (self._first // count + 1) * count if before._endless else before._end
            self._first = min(self._first, self._end)
        self.steps = self._layout.steps_per_epoch or -(-(self._end - self._first) // world)

    def at(self, step: int, workers: int) -> Window:
        counts, (rank, world) = self._layout.counts, self._layout.shard
        turn = self._first + (self._origin + step) * world + rank
        lap = (turn if self._endless else self._end - 1) // len(counts)
        block = int(self._order(lap)[turn % len(counts)])
        rows = int(counts[block])
        padding = rows if turn >= self._end and not self._endless else 0
        steps = range(step, step + 1)
        return Window((Piece(block, 0, rows),), steps, rows, self._key("rows", turn), padding)


class _Stretch(NamedTuple):
    """One rank's rows in one lap."""

    first: int  # its place in the lap
    rows: int  # All ranks have as many.
    padding: int  # The last rows belong to another rank.


class _EvenBatches(Windows):
    """A rank's rows are numbered on through all its laps."""

    def _take_over(self, before: Windows | None, steps: int) -> None:
        layout, world = self._layout, self._layout.shard.world
        self._size, self._total = layout.batch_size or 1, int(layout.counts.sum())
        self._lap, self._cuts = lru_cache(maxsize=2)(self._make_lap), lru_cache(1)(self._cut)
        self._rests: list[Lap] = []  # what earlier shapes have left of the laps that they began
        self._next_lap = 0  # the first lap after those
        self._leftovers = Leftovers(layout.counts)
        if isinstance(before, _EvenBatches):
            self._leftovers = before._leftovers
            self._rests, self._next_lap = before._left_after(steps)
        if self._endless:
            self._rests = [rest for rest in self._rests if rest.total]
        self._starts = [0, *accumulate(-(-rest.total // world) for rest in self._rests)]
        rows = self._rests[0].total if self._rests else self._total
        self.steps = layout.steps_per_epoch or batch_count(
            rows, self._size * world, layout.drop_last
        )

    def at(self, step: int, workers: int) -> Window:
        window = self._window(self._layout.shard.rank, self._origin + step, workers)
        steps = range(window.steps.start - self._origin, window.steps.stop - self._origin)
        return self._leftovers.resolve(window._replace(steps=steps))

    def _window(self, rank: int, step: int, workers: int) -> Window:
        size, shuffle = self._size, self._layout.shuffle
        lap = self._lap_of(step * size)
        stretch = self._stretch(lap, rank)
        rows = min(self._layout.window_rows, stretch.rows)
        if not shuffle and workers:
            rows = min(rows, stretch.rows // workers)
        cuts = self._cuts(lap, rank, max(1, rows))
        after = int(np.searchsorted(cuts, step, "right"))
        first, last = int(cuts[after - 1]) if shuffle else step, int(cuts[after])
        stop = last * size if self._endless else min(last * size, stretch.rows)
        return Window(
            tuple(self._pieces(rank, first * size, stop)),
            range(first, last),
            size,
            self._key("rows", rank, first),
            stretch.padding if stop == stretch.rows and not self._endless else 0,
        )

    def _make_lap(self, number: int) -> Lap:
        if number < len(self._rests):
            return self._rests[number]
        layout, number = self._layout, self._next_lap + number - len(self._rests)
        blocks, key = self._order(number), self._key("offset", number)
        # With few blocks, the same rows would be dropped, or go to the same rank, in every epoch.
        turn = key % self._total if key and (layout.drop_last or layout.shard.world > 1) else 0
        return Lap(Runs(blocks, np.zeros_like(blocks), layout.counts[blocks]), turn)

    def _start_of(self, lap: int) -> int:
        """The number of a rank's first row in this lap."""
        whole_laps = max(0, lap - len(self._rests))
        share = -(-self._total // self._layout.shard.world)
        return self._starts[lap - whole_laps] + whole_laps * share

    def _lap_of(self, row: int) -> int:
        if not self._endless:
            return 0
        if row < self._starts[-1]:
            return int(np.searchsorted(self._starts, row, "right")) - 1
        share = -(-self._total // self._layout.shard.world)
        return len(self._rests) + (row - self._starts[-1]) // share

    def _stretch(self, lap: int, rank: int) -> _Stretch:
        size, world, total = self._size, self._layout.shard.world, self._lap(lap).total
        if self._endless:
            rows = -(-total // world)
            return _Stretch(rank * rows, rows, min(max((rank + 1) * rows - total, 0), rows))
        # The ranks share what is left for the last step evenly, as they do for any dataset.
        full, left = divmod(total, size * world)
        left = 0 if self._layout.drop_last else left
        last = -(-left // world)
        padding = min(max((rank + 1) * last - left, 0), last)
        return _Stretch(rank * full * size + min(rank * last, left), full * size + last, padding)

    def _cut(self, lap: int, rank: int, rows: int) -> Indices:
        """The steps at which the lap's windows start, and the one after its last."""
        stretch = self._stretch(lap, rank)
        runs = self._lap(lap).between(stretch.first, stretch.rows)
        ends = np.cumsum(runs.counts)[:-1]
        # Each leftover needs a whole window decoded, so no window takes in many of them.
        ends = ends[(np.diff(ends // rows, prepend=0) > 0) | (runs.blocks[:-1] < 0)]
        cuts: Indices = -(-(self._start_of(lap) + np.r_[0, ends, stretch.rows]) // self._size)
        return cuts

    def _pieces(self, rank: int, start: int, stop: int) -> Iterator[Piece]:
        while start < stop:
            lap = self._lap_of(start)
            stretch, row = self._stretch(lap, rank), start - self._start_of(lap)
            rows = min(stop - start, stretch.rows - row)
            yield from self._lap(lap).between(stretch.first + row, rows).pieces()
            start += rows

    def _left_after(self, steps: int) -> tuple[list[Lap], int]:
        """What all the ranks have left of the laps that they have begun, and the next lap."""
        ranks, lap = range(self._layout.shard.world), self._lap_of(steps * self._size)
        if not self._total:
            return [], 0
        stops = [self._stop(rank, steps) for rank in ranks]
        last = max(lap, self._lap_of(max(0, *(row - 1 for row, _ in stops))))
        rests = []
        for number in range(lap, last + 1):
            rows, parts, covered = self._lap(number), [], 0
            for rank, (row, leftover) in zip(ranks, stops, strict=True):
                first, count, padding = self._stretch(number, rank)
                skipped = min(max(row - self._start_of(number), 0), count - padding)
                parts += leftover if number == lap else []
                parts.append(rows.between(first + skipped, count - padding - skipped))
                covered += count - padding
            parts.append(rows.between(covered, rows.total - covered))  # what `drop_last` left out
            rests.append(Lap(Runs.joined(parts), 0))
        return rests + self._rests[last + 1 :], self._next_lap + max(0, last + 1 - len(self._rests))

    def _stop(self, rank: int, steps: int) -> tuple[int, list[Runs]]:
        """The rank's first row after the windows that it has begun, and what is left of those."""
        row = steps * self._size
        if not self._layout.shuffle or (steps >= self.steps and not self._endless):
            return row, []
        window = self._window(rank, steps, 0)
        if not (delivered := (steps - window.steps.start) * self._size):
            return row, []
        rows = sum(stop - start for _, start, stop in window.pieces) - window.padding
        return window.steps.stop * self._size, [self._leftovers.add(window, delivered, rows)]
