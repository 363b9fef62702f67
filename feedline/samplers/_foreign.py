"""Pulls batches from someone else's sampler, splits them over ranks, and resumes it."""

from __future__ import annotations

import copy
import warnings
import zlib
from array import array
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from feedline._batches.digest import digest
from feedline._random.seeding import PrivateGlobals, derive
from feedline._system.ranks import ALONE, Shard
from feedline.samplers._changes import EpochWatcher
from feedline.samplers._inspector import SamplerInspector, short_hash, state_of
from feedline.samplers._order import Batches, Order, Plan, batch_count, even_share
from feedline.samplers._shapes import SHAPE_KEYS, shape_change


class _Place(NamedTuple):
    """A position in an epoch, as a checkpoint holds it.

    If it has the state of the sampler or its iterator, resuming loads that. Otherwise resuming
    replays the sampler from the epoch's start.
    """

    step: int = 0
    sampler: Any = None
    iterator: Any = None
    ended: bool = False  # The sampler was run to its end to fill the last batch.
    generators: Any = None  # the states of the sampler's generators as the epoch began
    earlier: int = 0  # the steps that earlier epochs took from a one-shot iterator
    checksum: int = 0  # A replay must give keys with this checksum.
    rank: int = 0  # The checksum is only compared on this rank, since others have other keys.
    told: bool = True  # The loader gave the sampler its epoch, and the user didn't.
    history: Any = None  # the earlier passes of a sampler that changes itself, to replay first
    strides: Any = ()  # the last step and the stride of each earlier shape of the job
    serial: int = 0  # This is added to the batches' numbers, which go on from an earlier shape's.

    def keys(self, stride: int) -> int:
        """How many items the sampler has yielded up to here."""
        bounds = [0, *(last for last, _ in self.strides), self.step]
        strides = [*(each for _, each in self.strides), stride]
        return sum(
            (stop - start) * n for (start, stop), n in zip(pairwise(bounds), strides, strict=True)
        )


class _Step(NamedTuple):
    keys: list[Any]
    padding: int
    place: _Place  # the position after this step
    pulled: list[Any]  # what the sampler yielded for this step, for all ranks
    generators: Any  # the states of the sampler's generators after this step


