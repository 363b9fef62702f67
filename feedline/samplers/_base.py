"""What all our samplers share: a seed, an epoch, and an order that can be read at any position."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

from feedline._random.permutation import Lookup
from feedline._random.seeding import derive, fresh_seed
from feedline._system.checks import integer

BLOCK = 1 << 14  # indices worked out at a time: enough to hide NumPy's overhead, and fits in cache


class Sampler(ABC):
    """Gives an order of `_size()` entries for each random key. It keeps no position in them."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed = None if seed is None else integer("seed", seed)
        self.epoch = 0
        self._spare_seed = fresh_seed()  # used when neither the user nor a loader gives one
        self._request = [0, 0]  # how often `set_epoch` has been called, and with what the last time

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Later passes count on from there by themselves.

        Args:
            epoch: The epoch, counted from 0.
        """
        self.epoch = integer("epoch", epoch)
        self._request[:] = self._request[0] + 1, self.epoch

    @abstractmethod
    def _size(self) -> int:
        """How many entries one pass has, over all ranks."""

    def _population(self) -> int:
        """How many items the entries are drawn from. An epoch asks once, as a dataset may grow."""
        return self._size()

    @abstractmethod
    def _lookup(self, key: int, population: int) -> Lookup:
        """The pass that `key` selects, as a map from positions to entries."""

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """The settings that decide the order, for a checkpoint's fingerprint."""

    def _next_pass(self) -> tuple[int, int]:
        """The seed and epoch for iterating without a loader."""
        self.epoch += 1
        return self._spare_seed if self.seed is None else self.seed, self.epoch - 1


class IndexSampler(Sampler):
    """A sampler whose entries are single samples."""

    def __len__(self) -> int:
        return self._size()

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the iter() which torch's loader throws away costs no epoch.
        size = self._size()
        lookup = self._lookup(pass_key(*self._next_pass()), self._population())
        for start in range(0, size, BLOCK):
            yield from lookup(np.arange(start, min(start + BLOCK, size))).tolist()


def pass_key(seed: int, epoch: int, lap: int = 0) -> int:
    """The key of an epoch's order. `lap` counts the times it has been through the dataset."""
    return derive(seed, "order", epoch, lap)


def sized(name: str, value: Sized) -> Sized:
    if not hasattr(value, "__len__"):
        raise TypeError(f"{name} must have a length, and {type(value).__name__} has none")
    return value
