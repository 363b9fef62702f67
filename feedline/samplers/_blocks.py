"""A shuffle that keeps reads close together, for data stored in shards.

The shards are shuffled and laid end to end, and each rank gets one stretch of that sequence.
A stretch is cut into runs of neighbours, which are shuffled within windows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._random.permutation import Indices, Lookup, permutation, shuffled
from feedline._random.seeding import derive
from feedline.samplers._base import IndexSampler
from feedline.samplers._keys import checksum
from feedline.samplers._shapes import EarlierShape, Stretches, places_after


class BlockSampler(IndexSampler):
    """`counts` has each shard's samples. `window=None` mixes a rank's whole stretch.

    `stored` lists the dataset's indices in the order of storage, if that is not their own.
    """

    def __init__(
        self,
        counts: Indices,
        window: int | None,
        run: int,
        batch_size: int,
        world: int,
        stored: Indices | None = None,
    ) -> None:
        super().__init__()
        self._counts, self._total, self._stored = counts, int(counts.sum()), stored
        self._window, self._run = window, run
        self.shape = batch_size, world

    def of_subset(self, indices: Indices) -> BlockSampler | None:
        """The same kind of order over some of the samples. None if there is no such sample."""
        if not len(indices) or indices.min() < -self._total or indices.max() >= self._total:
            return None
        places = indices % self._total
        if self._stored is not None:
            places = np.argsort(self._stored)[places]
        shards = np.searchsorted(np.cumsum(self._counts), places, "right")
        counts = np.bincount(shards, minlength=len(self._counts))
        stored = np.argsort(places, kind="stable")
        return BlockSampler(counts, self._window, self._run, *self.shape, stored)

    @staticmethod
    def of_parts(parts: Sequence[BlockSampler]) -> BlockSampler:
        """One order over datasets that follow each other."""
        starts = np.cumsum([0, *map(len, parts)])
        stored = None
        if any(part._stored is not None for part in parts):
            own = [np.arange(len(p)) if p._stored is None else p._stored for p in parts]
            stored = np.concatenate(
                [start + each for start, each in zip(starts, own, strict=False)]
            )
        return BlockSampler(
            np.concatenate([part._counts for part in parts]),
            min((part._window for part in parts if part._window), default=None),
            max(part._run for part in parts),
            *parts[0].shape,
            stored,
        )

    def _size(self) -> int:
        return self._total

    def _lookup(self, key: int, population: int, earlier: Sequence[EarlierShape] = ()) -> Lookup:
        """`earlier` has the shapes in which the job has delivered the start of this pass."""
        now = Stretches(self._total, *self.shape)
        shards = shuffled(derive(key, "shards"), len(self._counts))
        ends = np.cumsum(self._counts[shards])
        shifts = np.cumsum(self._counts)[shards] - ends
        # Starting anywhere moves every cut, so drop_last doesn't always drop the same samples.
        turn = derive(key, "turn") % max(self._total, 1)

        def lookup(positions: Indices) -> Indices:
            places = (self._mix(key, *places_after(earlier, now, positions)) + turn) % self._total
            indices: Indices = places + shifts[np.searchsorted(ends, places, "right")]
            return indices if self._stored is None else self._stored[indices]

        return lookup

    def _mix(self, key: int, places: Indices, layout: Stretches) -> Indices:
        stretch = layout.length
        runs = stretch // self._run
        if not runs:
            return places
        span = runs if self._window is None else min(runs, max(1, self._window // self._run))
        rank, within = np.divmod(places, stretch)
        run = within // self._run
        window, slot = np.divmod(run, span)
        # What is left after the whole runs stays where it is.
        moved = np.flatnonzero((run < runs) & (places < stretch * layout.world))
        names = (rank * runs + window)[moved]
        by_name = np.argsort(names, kind="stable")
        for group in np.split(moved[by_name], np.flatnonzero(np.diff(names[by_name])) + 1):
            if len(group):
                whose, which = int(rank[group[0]]), int(window[group[0]])
                mix = permutation(derive(key, whose, which), min(span, runs - which * span))
                places[group] += (mix(slot[group]) - slot[group]) * self._run
        return places

    def _describe(self) -> dict[str, Any]:
        return {
            "order": "blocks",
            "shard_lengths": checksum(self._counts.astype("<i8")),
            "shuffle_window": self._window,
            "shuffle_run": self._run,
            "world_size": self.shape[1],
        }
