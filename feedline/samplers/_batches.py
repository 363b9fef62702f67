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
    """Groups any iterable of keys into lists of `batch_size`; `drop_last` drops a short one."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool = False) -> None:
        self.sampler = sampler
        self.batch_size = integer("batch_size", batch_size, 1)
        self.drop_last = bool(drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the sampler, if it takes one."""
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
    """This rank's batches of a dataset. All ranks get as many, and of the same sizes.

    `num_replicas` and `rank` are detected unless given. A last step that doesn't divide over the
    ranks is padded with repeats (see `DataLoader.padding`); `drop_last` drops a short last step.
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
    """Full batches for ever, from one pass over the dataset after another, each reshuffled.

    `shard` is as in `DataLoader`, and needed only outside one.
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
            raise ValueError("can't fill endless batches from an empty dataset")

    def _plan(self, shard: Shard, steps_per_epoch: int | None) -> IndexedPlan:
        return IndexedPlan(self, self.batch_size, False, shard, steps_per_epoch, endless=True)


def _shard_from(rank: int | None, world: int | None) -> Shard:
    """The shard that the user gave, with whatever is missing detected."""
    if world is not None:
        world = integer("num_replicas", world, 1)
    if rank is None or world is None:
        found = ALONE if world == 1 else detect()
        if found == ALONE and world not in (None, 1):
            raise ValueError(f"num_replicas={world} needs rank= too: no launcher was detected")
        rank, world = found.rank if rank is None else rank, world or found.world
    if integer("rank", rank) >= world:
        raise ValueError(f"rank must be below num_replicas, not {rank} of {world}")
    return Shard(int(rank), world)
