"""Reads someone else's sampler one step at a time, and gives this rank its share."""

from __future__ import annotations

import copy
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from feedline._system.ranks import ALONE, Shard
from feedline.samplers._changes import EpochWatcher
from feedline.samplers._foreign.place import Place
from feedline.samplers._inspector import SamplerInspector, short_hash, state_of
from feedline.samplers._key_lists import checksum_of, keys_of
from feedline.samplers._order import even_share


class Step(NamedTuple):
    keys: list[Any]
    padding: int
    place: Place  # the position after this step
    pulled: list[Any]  # what the sampler yielded for this step, for all ranks
    generators: Any  # the states of the sampler's generators after this step


@dataclass(eq=False)
class SamplerReader:
    """It lasts across epochs, and so holds all that one pass leaves to the next.

    `batch_size` is None for a batch sampler, whose batches the ranks take in turn.
    """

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
                f"{own.rank} of {own.world}. Leave out shard=, or use a sampler that doesn't split."
            )
        self.shard = self.split if own == ALONE else own
        self.stride = (self.batch_size or 1) * self.split.world
        self.known_epoch: int | None = 0
        self.watcher = EpochWatcher(self.inspector, self.dataset)
        self.loaded: Any = None  # a loaded state that no pass has started from yet
        self.pulled = 0  # the steps taken from a one-shot iterator, over all epochs
        self.unread: deque[Any] = deque()  # what that iterator gave for batches never delivered
        self.passes: list[list[int | None]] = []  # each one's epoch and, if cut short, its steps
        self.latest: Any = None  # the order that was opened last

    def requested_epoch(self) -> int | None:
        epoch = self.inspector.epoch()
        if epoch is None or (epoch == self.known_epoch and type(epoch) is type(self.known_epoch)):
            return None
        return int(epoch)

    def own_state(self) -> dict[Any, bytes]:
        """A hash of what the sampler holds, apart from its generators and the epoch it is told."""
        is_told = self.inspector.epoch() is not None
        values = self.inspector.contents(self.dataset).items()
        return {key: short_hash(x) for key, x in values if not (is_told and key[1] == "epoch")}

    def counters(self) -> dict[Any, int]:
        """The sampler's integer attributes, which show whether reading changes it."""
        values = self.inspector.contents(self.dataset).items()
        return {key: x for key, x in values if type(x) is int and key[1] != "epoch"}

    def steps(self, place: Place, limit: int | None) -> Iterator[Step]:
        """The epoch's batches: one pass over the sampler, or as many as `steps_per_epoch` needs."""
        midway = place.step > 0 and not place.ended
        if place.ended and limit is None:
            return
        while place.step != limit:
            before = place.step
            # If a sampler was restored from the end of a pass, its next pass may be empty.
            may_be_spent, self.loaded = self.loaded is not None, None
            for batch in self._pass(place, place.iterator if midway else None):
                place = batch.place
                yield batch
                if place.step == limit:
                    return
            empty = place.step == before
            if limit is None and (midway or not (empty and may_be_spent)):
                if empty and self.pulled:
                    warnings.warn(
                        "This epoch is empty, because the sampler is an iterator that was used up "
                        "earlier. Pass a list, or an object whose __iter__ starts again.",
                        stacklevel=2,
                    )
                return
            if empty and not (midway or may_be_spent):
                raise ValueError(
                    f"{self.inspector.name} ran out after {place.step} of steps_per_epoch={limit} "
                    "batches, and gave none when restarted"
                )
            midway = False

    def _pass(self, place: Place, state: Any) -> Iterator[Step]:
        iterator = iter(self.sampler)
        if state is not None:
            iterator.load_state_dict(copy.deepcopy(state))
        items = iterator if self.batch_size else map(keys_of, iterator)
        items = chain((self.unread.popleft() for _ in range(len(self.unread))), items)
        while group := list(islice(items, stride := self._stride_at(place))):
            short = len(group) < stride
            if short and self.drop_last:
                return
            self.pulled += self.inspector.one_shot
            place = place._replace(
                step=place.step + 1,
                sampler=state_of(self.sampler),
                iterator=None if iterator is self.sampler else state_of(iterator),
                ended=short,
                checksum=checksum_of([group] if self.batch_size else group, place.checksum),
                rank=self.shard.rank if self.split == ALONE else 0,
            )
            keys, padding = group, 0
            if self.split != ALONE:
                share, padding = even_share(len(group), self.split)
                keys = [group[i % len(group)] for i in share]
            if not self.batch_size:
                keys, padding = keys[0], padding * len(keys[0])
            generators = place.generators and self.inspector.generator_states()
            yield Step(keys, padding, place, group, generators)
            if short:
                return

    def _stride_at(self, place: Place) -> int:
        earlier = (stride for last, stride in place.strides if place.step < last)
        return next(earlier, self.stride)
