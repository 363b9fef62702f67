"""One epoch of someone else's sampler, which is read ahead of the loop and can be replayed."""

from __future__ import annotations

import copy
import warnings
from collections import deque
from itertools import islice
from typing import Any

from feedline._batches.digest import digest
from feedline._random.seeding import PrivateGlobals, derive
from feedline.samplers._foreign.place import Place
from feedline.samplers._foreign.reader import SamplerReader, Step
from feedline.samplers._order import Batches, Order, batch_count
from feedline.samplers._shapes import entries_before


class ForeignOrder(Order):
    def __init__(
        self, reader: SamplerReader, seed: int, epoch: int, place: Place, resumed: bool
    ) -> None:
        limit, inspector = reader.steps_per_epoch, reader.inspector
        # The sampler's len() may be an estimate, so it doesn't settle the number of steps.
        self.steps = None if limit is None else max(limit - place.step, 0)
        if place.strides and limit is None and (length := inspector.length()) is not None:
            # Trainers have to be told how many steps are left.
            left = max(length - entries_before(place.step, place.strides, reader.stride), 0)
            self.steps = batch_count(left, reader.stride, reader.drop_last)
        self._reader, self._limit = reader, limit and max(limit, place.step)
        self.first_serial = place.serial + place.step * reader.shard.world + reader.shard.rank
        self.serial_stride = reader.shard.world
        self._start_hash = digest([seed, epoch, list(place)]) if resumed else None
        self._epoch, self._is_over, self.delivered = epoch, False, 0
        self._error: Exception | None = None
        # The seed leaves out the rank, so that all ranks cut their batches from the same order.
        self._globals = PrivateGlobals(derive(seed, "sampler", epoch))
        stateful = place.sampler is not None or place.iterator is not None
        reader.watcher.begin_pass()
        with self._globals:
            if resumed:
                inspector.restore_generators(place.generators)
            # set_epoch and load_state_dict may undo each other: keep the order they first had.
            inspector.use_seed(seed)
            if place.step:
                reader.watcher.set_epoch(epoch, force=place.told)
            # After a pass cut short, a sampler may go on if restored but start over if not.
            # So with steps_per_epoch it is always restored, and both runs agree.
            if place.sampler is not None and (resumed or limit is not None):
                reader.sampler.load_state_dict(copy.deepcopy(place.sampler))
                reader.loaded = place.sampler
            if not place.step:
                reader.watcher.set_epoch(epoch, force=False)
                place = place._replace(told=not reader.watcher.user_sets_epoch)
        reader.known_epoch = inspector.epoch()
        # The last step delivered, and then those that have been read ahead of the loop.
        self._kept_steps = deque([Step([], 0, place, [], inspector.generator_states())])
        self._generators_hash: bytes | None = digest(self._kept_steps[0].generators)
        self._counters: Any = None  # what `reader.counters()` gave after the first `take`
        is_replayed = not stateful and (place.step or place.earlier > reader.pulled)
        self.replayed_steps = place.step if is_replayed else None
        self._target = None if stateful else place
        self._batches = reader.steps(place, self._limit)

    def take(self, count: int) -> Batches:
        batches: list[Any] = []
        if self._error is None:
            had_no_request = self._reader.requested_epoch() is None
            is_ours_alone = self._has_generators_to_itself()
            try:
                self.replay()
                with self._globals:
                    for step in islice(self._batches, count):
                        batches.append(step.keys)
                        self._kept_steps.append(step)
            except Exception as error:
                self._error = error
            except BaseException:  # Ctrl-C ends the generator, but the epoch is not complete.
                self._error = RuntimeError("The sampler was interrupted. Start a new pass.")
                raise
            if had_no_request:  # Paddle's samplers advance their epoch without being asked.
                self._reader.known_epoch = self._reader.inspector.epoch()
            if self._kept_steps[0].generators:
                states = self._reader.inspector.generator_states()
                self._generators_hash = digest(states) if is_ours_alone else None
            if self._counters is None:
                self._counters = self._reader.counters()
        if not batches:
            self.end(cut_short=False)
        if self._error is not None and not batches:
            raise self._error
        return batches

    def replay(self) -> None:
        """Read the sampler up to the cursor, if that is needed and has not been done yet."""
        target, self._target, reader = self._target, None, self._reader
        if target is None:
            return
        with self._globals:
            if reader.inspector.one_shot and target.earlier > reader.pulled:
                deque(
                    islice(reader.sampler, (target.earlier - reader.pulled) * reader.stride),
                    maxlen=0,
                )
                reader.pulled = target.earlier
            place = target._replace(step=0, ended=False, checksum=0, rank=0)
            self._batches = reader.steps(place, self._limit)
            for batch in islice(self._batches, target.step):
                place = batch.place
        if place.step != target.step or (
            place.rank == target.rank and place.checksum != target.checksum
        ):
            raise ValueError(
                f"Can't resume: when {reader.inspector.name} was read again, it gave other keys "
                "than in the saved run. Give it state_dict() and load_state_dict(), or an order "
                "that depends only on set_epoch()."
            )

    def is_at(self, seed: int, epoch: int, place: Place) -> bool:
        return digest([seed, epoch, list(place)]) == self._start_hash

    def note_generators(self) -> None:
        """After a replay, these are the states that go with the last batch delivered."""
        states = self._reader.inspector.generator_states()
        self._kept_steps[0] = self._kept_steps[0]._replace(generators=states)
        self._generators_hash = digest(states)

    def abandon(self) -> None:
        """Leave the sampler as a loop without prefetching would have."""
        reader, (last, *ahead) = self._reader, self._kept_steps
        was_read_ahead = ahead and self._counters is not None
        if was_read_ahead and reader.latest is self:
            if self._has_generators_to_itself():
                reader.inspector.restore_generators(last.generators)
            if self._counters != reader.counters():
                warnings.warn(
                    f"{reader.inspector.name} changes as it is read, and the loader had read ahead "
                    "when your loop ended early. The next pass may miss the keys that were read "
                    "ahead. To avoid that, make its __iter__ start from the beginning.",
                    stacklevel=2,
                )
        if was_read_ahead and reader.inspector.one_shot:
            reader.unread.extendleft(reversed([key for step in ahead for key in step.pulled]))
            reader.pulled -= len(ahead)
        self._counters = None
        self.end(cut_short=True)

    def end(self, cut_short: bool) -> None:
        if not self._is_over:
            self._is_over = True
            steps = self._kept_steps[0].place.step if cut_short else None
            self._reader.passes.append([self._epoch, steps])
            self._reader.watcher.end_pass()

    def _has_generators_to_itself(self) -> bool:
        """Whether only the sampler draws from its generators, so that they are safe to rewind."""
        states = self._kept_steps[0].generators and self._reader.inspector.generator_states()
        return bool(states) and digest(states) == self._generators_hash

    def padding(self, step: int) -> int:
        return self._kept_steps[step + 1 - self.delivered].padding

    def cursor(self, delivered: int) -> Any:
        return self._kept_steps[delivered - self.delivered].place._asdict()

    def release(self, delivered: int) -> None:
        while self.delivered < delivered:
            self._kept_steps.popleft()
            self.delivered += 1
