"""Iterates a sampler as the frameworks' loaders do: the same calls, at the same moments.

A sampler draws from the global generators, when `iter()` is called on it or when its first
batch is pulled. A cursor holds their states at both moments, and resuming replays from there.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline._compat.order import Runs, StockOrder, StockSampling
from feedline._compat.reshaping import in_this_shape, unreplayable
from feedline._compat.sampler_state import SamplerState, States
from feedline._random.global_states import recording_draws, replaying_draws
from feedline._system.ranks import ALONE
from feedline.samplers._order import Order, Plan
from feedline.samplers._shapes import SHAPE_KEYS, shape_change


class _Loaded(NamedTuple):
    """A checkpoint that is within an epoch, and from which no pass has started yet."""

    cursor: States
    epoch: int
    samplers_epochs: list[int | None]  # as loading has left them
    order: StockOrder | None  # None if the replay has to wait for the user's calls of `set_epoch`


@dataclass(eq=False)
class StockPlan(StockSampling, Plan):
    """The order of an indexed dataset under torch's or Paddle's rules."""

    _loaded: _Loaded | None = field(default=None, init=False)
    shard, seed, indexed = ALONE, None, False
    shape_keys = (*SHAPE_KEYS, "batches")

    def rewind(self) -> None:
        """Call `iter()` on the sampler, for the next `open`."""
        saved = SamplerState(self.sampler).save()
        with recording_draws() as drawn:
            self._rewound = Runs(self)
        self._opening = {"sampler": saved, "globals": drawn}

    def open(self, seed: int, epoch: int, cursor: Any = None) -> Order:
        if not self.rotates:
            self.turn = 0
        loaded, self._loaded = self._loaded, None
        if cursor is None:
            order = StockOrder(self, self._rewound, self._opening)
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
                "The checkpoint is for another order: the number of batches was "
                f"{saved['batches']} and is now {now['batches']}"
            )
        if cursor is None or is_skipped:
            self._loaded = None
            return cursor
        if change:
            cursor = in_this_shape(self.sampler, self.batched, cursor, saved, change)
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
        """Whether the order is drawn at random, by a sampler that ignores the other ranks."""
        state = SamplerState(self.sampler)
        moments = [cursor["opening"], cursor["first"]] if cursor else []
        drew = any(moment and moment["globals"] for moment in moments)
        return state.shard() == ALONE and (drew or bool(state.generator_states()))

    def _replayed(self, cursor: States) -> StockOrder:
        state, opening, first = SamplerState(self.sampler), cursor["opening"], cursor["first"]
        generators = state.generator_states() if first is None else first["generators"]
        state.restore(opening["sampler"])
        with replaying_draws(opening["globals"]):
            order = StockOrder(self, Runs(self, cursor.get("earlier")), opening, cursor)
        state.restore_generators(generators)
        if first is not None:
            with replaying_draws(first["globals"]):
                order.prime()
                order.skip(cursor["step"])
        place = order.cursor(0)
        # Trainers give every rank the first one's checkpoint, whose checksum is of other keys.
        if place["step"] != cursor["step"] or (
            place["rank"] == cursor["rank"] and place["checksum"] != cursor["checksum"]
        ):
            raise unreplayable(state.name)
        return order
