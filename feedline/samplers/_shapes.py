"""A job's shape, which is its batch size and its number of ranks, and may change at a resume."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from feedline._random.permutation import Indices

SHAPE_KEYS = ("batch_size", "world_size", "steps_per_epoch")  # of a fingerprint


def shape_change(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Describe how the shape in one fingerprint differs from that in another, if it does."""
    changed = (key for key in SHAPE_KEYS if saved.get(key) != now.get(key))
    return "; ".join(f"{key} was {saved.get(key)!r} and is now {now.get(key)!r}" for key in changed)


def entries_before(step: int, strides: Sequence[Sequence[int]], stride: int) -> int:
    """How many entries so many steps have taken.

    `strides` has the last step and the entries per step of each earlier shape of the job.
    """
    bounds = [0, *(last for last, _ in strides), step]
    sizes = [*(each for _, each in strides), stride]
    return sum((stop - start) * n for (start, stop), n in zip(pairwise(bounds), sizes, strict=True))


class Stretches(NamedTuple):
    """Divides `total` entries so that each rank reads one stretch of consecutive entries.

    A position counts entries as the job delivers them, where the ranks take a batch each in turn.
    A place counts them as they are stored. The last, short step belongs to no rank's stretch.
    """

    total: int
    batch_size: int
    world: int

    @property
    def length(self) -> int:
        """That of each stretch."""
        steps = self.total // (self.batch_size * self.world)
        return self.total if self.world == 1 else steps * self.batch_size

    def places(self, positions: Indices) -> Indices:
        batch, row = np.divmod(positions, self.batch_size)
        step, rank = np.divmod(batch, self.world)
        places = rank * self.length + step * self.batch_size + row
        return np.where(positions < self.length * self.world, places, positions)

    def places_left(self, delivered: int, numbers: Indices) -> Indices:
        """The places with these numbers among those that are left after `delivered` positions."""
        steps, rest = divmod(delivered, self.batch_size * self.world)
        ranks, tail = np.arange(self.world), self.length * self.world
        done = steps * self.batch_size + np.clip(rest - ranks * self.batch_size, 0, self.batch_size)
        starts = np.append(
            ranks * self.length + np.minimum(done, self.length), max(tail, delivered)
        )
        stops = np.append((ranks + 1) * self.length, self.total)
        ends = np.cumsum(stops - starts)
        places: Indices = numbers + (stops - ends)[np.searchsorted(ends, numbers, "right")]
        return places


# A shape that the job has had within one pass: its batch size, its world size, and the number of
# entries that were delivered in it.
EarlierShape = tuple[int, int, int]


def places_after(
    earlier: Sequence[EarlierShape], now: Stretches, positions: Indices
) -> tuple[Indices, Stretches]:
    """Each new shape divides the entries that are left. Returns the places and the first shape."""
    layouts, left = [], now.total
    for batch_size, world, delivered in earlier:
        layouts.append((Stretches(left, batch_size, world), delivered))
        left -= delivered
    # Only padding asks for a position that has been delivered, and any entry will do for that.
    places = now._replace(total=left).places((positions - (now.total - left)) % max(left, 1))
    for layout, delivered in reversed(layouts):
        places = layout.places_left(delivered, places)
    return places, layouts[0][0] if layouts else now
