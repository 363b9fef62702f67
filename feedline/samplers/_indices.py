"""Samplers that give every sample the same chance."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._random.permutation import Lookup, hashes, identity, permutation
from feedline._random.seeding import derive
from feedline._system.checks import optional_integer
from feedline.samplers._base import IndexSampler, sized
from feedline.samplers._indexed import Laps
from feedline.samplers._keys import checksum, key_array


class SequentialSampler(IndexSampler):
    """Yields every index of a dataset, in order.

    Args:
        data_source: The dataset. Only its length is used.

    Examples:
        >>> list(SequentialSampler(["a", "b", "c"]))
        [0, 1, 2]
    """

    def __init__(self, data_source: Sized) -> None:
        super().__init__()
        self.data_source = sized("data_source", data_source)

    def _size(self) -> int:
        return len(self.data_source)

    def _lookup(self, key: int, population: int) -> Lookup:
        return identity

    def _describe(self) -> dict[str, Any]:
        return {"order": "sequential"}


class RandomSampler(IndexSampler):
    """Yields the indices of a dataset, in a new random order each epoch.

    Args:
        data_source: The dataset. Only its length is used.
        replacement: Whether each index is drawn independently of the others. If it is False, no
            index comes a second time before all of them have come once.
        num_samples: The number of indices in an epoch. None uses the length of the dataset.
        seed: The seed of the order. None uses the loader's seed, or a random one without a loader.

    Examples:
        >>> dataset = range(1000)
        >>> sampler = RandomSampler(dataset, num_samples=100)
        >>> len(DataLoader(dataset, batch_size=10, sampler=sampler))
        10
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        if not isinstance(replacement, (bool, np.bool_)):
            raise TypeError(f"replacement must be True or False, not {replacement!r}")
        self.data_source = sized("data_source", data_source)
        self.replacement = bool(replacement)
        self.num_samples = optional_integer("num_samples", num_samples, 1)

    def _size(self) -> int:
        return self.num_samples or len(self.data_source)

    def _population(self) -> int:
        if self.num_samples and not len(self.data_source):
            raise ValueError(f"can't draw num_samples={self.num_samples} from an empty dataset")
        return len(self.data_source)

    def _lookup(self, key: int, population: int) -> Lookup:
        if self.replacement:
            return lambda at: (hashes(key, at) % np.uint64(population)).view(np.int64)
        if (self.num_samples or 0) <= population:
            return permutation(key, population)
        return Laps(population, lambda lap: permutation(derive(key, lap), population))

    def _describe(self) -> dict[str, Any]:
        if self.replacement or self._size() != len(self.data_source):
            order = "random with replacement" if self.replacement else "shuffled"
            return {"order": order, "population": len(self.data_source)}
        return {"order": "shuffled"}


class SubsetRandomSampler(IndexSampler):
    """Yields the indices that you give it, in a new random order each epoch.

    Args:
        indices: A sequence or array of indices, or of any other keys that the dataset takes.
        seed: The seed of the order. None uses the loader's seed, or a random one without a loader.

    Examples:
        >>> sorted(SubsetRandomSampler([8, 2, 5]))
        [2, 5, 8]
    """

    def __init__(self, indices: Sequence[Any] | NDArray[Any], *, seed: int | None = None) -> None:
        super().__init__(seed)
        self.indices = key_array("indices", indices)

    def _size(self) -> int:
        return len(self.indices)

    def _lookup(self, key: int, population: int) -> Lookup:
        keys, shuffle = self.indices, permutation(key, population)
        return lambda positions: keys.take(shuffle(positions))

    def _describe(self) -> dict[str, Any]:
        return {"order": "shuffled subset", "indices": checksum(self.indices)}
