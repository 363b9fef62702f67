"""One pass's rows of a table, described as runs of consecutive rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from feedline._random.permutation import Indices
from feedline.datasets._blocks import Piece, Window


class Runs(NamedTuple):
    """A run lies in one block. A negative block is the rest of a window, from `Leftovers`."""

    blocks: Indices
    starts: Indices
    counts: Indices

    @staticmethod
    def joined(parts: Sequence[Runs]) -> Runs:
        blocks, starts, counts = map(np.concatenate, zip(*parts, strict=True))
        return Runs(blocks[counts > 0], starts[counts > 0], counts[counts > 0])

    def pieces(self) -> Iterator[Piece]:
        stops = self.starts + self.counts
        return map(Piece, self.blocks.tolist(), self.starts.tolist(), stops.tolist())


class Lap:
    """Runs laid end to end in a circle. Places count from row `turn` of the circle."""

    def __init__(self, runs: Runs, turn: int) -> None:
        self._runs, self._turn, self._ends = runs, turn, np.cumsum(runs.counts)
        self.total = int(runs.counts.sum())

    def between(self, place: int, count: int) -> Runs:
        """The runs that hold `count` rows from this place on, which are at most a whole lap."""
        start = (self._turn + place) % max(self.total, 1)
        stop = min(start + count, self.total)
        return Runs.joined([self._slice(start, stop), self._slice(0, start + count - stop)])

    def _slice(self, start: int, stop: int) -> Runs:
        first = int(np.searchsorted(self._ends, start, "right"))
        chosen = slice(first, int(np.searchsorted(self._ends, stop)) + 1 if stop > start else first)
        blocks, starts, counts = (each[chosen] for each in self._runs)
        ends = self._ends[chosen]
        begins = np.maximum(ends - counts, start)
        return Runs(blocks, starts + begins - (ends - counts), np.minimum(ends, stop) - begins)


class Leftovers:
    """The windows that the job was in when it changed its shape.

    The rows that such a window has left lie scattered over its blocks. They count as one more
    block, and are worked out only by a rank that gets some of them.
    """

    def __init__(self, counts: Indices) -> None:
        self._firsts = np.cumsum(counts) - counts  # the number of each block's first row
        self._windows: list[Window] = []
        self._rows: dict[int, Indices] = {}

    def add(self, window: Window, start: int, stop: int) -> Runs:
        """Return the run that stands for these of the window's rows, in their shuffled order."""
        self._windows.append(window)
        run = -len(self._windows), start, max(0, stop - start)
        return Runs(*(np.array([value]) for value in run))

    def resolve(self, window: Window) -> Window:
        """The same window, with pieces of real blocks alone, and a selection of their rows."""
        if all(piece.block >= 0 for piece in window.pieces):
            return window
        rows = self._numbers(window)
        owners = np.searchsorted(self._firsts, rows, "right") - 1
        blocks, which = np.unique(owners, return_inverse=True)
        within = rows - self._firsts[owners]
        starts, stops = np.full(len(blocks), within.max()), np.zeros(len(blocks), np.int64)
        np.minimum.at(starts, which, within)
        np.maximum.at(stops, which, within + 1)
        selection = within + (np.cumsum(stops - starts) - stops)[which]
        pieces = tuple(Runs(blocks, starts, stops - starts).pieces())
        return window._replace(pieces=pieces, selection=selection.astype(np.int64).tobytes())

    def _numbers(self, window: Window) -> Indices:
        """The number in the table of each of the window's rows, before it is shuffled."""
        return np.concatenate(
            [
                self._shuffled(block)[start:stop]
                if block < 0
                else self._firsts[block] + np.arange(start, stop)
                for block, start, stop in window.pieces
            ]
        )

    def _shuffled(self, block: int) -> Indices:
        if block not in self._rows:
            window = self._windows[-block - 1]
            self._rows[block] = self._numbers(window)[window.row_order()]
        return self._rows[block]