@dataclass(eq=False)
class ForeignPlan(Plan):
    """`batch_size` is None for a batch sampler, whose batches the ranks take in turn."""

    sampler: Any
    batch_size: int | None
    drop_last: bool
    split: Shard
    steps_per_epoch: int | None
    dataset: Any

    def __post_init__(self) -> None:
        self.inspector = SamplerInspector(self.sampler)
        own = self.inspector.shard()
        if ALONE not in (own, self.split):
            raise ValueError(
                f"shard= would split the data twice: {self.inspector.name} is already rank "
                f"{own.rank} of {own.world}"
            )
        self.shard = self.split if own == ALONE else own
        self.seed = None
        self.indexed = False
        self.stride = (self.batch_size or 1) * self.split.world
        self.known_epoch: int | None = 0
        self.watcher = EpochWatcher(self.inspector, self.dataset)
        self.loaded: Any = None  # a loaded state that no pass has started from yet
        self.pulled = 0  # the steps taken from a one-shot iterator, over all epochs
        self.unread: deque[Any] = deque()  # what that iterator gave for batches never delivered
        self.passes: list[list[int | None]] = []  # each one's epoch and, if cut short, its steps
        self._first: tuple[Any, Any] | None = None  # generators and contents before any pass
        self._latest: _ForeignOrder | None = None
        self._resumed: tuple[Any, _ForeignOrder] | None = None  # a loaded cursor, already opened
        if own != ALONE:
            self.shape_keys = (*SHAPE_KEYS, "sampler_length")

    def length(self) -> int | None:
        if self.steps_per_epoch is not None or (length := self.inspector.length()) is None:
            return self.steps_per_epoch
        return batch_count(length, self.stride, self.drop_last)

    def requested_epoch(self) -> int | None:
        epoch = self.inspector.epoch()
        if epoch is None or (epoch == self.known_epoch and type(epoch) is type(self.known_epoch)):
            return None
        return int(epoch)

    def open(self, seed: int, epoch: int, cursor: Any = None) -> _ForeignOrder:
        resumed, self._resumed = self._resumed, None
        order = resumed[1] if resumed and resumed[0] is cursor else self._open(seed, epoch, cursor)
        if order.replayed_steps is not None:
            warnings.warn(
                f"{self.inspector.name} has no state_dict() and load_state_dict(), so it is "
                f"replayed up to batch {order.replayed_steps} of the epoch to resume; no skipped "
                "sample is loaded",
                stacklevel=2,
            )
        self.known_epoch = self.inspector.epoch()
        return order

    def resume(
        self, cursor: Any, saved: Mapping[str, Any], seed: int, epoch: int, is_skipped: bool
    ) -> Any:
        place = self._start() if cursor is None else self._checked(cursor)
        if change := shape_change(saved, self.fingerprint()):
            place = self._in_this_shape(place, saved, change)
            cursor = cursor and place._asdict()
        elif (length := self.inspector.length()) != saved["sampler_length"]:
            raise ValueError(f"sampler_length was {saved['sampler_length']} and is now {length}")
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

    def _replayed(self, seed: int, epoch: int, cursor: Any) -> _ForeignOrder:
        """Replay now, so that a sampler which gives other keys is refused at once."""
        inspector = self.inspector
        ours = {**vars(self), "passes": self.passes[:]}
        generators, samplers_epoch = inspector.generator_states(), inspector.epoch()
        try:
            order = self._open(seed, epoch, cursor)
            order.replay()
            order.note_generators()
            self.known_epoch = inspector.epoch()
        except ValueError:
            vars(self).update(ours)
            inspector.restore_generators(generators)
            if samplers_epoch is not None:
                inspector.set_epoch(samplers_epoch)
            raise
        return order

    def _in_this_shape(self, place: _Place, saved: Mapping[str, Any], change: str) -> _Place:
        """A replay makes the earlier steps in their own shape, and the rest come in this one."""
        world, name = saved["world_size"], self.inspector.name
        is_own_split = self.shard != self.split
        if not (place.step or place.earlier or place.history):
            return place
        if is_own_split and world != self.shard.world:
            raise ValueError(
                f"Can't resume, because {name} divides the data among the ranks itself, and "
                f"{change}. Use shard= in its place to resume on any number of ranks."
            )
        was_cut_short = place.history and any(steps for _, steps in place.history["passes"])
        if self.inspector.one_shot or was_cut_short:
            raise ValueError(
                f"Can't resume, because {name} has to be replayed through earlier epochs, and "
                f"{change}. Give it state_dict() and load_state_dict()."
            )
        stride = (saved["batch_size"] or 1) * (1 if is_own_split else world)
        return place._replace(
            strides=[*place.strides, [place.step, stride]],
            serial=place.serial + place.step * (world - self.shard.world),
        )

    def _open(self, seed: int, epoch: int, cursor: Any) -> _ForeignOrder:
        if self._latest is not None:
            self._latest.end(cut_short=True)
        place = self._start() if cursor is None else self._checked(cursor)
        if place.history and place.history["passes"][: len(self.passes)] == self.passes:
            self._repeat_passes(seed, place.history)
        self._first = self._first or (place.generators, self._own_state())
        self._latest = _ForeignOrder(self, seed, epoch, place, resumed=cursor is not None)
        return self._latest

    def initial_cursor(self) -> Any:
        return self._start()._asdict()

    def _start(self) -> _Place:
        state = state_of(self.sampler) if self.loaded is None else self.loaded
        place = _Place(
            sampler=state, generators=self.inspector.generator_states(), earlier=self.pulled
        )
        if state is None and self._first and self._first[1] != self._own_state():
            return place._replace(history={"generators": self._first[0], "passes": self.passes[:]})
        return place

    def _own_state(self) -> dict[Any, bytes]:
        """A hash of what the sampler holds, apart from its generators and the epoch it is told."""
        is_told = self.inspector.epoch() is not None
        values = self.inspector.contents(self.dataset).items()
        return {key: short_hash(x) for key, x in values if not (is_told and key[1] == "epoch")}

    def counters(self) -> dict[Any, int]:
        """The sampler's integer attributes, which show whether reading changes it."""
        values = self.inspector.contents(self.dataset).items()
        return {key: x for key, x in values if type(x) is int and key[1] != "epoch"}

    def _repeat_passes(self, seed: int, history: dict[str, Any]) -> None:
        if not self.passes:
            self.inspector.restore_generators(history["generators"])
        for epoch, steps in history["passes"][len(self.passes) :]:
            order = self._open(seed, epoch, None)
            while order.delivered != steps and len(order.take(1)):
                order.release(order.delivered + 1)
            order.abandon()

    def _checked(self, cursor: Any) -> _Place:
        later = _Place._fields[-4:]  # Older checkpoints lack these.
        if isinstance(cursor, dict) and {*cursor, *later} == set(_Place._fields):
            place = _Place(**cursor)
            counts = (place.step, place.earlier, place.checksum, place.rank)
            is_counted = all(type(count) is int and count >= 0 for count in counts)
            if is_counted and isinstance(place.generators, dict):
                return place
        raise ValueError(f"the cursor is not one of a {self.inspector.name}: {cursor!r:.200}")

    def fingerprint(self) -> dict[str, Any]:
        own_seed = getattr(self.inspector.nested[-1], "seed", None)
        return {
            "order": " of ".join(type(sampler).__name__ for sampler in self.inspector.nested),
            "sampler_length": self.inspector.length(),
            "sampler_seed": own_seed if isinstance(own_seed, int) else None,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "steps_per_epoch": self.steps_per_epoch,
            "world_size": self.shard.world,
        }


