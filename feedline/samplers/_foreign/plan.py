"""Opens the epochs of someone else's sampler, and checks a checkpoint against it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from feedline.samplers._foreign.order import ForeignOrder
from feedline.samplers._foreign.place import Place
from feedline.samplers._foreign.reader import SamplerReader
from feedline.samplers._inspector import state_of
from feedline.samplers._order import Plan, batch_count
from feedline.samplers._shapes import SHAPE_KEYS, shape_change


class ForeignPlan(Plan):
    seed, indexed = None, False

    def __init__(self, reader: SamplerReader) -> None:
        self._reader, self._inspector, self.shard = reader, reader.inspector, reader.shard
        self._first: tuple[Any, Any] | None = None  # generators and contents before any pass
        self._resumed: tuple[Any, ForeignOrder] | None = None  # a loaded cursor, already opened
        if reader.shard != reader.split:  # The sampler divides the data among the ranks itself.
            self.shape_keys = (*SHAPE_KEYS, "sampler_length")

    def length(self) -> int | None:
        reader = self._reader
        if reader.steps_per_epoch is not None or (length := self._inspector.length()) is None:
            return reader.steps_per_epoch
        return batch_count(length, reader.stride, reader.drop_last)

    def requested_epoch(self) -> int | None:
        return self._reader.requested_epoch()

    def open(self, seed: int, epoch: int, cursor: Any = None) -> ForeignOrder:
        resumed, self._resumed = self._resumed, None
        order = resumed[1] if resumed and resumed[0] is cursor else self._open(seed, epoch, cursor)
        if order.replayed_steps is not None:
            warnings.warn(
                f"{self._inspector.name} has no state_dict() and load_state_dict(), so the loader "
                f"has replayed its keys up to batch {order.replayed_steps} of the epoch in order "
                "to resume. None of the skipped samples is loaded.",
                stacklevel=2,
            )
        self._reader.known_epoch = self._inspector.epoch()
        return order

    def resume(
        self, cursor: Any, saved: Mapping[str, Any], seed: int, epoch: int, is_skipped: bool
    ) -> Any:
        place = self._start() if cursor is None else Place.of_cursor(cursor, self._inspector.name)
        if change := shape_change(saved, self.fingerprint()):
            place = self._in_this_shape(place, saved, change)
            cursor = cursor and place._asdict()
        elif (length := self._inspector.length()) != saved["sampler_length"]:
            raise ValueError(
                "The checkpoint is for another order: sampler_length was "
                f"{saved['sampler_length']} and is now {length}"
            )
        if self._resumed and self._resumed[1].is_at(seed, epoch, place):
            return self._resumed[0]  # A second replay could change the sampler a second time.
        self._resumed = None
        # If the user sets the sampler's epoch, that call is still to come.
        if place.step and place.told and place.sampler is None and place.iterator is None:
            self._resumed = cursor, self._replayed(seed, epoch, cursor)
        return cursor

    def leave(self, cursor: Any, finish: bool) -> None:
        resumed, self._resumed = self._resumed, None
        if resumed is not None:
            if finish:
                resumed[1].take(1)
            resumed[1].abandon()

    def _replayed(self, seed: int, epoch: int, cursor: Any) -> ForeignOrder:
        """Replay now, so that a sampler which gives other keys is refused at once."""
        reader, inspector = self._reader, self._inspector
        first, readers = self._first, {**vars(reader), "passes": reader.passes[:]}
        generators, samplers_epoch = inspector.generator_states(), inspector.epoch()
        try:
            order = self._open(seed, epoch, cursor)
            order.replay()
            order.note_generators()
            reader.known_epoch = inspector.epoch()
        except ValueError:
            self._first = first
            vars(reader).update(readers)
            inspector.restore_generators(generators)
            if samplers_epoch is not None:
                inspector.set_epoch(samplers_epoch)
            raise
        return order

    def _in_this_shape(self, place: Place, saved: Mapping[str, Any], change: str) -> Place:
        """A replay makes the earlier steps in their own shape, and the rest come in this one."""
        world, name = saved["world_size"], self._inspector.name
        is_own_split = self.shard != self._reader.split
        if not (place.step or place.earlier or place.history):
            return place
        if is_own_split and world != self.shard.world:
            raise ValueError(
                f"Can't resume, because {name} divides the data among the ranks itself, and "
                f"{change}. Use shard= in its place to resume on any number of ranks."
            )
        was_cut_short = place.history and any(steps for _, steps in place.history["passes"])
        if self._inspector.one_shot or was_cut_short:
            raise ValueError(
                f"Can't resume, because {name} has to be replayed through earlier epochs, and "
                f"{change}. Give it state_dict() and load_state_dict()."
            )
        stride = (saved["batch_size"] or 1) * (1 if is_own_split else world)
        return place._replace(
            strides=[*place.strides, [place.step, stride]],
            serial=place.serial + place.step * (world - self.shard.world),
        )

    def _open(self, seed: int, epoch: int, cursor: Any) -> ForeignOrder:
        reader = self._reader
        if reader.latest is not None:
            reader.latest.end(cut_short=True)
        place = self._start() if cursor is None else Place.of_cursor(cursor, self._inspector.name)
        if place.history and place.history["passes"][: len(reader.passes)] == reader.passes:
            self._repeat_passes(seed, place.history)
        self._first = self._first or (place.generators, reader.own_state())
        reader.latest = order = ForeignOrder(reader, seed, epoch, place, resumed=cursor is not None)
        return order

    def initial_cursor(self) -> Any:
        return self._start()._asdict()

    def _start(self) -> Place:
        reader = self._reader
        state = state_of(reader.sampler) if reader.loaded is None else reader.loaded
        place = Place(
            sampler=state, generators=self._inspector.generator_states(), earlier=reader.pulled
        )
        if state is None and self._first and self._first[1] != reader.own_state():
            return place._replace(
                history={"generators": self._first[0], "passes": reader.passes[:]}
            )
        return place

    def _repeat_passes(self, seed: int, history: dict[str, Any]) -> None:
        if not self._reader.passes:
            self._inspector.restore_generators(history["generators"])
        for epoch, steps in history["passes"][len(self._reader.passes) :]:
            order = self._open(seed, epoch, None)
            while order.delivered != steps and len(order.take(1)):
                order.release(order.delivered + 1)
            order.abandon()

    def fingerprint(self) -> dict[str, Any]:
        reader = self._reader
        own_seed = getattr(self._inspector.nested[-1], "seed", None)
        return {
            "order": " of ".join(type(sampler).__name__ for sampler in self._inspector.nested),
            "sampler_length": self._inspector.length(),
            "sampler_seed": own_seed if isinstance(own_seed, int) else None,
            "batch_size": reader.batch_size,
            "drop_last": reader.drop_last,
            "steps_per_epoch": reader.steps_per_epoch,
            "world_size": self.shard.world,
        }
