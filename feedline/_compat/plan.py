"""Iterates a sampler as the frameworks' loaders do: the same calls, at the same moments.

A sampler draws from the trainer's own generators, when `iter()` is called on it or when its first
batch is pulled. A cursor holds their states at both moments, and resuming replays from there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline._compat.sampler_state import SamplerState, States, recording_draws, replaying_draws
from feedline._random.permutation import Indices
from feedline._system.ranks import ALONE, detect
from feedline.datasets._traits import traits
from feedline.samplers._foreign import checksum_of, keys_of
from feedline.samplers._order import Batches, Order, Plan, Unreplayable

# Gives a framework's own batch sampler's batches as arrays, each with a row per batch. For any
# other batch sampler it gives None, and then that sampler is iterated.
BatchArrays = Callable[[Any], Iterator[Indices] | None]


@dataclass(eq=False)
class StockPlan(Plan):
    """The order of an indexed dataset under torch's or Paddle's rules."""

    dataset: Any
    sampler: Any
    batched: bool  # The sampler yields lists of keys.
    batch_arrays: BatchArrays
    eager: bool  # It is pulled within iter() and ahead of the loop, not as each batch is asked for.
    rotates: bool = False  # An epoch starts with the worker after the one that ended the last.
    turn: int = field(default=0, init=False)
    shard, seed, indexed = ALONE, None, False

    def rewind(self) -> None:
        """Call `iter()` on the sampler, for the next `open`."""
        saved = SamplerState(self.sampler).save()
        with recording_draws() as drawn:
            self._rewound = _Runs(self)
        self._opening = {"sampler": saved, "globals": drawn}

    def open(self, seed: int, epoch: int, cursor: Any = None) -> Order:
        if not self.rotates:
            self.turn = 0
        if cursor is None:
            order = _StockOrder(self, self._rewound, self._opening)
        else:
            order = self._replayed(cursor)
        if self.eager:
            order.prime()
        return order

    def length(self) -> int | None:
        return SamplerState(self.sampler).length()

    def fingerprint(self) -> dict[str, Any]:
        state = SamplerState(self.sampler)
        sizes = (getattr(sampler, "batch_size", None) for sampler in state.nested)
        return {
            "order": " of ".join(type(sampler).__name__ for sampler in state.nested),
            "batches": state.length(),
            "batch_size": next((size for size in sizes if isinstance(size, int)), None),
            "world_size": state.shard().world,
        }

    def shuffles_alone(self, cursor: States | None) -> bool:
        """Whether the order is drawn at random, by a sampler that takes no heed of other ranks."""
        state = SamplerState(self.sampler)
        moments = [cursor["opening"], cursor["first"]] if cursor else []
        drew = any(moment and moment["globals"] for moment in moments)
        return state.shard() == ALONE and (drew or bool(state.generator_states()))

    def _replayed(self, cursor: States) -> _StockOrder:
        state, opening, first = SamplerState(self.sampler), cursor["opening"], cursor["first"]
        generators = state.generator_states() if first is None else first["generators"]
        state.restore(opening["sampler"])
        with replaying_draws(opening["globals"]):
            order = _StockOrder(self, _Runs(self), opening)
        state.restore_generators(generators)
        if first is not None:
            with replaying_draws(first["globals"]):
                order.prime()
                order.skip(cursor["step"])
        place = order.cursor(0)
        # Trainers give every rank the first one's checkpoint, and its keys were other ones.
        if place["step"] != cursor["step"] or (
            place["rank"] == cursor["rank"] and place["checksum"] != cursor["checksum"]
        ):
            raise Unreplayable(
                f"Can't resume: replayed, {state.name} gave other keys than before the "
                "checkpoint. Give it a generator of its own, or state_dict() and load_state_dict()."
            )
        return order


def cut(chunks: Iterable[Indices], size: int, drop_last: bool) -> Iterator[Indices]:
    """Cut chunks of indices into arrays of batches. A chunk is drawn only when a batch needs it."""
    rest: Indices = np.empty(0, np.int64)
    for chunk in chunks:
        indices = np.concatenate([rest, chunk]) if len(rest) else chunk
        if whole := len(indices) - len(indices) % size:
            yield indices[:whole].reshape(-1, size)
        rest = indices[whole:]
    if len(rest) and not drop_last:
        yield rest[None]


def counting(stop: int, step: int = 1 << 16) -> Iterator[Indices]:
    return (np.arange(at, min(at + step, stop), dtype=np.int64) for at in range(0, stop, step))


def all_at_once(sampler: Iterable[int]) -> Iterator[Indices]:
    """Read a whole sampler. It has to be one that makes all its draws before its first index."""
    yield np.fromiter(sampler, np.int64)


class _Runs:
    """One pass over the sampler, which gives one or more batches at a time."""

    def __init__(self, plan: StockPlan) -> None:
        runs: Any = plan.batch_arrays(plan.sampler) if plan.batched else None
        self.whole = runs is not None
        if runs is None:
            listed = _indices_of if traits(plan.dataset).gather() else keys_of
            runs = ([listed(item) if plan.batched else [item]] for item in iter(plan.sampler))
        self.iterator: Iterator[Batches] = runs


class _StockOrder(Order):
    def __init__(self, plan: StockPlan, runs: _Runs, opening: States) -> None:
        self.steps = plan.length() if runs.whole else None  # len() may be an estimate
        self._plan, self._runs, self._opening = plan, runs.iterator, opening
        self._gathers_runs = plan.eager and not runs.whole
        self._first: States | None = None
        self._run: Batches = []  # pulled, and not yet taken
        self._error: Exception | None = None
        self.first_serial = self._turn = plan.turn
        self._rank = detect().rank
        self._skipped = self._taken = 0
        self._recent: deque[tuple[int, Batches]] = deque()  # each with the step that follows it

    def prime(self) -> None:
        if self._first is None:
            generators = SamplerState(self._plan.sampler).generator_states()
            with recording_draws() as drawn:
                self._run = next(self._runs, [])
            self._first = {"generators": generators, "globals": drawn}

    def skip(self, steps: int) -> None:
        while self._taken < steps and len(self.take(min(steps - self._taken, 1024))):
            self.release(self._taken)
        self._skipped = self._taken
        self.first_serial += self._skipped
        if self.steps is not None:
            self.steps -= self._skipped

    def take(self, count: int) -> Batches:
        if self._error is not None:
            raise self._error
        self.prime()
        run = self._run if len(self._run) else next(self._runs, [])
        batches, self._run = run[:count], run[count:]
        if self._gathers_runs:
            assert isinstance(batches, list)
            try:
                while len(batches) < count and (run := next(self._runs, [])):
                    batches += run
            except Exception as error:
                self._error = error
        if len(batches):
            self._taken += len(batches)
            self._plan.turn = self._turn + self._taken
            self._recent.append((self._taken, batches))
        return batches

    def cursor(self, delivered: int) -> Any:
        step = self._skipped + delivered
        latest: list[Any] = [
            run[step - 1 - end] for end, run in self._recent if end - len(run) < step <= end
        ]
        return {
            "step": step,
            "opening": self._opening,
            "first": self._first,
            "checksum": checksum_of(latest, 0),
            "rank": self._rank,
        }

    def release(self, delivered: int) -> None:
        while self._recent and self._recent[0][0] < self._skipped + delivered:
            self._recent.popleft()


def _indices_of(batch: Any) -> Any:
    """Whole numbers as an array, by which the dataset's rows are gathered in one go."""
    keys = keys_of(batch)
    return np.array(keys) if set(map(type, keys)) == {int} else keys