class _ForeignOrder(Order):
    def __init__(
        self, plan: ForeignPlan, seed: int, epoch: int, place: _Place, resumed: bool
    ) -> None:
        limit, inspector = plan.steps_per_epoch, plan.inspector
        self.steps = (
            None if limit is None else max(limit - place.step, 0)
        )  # len() may be an estimate
        if place.strides and limit is None and (length := inspector.length()) is not None:
            left = max(length - place.keys(plan.stride), 0)  # Trainers have to be told of this.
            self.steps = batch_count(left, plan.stride, plan.drop_last)
        self._plan, self._limit = plan, limit and max(limit, place.step)
        self.first_serial = place.serial + place.step * plan.shard.world + plan.shard.rank
        self.serial_stride = plan.shard.world
        self._epoch, self._is_over, self.delivered = epoch, False, 0
        self._error: Exception | None = None
        # The seed leaves out the rank, so that all ranks cut their batches from the same order.
        self._globals = PrivateGlobals(derive(seed, "sampler", epoch))
        stateful = place.sampler is not None or place.iterator is not None
        plan.watcher.begin_pass()
        with self._globals:
            if resumed:
                inspector.restore_generators(place.generators)
            # set_epoch and load_state_dict may undo each other: keep the order they first had.
            inspector.use_seed(seed)
            if place.step:
                plan.watcher.set_epoch(epoch, force=place.told)
            # After a pass cut short, a sampler may go on if restored but start over if not.
            # So with steps_per_epoch it is always restored, and both runs agree.
            if place.sampler is not None and (resumed or limit is not None):
                plan.sampler.load_state_dict(copy.deepcopy(place.sampler))
                plan.loaded = place.sampler
            if not place.step:
                plan.watcher.set_epoch(epoch, force=False)
                place = place._replace(told=not plan.watcher.user_sets_epoch)
        plan.known_epoch = inspector.epoch()
        # The last step delivered, and then those that have been read ahead of the loop.
        self._kept_steps = deque([_Step([], 0, place, [], inspector.generator_states())])
        self._generators_hash: bytes | None = digest(self._kept_steps[0].generators)
        self._counters: Any = None  # what `plan.counters()` gave after the first `take`
        is_replayed = not stateful and (place.step or place.earlier > plan.pulled)
        self.replayed_steps = place.step if is_replayed else None
        self._target = None if stateful else place
        self._batches = self._run(place)

    def take(self, count: int) -> Batches:
        batches: list[Any] = []
        if self._error is None:
            had_no_request = self._plan.requested_epoch() is None
            is_ours_alone = self._has_generators_to_itself()
            try:
                self.replay()
                with self._globals:
                    for step in islice(self._batches, count):
                        batches.append(step.keys)
                        self._kept_steps.append(step)
            except Exception as error:
                self._error = error
            except BaseException:  # Ctrl-C ends the generator too, which mustn't pass for the end
                self._error = RuntimeError("the sampler was interrupted; iterate again")
                raise
            if had_no_request:  # Paddle's samplers advance their own epoch, which is no request
                self._plan.known_epoch = self._plan.inspector.epoch()
            if self._kept_steps[0].generators:
                states = self._plan.inspector.generator_states()
                self._generators_hash = digest(states) if is_ours_alone else None
            if self._counters is None:
                self._counters = self._plan.counters()
        if not batches:
            self.end(cut_short=False)
        if self._error is not None and not batches:
            raise self._error
        return batches

    def replay(self) -> None:
        """Read the sampler up to the cursor, if that is needed and has not been done yet."""
        target, self._target, plan = self._target, None, self._plan
        if target is None:
            return
        with self._globals:
            if plan.inspector.one_shot and target.earlier > plan.pulled:
                deque(islice(plan.sampler, (target.earlier - plan.pulled) * plan.stride), maxlen=0)
                plan.pulled = target.earlier
            place = target._replace(step=0, ended=False, checksum=0, rank=0)
            self._batches = self._run(place)
            for batch in islice(self._batches, target.step):
                place = batch.place
        if place.step != target.step or (
            place.rank == target.rank and place.checksum != target.checksum
        ):
            raise ValueError(
                f"can't resume: replayed, {plan.inspector.name} gave other keys than before the "
                "checkpoint; give it state_dict() and load_state_dict(), or an order that depends "
                "only on set_epoch()"
            )

    def note_generators(self) -> None:
        """After a replay, these are the states that go with the last batch delivered."""
        states = self._plan.inspector.generator_states()
        self._kept_steps[0] = self._kept_steps[0]._replace(generators=states)
        self._generators_hash = digest(states)

    def abandon(self) -> None:
        """Leave the sampler as a loop without prefetching would have."""
        plan, (last, *ahead) = self._plan, self._kept_steps
        was_read_ahead = ahead and self._counters is not None
        if was_read_ahead and plan._latest is self:
            if self._has_generators_to_itself():
                plan.inspector.restore_generators(last.generators)
            if self._counters != plan.counters():
                warnings.warn(
                    f"{plan.inspector.name} changes as it is read, and was read ahead of a loop "
                    "that ended early. Unless it starts over, the next pass depends on the "
                    "workers.",
                    stacklevel=2,
                )
        if was_read_ahead and plan.inspector.one_shot:
            plan.unread.extendleft(reversed([key for step in ahead for key in step.pulled]))
            plan.pulled -= len(ahead)
        self._counters = None
        self.end(cut_short=True)

    def end(self, cut_short: bool) -> None:
        if not self._is_over:
            self._is_over = True
            steps = self._kept_steps[0].place.step if cut_short else None
            self._plan.passes.append([self._epoch, steps])
            self._plan.watcher.end_pass()

    def _has_generators_to_itself(self) -> bool:
        """Whether only the sampler draws from its generators, so that they are safe to rewind."""
        states = self._kept_steps[0].generators and self._plan.inspector.generator_states()
        return bool(states) and digest(states) == self._generators_hash

    def _run(self, place: _Place) -> Iterator[_Step]:
        """The epoch's batches: one pass over the sampler, or as many as `steps_per_epoch` needs."""
        plan, limit = self._plan, self._limit
        midway = place.step > 0 and not place.ended
        if place.ended and limit is None:
            return
        while place.step != limit:
            before = place.step
            # If a sampler was restored from the end of a pass, its next pass may be empty.
            may_be_spent, plan.loaded = plan.loaded is not None, None
            for batch in self._pass(place, place.iterator if midway else None):
                place = batch.place
                yield batch
                if place.step == limit:
                    return
            empty = place.step == before
            if limit is None and (midway or not (empty and may_be_spent)):
                if empty and plan.pulled:
                    warnings.warn(
                        "this epoch is empty: the sampler is an iterator, and was used up earlier",
                        stacklevel=2,
                    )
                return
            if empty and not (midway or may_be_spent):
                raise ValueError(
                    f"{plan.inspector.name} ran out after {place.step} of steps_per_epoch={limit} "
                    "batches, and gave none when restarted"
                )
            midway = False

    def _pass(self, place: _Place, state: Any) -> Iterator[_Step]:
        plan = self._plan
        iterator = iter(plan.sampler)
        if state is not None:
            iterator.load_state_dict(copy.deepcopy(state))
        items = iterator if plan.batch_size else map(keys_of, iterator)
        items = chain((plan.unread.popleft() for _ in range(len(plan.unread))), items)
        while group := list(islice(items, stride := self._stride_at(place))):
            short = len(group) < stride
            if short and plan.drop_last:
                return
            plan.pulled += plan.inspector.one_shot
            place = place._replace(
                step=place.step + 1,
                sampler=state_of(plan.sampler),
                iterator=None if iterator is plan.sampler else state_of(iterator),
                ended=short,
                checksum=checksum_of([group] if plan.batch_size else group, place.checksum),
                rank=plan.shard.rank if plan.split == ALONE else 0,
            )
            keys, padding = group, 0
            if plan.split != ALONE:
                share, padding = even_share(len(group), plan.split)
                keys = [group[i % len(group)] for i in share]
            if not plan.batch_size:
                keys, padding = keys[0], padding * len(keys[0])
            generators = place.generators and plan.inspector.generator_states()
            yield _Step(keys, padding, place, group, generators)
            if short:
                return

    def _stride_at(self, place: _Place) -> int:
        earlier = (stride for last, stride in place.strides if place.step < last)
        return next(earlier, self._plan.stride)

    def padding(self, step: int) -> int:
        return self._kept_steps[step + 1 - self.delivered].padding

    def cursor(self, delivered: int) -> Any:
        return self._kept_steps[delivered - self.delivered].place._asdict()

    def release(self, delivered: int) -> None:
        while self.delivered < delivered:
            self._kept_steps.popleft()
            self.delivered += 1


def keys_of(batch: Any) -> list[Any]:
    if isinstance(batch, (str, bytes)) or not hasattr(batch, "__iter__"):
        raise TypeError(
            f"a batch_sampler must yield lists of keys, not {batch!r:.80}; for single keys, "
            "use sampler="
        )
    return list(batch)  # a copy, since a sampler may refill one list


def checksum_of(batches: list[list[Any]], value: int) -> int:
    for keys in batches:
        try:
            value = zlib.crc32(array("q", keys), value)
        except (TypeError, OverflowError):  # other keys may print their address, so leave them out
            value = zlib.crc32(ascii([str(k) for k in keys if isinstance(k, str)]).encode(), value)
    return value
