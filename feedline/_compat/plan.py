"""Iterates a sampler as the frameworks' loaders do: the same calls, at the same moments.

A sampler draws from the trainer's own generators, when `iter()` is called on it or when its first
batch is pulled. A cursor holds their states at both moments, and resuming replays from there.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from feedline._compat.sampler_state import SamplerState, States, recording_draws, replaying_draws
from feedline._compat.undivided import undivided
from feedline._random.permutation import Indices
from feedline._system.ranks import ALONE, Shard, detect
from feedline.datasets._traits import traits
from feedline.samplers._foreign import checksum_of, keys_of
from feedline.samplers._order import Batches, Order, Plan, Unreplayable
from feedline.samplers._shapes import SHAPE_KEYS, shape_change

# Gives a framework's own batch sampler's batches as arrays, each with a row per batch. For any
# other batch sampler it gives None, and then that sampler is iterated.
BatchArrays = Callable[[Any], Iterator[Indices] | None]


class _Loaded(NamedTuple):
    """A checkpoint that is within an epoch, and from which no pass has started yet."""

    cursor: States
    epoch: int
    samplers_epochs: list[int | None]  # as loading has left them
    order: _StockOrder | None  # None if the replay has to wait for the user's calls of `set_epoch`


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
    skipped: int = 0  # batches of the epoch that the sampler leaves out, and that count for seeds
    _loaded: _Loaded | None = field(default=None, init=False)
    shard, seed, indexed = ALONE, None, False
    shape_keys = (*SHAPE_KEYS, "batches")

    def rewind(self) -> None:
        """Call `iter()` on the sampler, for the next `open`."""
        saved = SamplerState(self.sampler).save()
        with recording_draws() as drawn:
            self._rewound = _Runs(self)
        self._opening = {"sampler": saved, "globals": drawn}

    def open(self, seed: int, epoch: int, cursor: Any = None) -> Order:
        if not self.rotates:
            self.turn = 0
        loaded, self._loaded = self._loaded, None
        if cursor is None:
            order = _StockOrder(self, self._rewound, self._opening)
        elif loaded and loaded.cursor is cursor and loaded.order:
            order = loaded.order
            SamplerState(self.sampler).set_epochs(loaded.samplers_epochs)
        else:
            order = self._replayed(cursor)
        if self.eager:
            order.prime()
        return order

    def resume(
        self, cursor: Any, saved: Mapping[str, Any], seed: int, epoch: int, is_skipped: bool
    ) -> Any:
        state, now = SamplerState(self.sampler), self.fingerprint()
        if not (change := shape_change(saved, now)) and saved["batches"] != now["batches"]:
            raise ValueError(
                f"The checkpoint is for another order: batches was {saved['batches']} and is now "
                f"{now['batches']}"
            )
        if cursor is None or is_skipped:
            self._loaded = None
            return cursor
        if change:
            cursor = self._in_this_shape(cursor, saved, change)
        must_wait = state.has_unseen_epoch() or hasattr(self.dataset, "set_epoch")
        self.turn *= self.rotates
        order = None if must_wait and not change else self._replayed(cursor)
        state.mark_epochs()
        self._loaded = _Loaded(cursor, epoch, state.epochs(), order)
        return cursor

    def requested_epoch(self) -> int | None:
        """After a checkpoint has been loaded, the user may set the sampler to a later epoch."""
        if (loaded := self._loaded) is None:
            return None
        saved = loaded.cursor["opening"]["sampler"]["epochs"]
        now = SamplerState(self.sampler).epochs()
        for before, left, epoch in zip(saved, loaded.samplers_epochs, now, strict=True):
            if before is not None and epoch is not None and epoch is not left and epoch > before:
                return int(loaded.epoch + epoch - before)
        return None

    def leave(self, cursor: Any, finish: bool) -> None:
        """Read the sampler to its end, as the loop would have, which may draw from a generator."""
        loaded, self._loaded = self._loaded, None
        if loaded and loaded.order and cursor["first"] and self.length() is not None:
            state = SamplerState(self.sampler)
            epochs = state.epochs()
            with replaying_draws({}):
                loaded.order.skip(sys.maxsize)
            state.set_epochs(epochs)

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

    def _in_this_shape(self, cursor: States, saved: Mapping[str, Any], change: str) -> States:
        """The rest of the epoch is cut from the order of all ranks, after the keys delivered."""
        if not (step := cursor["step"]):
            return cursor
        earlier, world = cursor.get("earlier"), saved["world_size"]
        if undivided(self.sampler, self.batched, world) is None:
            raise ValueError(
                f"Can't resume within an epoch, because {change}, and only "
                f"{SamplerState(self.sampler).name} knows which samples that leaves. Resume from a "
                "checkpoint that was taken between two epochs, or in the same shape."
            )
        is_per_rank = not getattr(self.sampler, "split_batches", False)
        stride = (saved["batch_size"] or 1) * (world if is_per_rank else 1)
        keys, first_world = _Earlier(*earlier)[:2] if earlier else (0, world)
        shard = (cursor["rank"] if world > 1 else 0, world)
        return {
            **cursor,
            "step": 0,
            "checksum": 0,
            "serial": cursor.get("serial", 0) + step,
            "earlier": _Earlier(
                keys + step * stride, first_world, stride, shard, cursor["checksum"]
            ),
        }

    def _replayed(self, cursor: States) -> _StockOrder:
        state, opening, first = SamplerState(self.sampler), cursor["opening"], cursor["first"]
        generators = state.generator_states() if first is None else first["generators"]
        state.restore(opening["sampler"])
        with replaying_draws(opening["globals"]):
            order = _StockOrder(self, _Runs(self, cursor.get("earlier")), opening, cursor)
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
            raise _unreplayable(state.name)
        return order


def _unreplayable(name: str) -> Unreplayable:
    return Unreplayable(
        f"Can't resume: replayed, {name} gave other keys than before the checkpoint. Give it a "
        "generator of its own, or state_dict() and load_state_dict()."
    )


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


class _Earlier(NamedTuple):
    """The part of the epoch that the job delivered before it last changed its shape."""

    keys: int  # over all ranks
    first_world: int
    # The last step's number of keys, and one rank's checksum of its share, which a replay checks.
    stride: int
    shard: tuple[int, int]
    checksum: int


def _rest_of_epoch(plan: StockPlan, earlier: _Earlier) -> Iterator[Batches]:
    whole = undivided(plan.sampler, plan.batched, earlier.first_world)
    assert whole is not None
    keys, shard = iter(whole.keys), Shard(*earlier.shard)
    last = list(islice(keys, earlier.keys - earlier.stride, earlier.keys))
    is_checked = len(last) == earlier.stride and shard.rank < shard.world
    if is_checked and checksum_of([whole.share(last, shard)], 0) != earlier.checksum:
        raise _unreplayable(type(plan.sampler).__name__)
    if plan.length() is None:
        yield from ([batch] for batch in whole.batches(keys))
    else:
        yield list(whole.batches(keys))


class _Runs:
    """One pass over the sampler, which gives one or more batches at a time."""

    def __init__(self, plan: StockPlan, earlier: Any = None) -> None:
        runs: Any = plan.batch_arrays(plan.sampler) if plan.batched and not earlier else None
        self.whole = runs is not None
        if earlier:
            runs = _rest_of_epoch(plan, _Earlier(*earlier))
        elif runs is None:
            listed = _indices_of if traits(plan.dataset).gather() else keys_of
            runs = ([listed(item) if plan.batched else [item]] for item in iter(plan.sampler))
        self.iterator: Iterator[Batches] = runs


class _StockOrder(Order):
    def __init__(self, plan: StockPlan, runs: _Runs, opening: States, cursor: Any = None) -> None:
        self._shape = {key: cursor[key] for key in ("earlier", "serial") if key in (cursor or ())}
        self.steps = plan.length() if runs.whole else None  # len() may be an estimate
        self._plan, self._runs, self._opening = plan, runs.iterator, opening
        self._gathers_runs = plan.eager and not runs.whole
        self._first: States | None = None
        self._run: Batches = []  # pulled, and not yet taken
        self._error: Exception | None = None
        self._turn = plan.turn
        self.first_serial = plan.turn + plan.skipped + self._shape.get("serial", 0)
        own = SamplerState(plan.sampler).shard()
        self._rank = (detect() if own == ALONE else own).rank
        self._skipped = self._taken = 0
        self._recent: deque[tuple[int, Batches]] = deque()  # each with the step that follows it

    def prime(self) -> None:
        if self._first is None:
            generators = SamplerState(self._plan.sampler).generator_states()
            with recording_draws() as drawn:
                self._run = next(self._runs, [])
            self._first = {"generators": generators, "globals": drawn}
            if self._shape and self._plan.length() is not None:
                self.steps = len(self._run)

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
            **self._shape,
        }

    def release(self, delivered: int) -> None:
        while self._recent and self._recent[0][0] < self._skipped + delivered:
            self._recent.popleft()


def _indices_of(batch: Any) -> Any:
    """Whole numbers as an array, by which the dataset's rows are gathered in one go."""
    keys = keys_of(batch)
    return np.array(keys) if set(map(type, keys)) == {int} else keys
