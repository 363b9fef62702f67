"""Someone else's sampler, and what its attributes reveal: epoch, ranks, length and state."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline._ranks import ALONE, Shard
from feedline.samplers._base import Sampler


class _OurEpoch(int):
    """Tells the epoch that we set from the same number, set again by the user."""

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class Guest:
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

    def epoch(self) -> int | None:
        epochs = (getattr(s, "epoch", None) for s in self.nested if hasattr(s, "set_epoch"))
        return next((epoch for epoch in epochs if isinstance(epoch, int)), None)

    def begin(self, seed: int, epoch: int) -> None:
        for sampler in self.nested:
            if isinstance(sampler, Sampler):  # one of ours, subclassed or wrapped
                sampler._spare_seed = seed
        for sampler in self.nested:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(_OurEpoch(epoch))
                return

    def generator_states(self) -> dict[str, Any]:
        """The generators that it holds run on from epoch to epoch, so a replay must start there."""
        return {name: _generator_state(generator) for name, generator in self._generators()}

    def restore_generators(self, states: dict[str, Any]) -> None:
        for name, generator in self._generators():
            if name in states:
                _restore_generator(generator, states[name])

    def _generators(self) -> Iterator[tuple[str, Any]]:
        for depth, sampler in enumerate(self.nested):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if _is_generator(value):
                    yield "sampler." * depth + name, value


def state_of(holder: Any) -> Any:
    """A snapshot of a sampler or its iterator, or None if it keeps no state."""
    if hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict"):
        return copy.deepcopy(holder.state_dict())
    return None


def _rewinds(iterator: Any) -> bool:
    """Whether it may start over: a class written in Python can reset itself in `__iter__`."""
    return hasattr(type(iterator).__iter__, "__code__")


def _is_generator(value: Any) -> bool:
    if isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
        return not isinstance(value, random.SystemRandom)
    return type(value).__name__ == "Generator" and type(value).__module__.startswith("torch")


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def _restore_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
