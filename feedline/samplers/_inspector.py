"""Someone else's sampler, and what its attributes reveal: epoch, ranks, length and state."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator
from contextlib import suppress
from numbers import Integral
from typing import Any

from feedline._batches.digest import digest
from feedline._random.generators import generator_types, get_state, set_state
from feedline._system.attributes import attributes
from feedline._system.ranks import ALONE, Shard
from feedline.samplers._base import Sampler

AttributeKey = tuple[int, str]  # the number of a nested sampler, and the name of its attribute

_HASHED_ITEMS = 64  # The first items of a long list are enough to show that it has been shuffled.


class SamplerInspector:
    """Looks at a sampler and, if it is a batch sampler, at the samplers inside it."""

    def __init__(self, sampler: Any) -> None:
        if not (hasattr(sampler, "__iter__") or hasattr(sampler, "__getitem__")):
            raise TypeError(f"a sampler must be iterable, and {type(sampler).__name__} is not")
        self.sampler = sampler
        self.name = type(sampler).__name__
        self.one_shot = isinstance(sampler, Iterator) and not _rewinds(sampler)
        self.nested = [sampler]
        while (inner := getattr(self.nested[-1], "sampler", None)) is not None:
            if any(inner is outer for outer in self.nested):
                break
            self.nested.append(inner)

    def length(self) -> int | None:
        try:
            return len(self.sampler)
        except (TypeError, NotImplementedError):
            return None

    def shard(self) -> Shard:
        """The split that the sampler makes by itself, by torch's names or Paddle's."""
        for sampler in self.nested:
            for names in (("rank", "num_replicas"), ("local_rank", "nranks")):
                rank, world = (getattr(sampler, name, None) for name in names)
                if isinstance(rank, int) and isinstance(world, int) and world > 1:
                    return Shard(rank, world)
        return ALONE

    def epoch(self) -> Any:
        epochs = (getattr(s, "epoch", None) for s in self.nested if hasattr(s, "set_epoch"))
        return next((epoch for epoch in epochs if isinstance(epoch, Integral)), None)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self.nested:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                return

    def use_seed(self, seed: int) -> None:
        for sampler in self.nested:
            if isinstance(sampler, Sampler):  # one of ours, subclassed or wrapped
                sampler._spare_seed = seed

    def contents(self, dataset: Any) -> dict[AttributeKey, Any]:
        """The attributes of the sampler and of those that it wraps, apart from the dataset."""
        samplers = list(self.nested)
        for sampler in samplers:
            inner = (x for x in attributes(sampler).values() if hasattr(type(x), "set_epoch"))
            samplers += [x for x in inner if not any(x is known for known in (dataset, *samplers))]
        return {
            (number, name): value
            for number, sampler in enumerate(samplers)
            for name, value in attributes(sampler).items()
            if value is not dataset
        }

    def generator_states(self) -> dict[str, Any]:
        """The states of the sampler's own generators, which a replay has to start from."""
        return {name: get_state(generator) for name, generator in self._generators()}

    def restore_generators(self, states: dict[str, Any]) -> None:
        for name, generator in self._generators():
            if name in states:
                set_state(generator, states[name])

    def _generators(self) -> Iterator[tuple[str, Any]]:
        kinds = generator_types()
        for depth, sampler in enumerate(self.nested):
            for name, value in attributes(sampler).items():
                if issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom):
                    yield "sampler." * depth + name, value


def state_of(holder: Any) -> Any:
    """A snapshot of a sampler or its iterator, or None if it keeps no state."""
    if hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict"):
        return copy.deepcopy(holder.state_dict())
    return None


def short_hash(value: Any, with_generators: bool = False) -> bytes:
    """Hash an attribute's value. A generator's state counts only if `with_generators` is set."""

    def describe(other: Any) -> Any:
        if not issubclass(type(other), generator_types()):
            return id(other)
        with suppress(NotImplementedError):  # The system's generator has no state.
            return digest(get_state(other)) if with_generators else None
        return None

    return digest(value, describe, depth=3, most=_HASHED_ITEMS)


def _rewinds(iterator: Any) -> bool:
    """Whether it may start over: a class written in Python can reset itself in `__iter__`."""
    return hasattr(type(iterator).__iter__, "__code__")
