"""Samplers that yield whole batches of indices."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np

from feedline._random.permutation import Lookup, identity, permutation
from feedline._system.checks import integer
from feedline._system.ranks import ALONE, Shard, detect, resolve
from feedline.samplers._base import Sampler, sized
from feedline.samplers._indexed import IndexedPlan
from feedline.samplers._order import batch_count


class BatchSampler:
    """Groups the indices of another sampler into lists.

    Args:
        sampler: Any iterable of indices, or of other keys.
        batch_size: The number of indices in each list.
        drop_last: Whether to leave out a last list that isn't full.

    Examples:
        >>> list(BatchSampler(range(5), batch_size=2))
        [[0, 1], [2, 3], [4]]
    """

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool = False) -> None:
        self.sampler = sampler
        self.batch_size = integer("batch_size", batch_size, 1)
        self.drop_last = bool(drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Call the inner sampler's `set_epoch`, if it has one.

        Args:
            epoch: The epoch of the next pass, counted from 0.
        """
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[Any]]:
        keys = iter(self.sampler)
        while len(batch := list(islice(keys, self.batch_size))) == self.batch_size:
            yield batch
        if batch and not self.drop_last:
            yield batch


class PlannedSampler(Sampler):
    """A batch sampler that makes its own plan, so it gives the same batches in any loader."""

    def __init__(self, seed: int | None, shard: Shard) -> None:
        super().__init__(seed)
        self.rank, self.num_replicas = shard
        if shard.world > 1:
            self._spare_seed = 0  # All ranks need the same order, so the seed can't be random.

    @abstractmethod
    def _plan(self, shard: Shard, steps_per_epoch: int | None) -> IndexedPlan: ...

    def _check_dataset(self, dataset: Any) -> None:
        """Raise ValueError if the sampler was made for another dataset than the loader's."""

    def _own_plan(self) -> IndexedPlan:
        return self._plan(Shard(self.rank, self.num_replicas), None)

    def __iter__(self) -> Iterator[list[int]]:
        order = self._own_plan().open(*self._next_pass())
        while len(batches := order.take(1)):
            yield np.asarray(batches[0]).tolist()


class _WholeDataset(PlannedSampler):
    """A batch sampler whose passes hold each of a dataset's indices once."""

    def __init__(
        self, dataset: Sized, batch_size: int, shuffle: bool, seed: int | None, shard: Shard
    ) -> None:
        super().__init__(seed, shard)
        self.dataset = sized("dataset", dataset)
        self.batch_size = integer("batch_size", batch_size, 1)
        self.shuffle = bool(shuffle)

    def _size(self) -> int:
        return len(self.dataset)

    def _lookup(self, key: int, population: int) -> Lookup:
        return permutation(key, population) if self.shuffle else identity

    def _describe(self) -> dict[str, Any]:
        return {"order": "shuffled" if self.shuffle else "sequential"}


class DistributedBatchSampler(_WholeDataset):
    """Yields one rank's batches. All ranks get the same number of batches, of the same sizes.

    A loader's `shard="auto"` does the same job. Use this class with another library's loader, or
    in place of Paddle's class of the same name.

    Args:
        dataset: The dataset. Only its length is used.
        batch_size: The number of samples in a batch, on each rank.
        num_replicas: The number of ranks. None asks the process group or the launcher.
        rank: The number of this rank, counted from 0. None asks the process group or the launcher.
        shuffle: Whether each epoch has a new random order.
        drop_last: Whether to leave out a last step that isn't full. If it is False, a few samples
            are repeated so that the step divides evenly, and `loader.padding` counts them.
        seed: The seed of the order, which must be the same on all ranks. None uses the loader's.

    Examples:
        >>> list(DistributedBatchSampler(range(8), batch_size=2, num_replicas=2, rank=1))
        [[2, 3], [6, 7]]
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = 0,
    ) -> None:
        super().__init__(dataset, batch_size, shuffle, seed, _shard_from(rank, num_replicas))
        self.drop_last = bool(drop_last)

    def __len__(self) -> int:
        return self._own_plan().length() or 0

    def _plan(self, shard: Shard, steps_per_epoch: int | None) -> IndexedPlan:
        return IndexedPlan(self, self.batch_size, self.drop_last, shard, steps_per_epoch)


class InfiniteBatchSampler(_WholeDataset):
    """Yields full batches without end, by going through the dataset again and again.

    Args:
        dataset: The dataset. Only its length is used.
        batch_size: The number of samples in a batch, on each rank.
        shuffle: Whether to use a new random order each time through the dataset.
        seed: The seed of the order. None uses the loader's seed, or a random one without a loader.
        shard: "auto" or `(rank, world_size)`, to yield only one rank's batches. You need it only
            outside feedline's loaders, which have a `shard` of their own.

    Examples:
        >>> batches = iter(InfiniteBatchSampler(range(3), batch_size=2, shuffle=False))
        >>> next(batches), next(batches), next(batches)
        ([0, 1], [2, 0], [1, 2])
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        shuffle: bool = True,
        *,
        seed: int | None = None,
        shard: str | Sequence[int] | None = None,
    ) -> None:
        super().__init__(dataset, batch_size, shuffle, seed, resolve(shard))
        if not len(dataset):
            raise ValueError("InfiniteBatchSampler can't make batches from an empty dataset")

    def _plan(self, shard: Shard, steps_per_epoch: int | None) -> IndexedPlan:
        return IndexedPlan(self, self.batch_size, False, shard, steps_per_epoch, endless=True)


def _shard_from(rank: int | None, world: int | None) -> Shard:
    """The shard that the user gave, with whatever is missing detected."""
    if world is not None:
        world = integer("num_replicas", world, 1)
    if rank is None or world is None:
        found = ALONE if world == 1 else detect()
        if found == ALONE and world not in (None, 1):
            raise ValueError(f"num_replicas={world} needs rank= too, because no launcher was found")
        rank, world = found.rank if rank is None else rank, world or found.world
    if integer("rank", rank) >= world:
        raise ValueError(f"rank must be below num_replicas, not {rank} of {world}")
    return Shard(int(rank), world)
