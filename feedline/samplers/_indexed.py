"""Cuts one of our samplers' orders into batches and ranks, by arithmetic alone.

Step t covers `world * batch_size` consecutive entries of the order, of which each rank takes its
slice. The cursor counts entries over all ranks, so it means the same in a job of any shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._random.permutation import Indices, Lookup
from feedline._system.ranks import Shard
from feedline.samplers._base import BLOCK, Sampler, pass_key
from feedline.samplers._blocks import BlockSampler
from feedline.samplers._order import Batches, Order, Plan, batch_count, even_share
from feedline.samplers._shapes import EarlierShape, shape_change

_LAST_CURSOR = 1 << 62
_LAPS_AHEAD = 8  # Each lap costs a shuffle, so a tiny dataset gets a smaller block.


class Laps:
    """Passes of `size` entries laid end to end, which are looked up by position."""

    def __init__(self, size: int, lap: Callable[[int], Lookup]) -> None:
        self._size = size
        self._lap = lru_cache(maxsize=1)(lap)

    def __call__(self, positions: Indices) -> NDArray[Any]:
        laps = positions // self._size
        if (laps == laps[0]).all():  # A last step's padding goes back to the first lap.
            return self._lap(int(laps[0]))(positions - laps[0] * self._size)
        return np.concatenate(
            [self(run) for run in np.split(positions, np.flatnonzero(np.diff(laps)) + 1)]
        )


class Change(NamedTuple):
    """Where the job last changed its shape, and what is needed to go on from there."""

    epoch: int = 0
    cursor: int = 0
    position: int = 0  # in the endless order, whose laps are the sampler's passes
    serial: int = 0  # the number, over all ranks, of the first batch in the new shape
    order_epoch: int = 0  # the epoch whose shuffles that order uses
    earlier: tuple[EarlierShape, ...] = ()  # those of the position's lap, if the order needs them

    @property
    def lap_start(self) -> int:
        """The position at which the lap of the `earlier` shapes began."""
        return self.position - sum(delivered for _, _, delivered in self.earlier)


@dataclass(eq=False)
class IndexedPlan(Plan):
    """With `entries_are_batches`, `batch_size` is 1 and each entry is an array of indices."""

    sampler: Sampler
    batch_size: int
    drop_last: bool
    shard: Shard
    steps_per_epoch: int | None = None
    endless: bool = False
    entries_are_batches: bool = False
    _requests_seen: int = field(default=0, init=False)
    _change: Change | None = field(default=None, init=False)  # It lasts with `steps_per_epoch`.

    def __post_init__(self) -> None:
        self.seed = self.sampler.seed
        self.indexed = True
        self.stride = self.batch_size * self.shard.world

    def length(self) -> int | None:
        return self.steps_after(0)

    def entries(self) -> int | None:
        """How many entries an epoch has over all ranks."""
        if self.steps_per_epoch is not None:
            return self.steps_per_epoch * self.stride
        return None if self.endless else self.sampler._size()

    def steps_after(self, cursor: int) -> int | None:
        entries = self.entries()
        if entries is None:
            return None
        return batch_count(entries - cursor, self.stride, self.drop_last)

    def requested_epoch(self) -> int | None:
        requests, epoch = self.sampler._request
        return epoch if requests != self._requests_seen else None

    def unchanged(self, epoch: int) -> Change:
        """What stands for the last change in a job that has always had this shape."""
        # With `steps_per_epoch`, each epoch goes on where the last one stopped.
        return Change() if self.steps_per_epoch else Change(epoch, order_epoch=epoch)

    def open(self, seed: int, epoch: int, cursor: Any = None) -> Order:
        if self._change and not isinstance(cursor, dict):
            cursor = {"entries": cursor or 0, "change": self._change}
        cursor, change = _read(cursor, epoch, self.unchanged(epoch))
        entries = self.entries()
        last = _LAST_CURSOR if entries is None else entries
        if type(cursor) is not int or not 0 <= cursor <= last:
            raise ValueError(
                f"The checkpoint's cursor must be an integer from 0 to {last}, not {cursor!r}"
            )
        self._requests_seen = self.sampler._request[0]
        return IndexedOrder(self, seed if self.seed is None else self.seed, epoch, cursor, change)

    def resume(
        self, cursor: Any, saved: Mapping[str, Any], seed: int, epoch: int, is_skipped: bool
    ) -> Any:
        size, limit = saved["batch_size"], saved["steps_per_epoch"]
        # The fingerprint has the world size only where it matters.
        world = saved.get("world_size", self.shard.world)
        old = IndexedPlan(self.sampler, size, self.drop_last, Shard(0, world), limit, self.endless)
        entries, change = _read(cursor, epoch, old.unchanged(epoch))
        if differences := shape_change(saved, self.fingerprint()):
            if isinstance(self.sampler, BlockSampler) and not self._has_stretches():
                raise ValueError(
                    f"The sampler was made for another batch size or number of ranks: {differences}"
                )
            change = self._change_from(old, change, epoch, entries)
            entries = change.cursor
        is_changed = change != self.unchanged(epoch)
        self._change = change if is_changed and self.steps_per_epoch else None
        return {"entries": entries, "change": change} if is_changed else entries or None

    def initial_cursor(self) -> Any:
        return self._change and {"entries": 0, "change": self._change}

    def origin(self, epoch: int, change: Change) -> int:
        """The position in the endless order for which this epoch's cursor is 0."""
        per_epoch = (self.steps_per_epoch or 0) * self.stride
        return change.position - change.cursor + (epoch - change.epoch) * per_epoch

    def serial(self, epoch: int, cursor: int, change: Change) -> int:
        """The number, over all ranks, of the first batch from this cursor on."""
        if epoch != change.epoch:
            return cursor // self.batch_size
        return change.serial + (cursor - change.cursor) // self.batch_size

    def _has_stretches(self) -> bool:
        """Whether the order gives each of this job's ranks a stretch of the data."""
        shape = self.batch_size, self.shard.world
        return isinstance(self.sampler, BlockSampler) and self.sampler.shape == shape

    def _change_from(self, old: IndexedPlan, last: Change, epoch: int, entries: int) -> Change:
        position, size = old.origin(epoch, last) + entries, max(self.sampler._size(), 1)
        # Without `steps_per_epoch`, an epoch that has reached its end is still in its lap.
        within = position % size if old.steps_per_epoch or old.endless else entries
        earlier: tuple[EarlierShape, ...] = ()
        if self._has_stretches():
            earlier = last.earlier if last.lap_start == position - within else ()
            if delivered := within - sum(count for _, _, count in earlier):
                earlier = (*earlier, (old.batch_size, old.shard.world, delivered))
        if self.steps_per_epoch is None:
            cursor = position if self.endless else within
        else:  # The epoch keeps its count of steps.
            cursor = min(entries // old.stride, self.steps_per_epoch) * self.stride
        serial = old.serial(epoch, entries + old.batch_size - 1, last)
        return Change(epoch, cursor, position, serial, last.order_epoch, earlier)

    def cursor_at(self, step: int) -> int:
        entries = self.entries()
        return min(step * self.stride, _LAST_CURSOR if entries is None else entries)

    def fingerprint(self) -> dict[str, Any]:
        return {
            **self.sampler._describe(),
            "sampler_length": self.sampler._size(),
            "sampler_seed": self.seed,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "endless": self.endless,
            "steps_per_epoch": self.steps_per_epoch,
            # Epochs of a set number of steps begin at places that depend on the world size.
            **({} if self.steps_per_epoch is None else {"world_size": self.shard.world}),
        }


def _read(cursor: Any, epoch: int, unchanged: Change) -> tuple[int, Change]:
    """Until the job has changed its shape, a cursor is just a count of entries."""
    if not (isinstance(cursor, dict) and "change" in cursor):
        return 0 if cursor is None else cursor, unchanged
    entries, change = cursor["entries"], Change(*cursor["change"])
    # `set_epoch` may have gone back to before the change.
    return entries, change if (change.epoch, change.cursor) <= (epoch, entries) else unchanged


class IndexedOrder(Order):
    def __init__(
        self, plan: IndexedPlan, seed: int, epoch: int, cursor: int, change: Change
    ) -> None:
        sampler = plan.sampler
        size, population = sampler._size(), sampler._population()
        self.steps = plan.steps_after(cursor)
        if not size and self.steps != 0:
            raise ValueError("steps_per_epoch and InfiniteBatchSampler can't use an empty dataset")
        self._plan = plan
        self.first_serial = plan.serial(epoch, cursor, change) + plan.shard.rank
        self.serial_stride = plan.shard.world
        self._cursor = cursor
        self._end = plan.entries()
        self._full_steps = math.inf if self._end is None else (self._end - cursor) // plan.stride
        self._origin = plan.origin(epoch, change)
        self._change = None if change == plan.unchanged(epoch) else change

        def open_lap(lap: int) -> Lookup:
            key = pass_key(seed, change.order_epoch, lap)
            if isinstance(sampler, BlockSampler) and lap * size == change.lap_start:
                return sampler._lookup(key, population, change.earlier)
            return sampler._lookup(key, population)

        self._lookup = Laps(size, open_lap)
        self._size = size
        self._block_steps = min(BLOCK // plan.batch_size, _LAPS_AHEAD * size // plan.stride)
        self._block: Batches = ()
        self._used = 0  # batches of the block already taken
        self._next = 0  # the step after the block

    def take(self, count: int) -> Batches:
        batches = self._block[self._used : self._used + count]
        self._used += len(batches)
        while len(batches) < count and self._next != self.steps:
            missing = count - len(batches)
            self._block = self._compute(self._next, max(missing, self._block_steps))
            self._next += len(self._block)
            more = self._block[:missing]
            self._used = len(more)
            batches = _joined(batches, more)
        return batches

    def _compute(self, step: int, count: int) -> Batches:
        """Up to `count` batches of equal size, from `step` on."""
        plan, first = self._plan, self._first(step)
        if self._end is not None:
            count = min(count, (self._end - first) // plan.stride)
        if count:
            start = self._origin + first + plan.shard.rank * plan.batch_size
            starts = start + np.arange(count, dtype=np.int64) * plan.stride
            positions = (starts[:, None] + np.arange(plan.batch_size)).ravel()
        else:
            share, _ = self._short_step(step)
            # Positions past the end wrap around to the order's start, which gives the padding.
            positions = self._origin + (first + np.arange(share.start, share.stop)) % self._size
        entries = self._lookup(positions)
        if plan.entries_are_batches:
            return list(entries)
        batches = entries.reshape(count or 1, -1)
        return batches.tolist() if batches.dtype == object else batches

    def _first(self, step: int) -> int:
        return self._cursor + step * self._plan.stride

    def _short_step(self, step: int) -> tuple[range, int]:
        assert self._end is not None
        return even_share(self._end - self._first(step), self._plan.shard)

    def padding(self, step: int) -> int:
        repeats = 0 if step < self._full_steps else self._short_step(step)[1]
        if repeats and self._plan.entries_are_batches:
            return len(self._compute(step, 1)[0])
        return repeats

    def cursor(self, delivered: int) -> Any:
        first = self._first(delivered)
        entries = first if self._end is None else min(first, self._end)
        return entries if self._change is None else {"entries": entries, "change": self._change}


def _joined(head: Batches, tail: Batches) -> Batches:
    if not len(head):
        return tail
    arrays = isinstance(head, np.ndarray) and isinstance(tail, np.ndarray)
    if arrays and len(head[0]) == len(tail[0]):
        return np.concatenate([head, tail])
    return [*head, *tail]
