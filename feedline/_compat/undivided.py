"""Finds the order that a stock sampler divides among the ranks, so that new ranks can divide it."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from feedline._compat.sampler_state import SamplerState
from feedline._system.ranks import ALONE, Shard
from feedline.samplers import BatchSampler, DistributedBatchSampler, InfiniteBatchSampler
from feedline.samplers._key_lists import keys_of
from feedline.samplers._order import even_share


class Undivided(NamedTuple):
    """The keys of all ranks in one sequence, and how the sampler deals them out."""

    keys: Iterable[Any]
    batch_size: int = 1
    drop_last: bool = False
    shard: Shard = ALONE
    is_strided: bool = False  # The ranks take one key each in turn, and not one batch each.
    drops_uneven: bool = False  # The last keys are left out unless every rank gets one.

    def share(self, step: list[Any], shard: Shard) -> list[Any]:
        """One rank's part of one step's keys, with repeats if there are too few."""
        positions = even_share(len(step), shard)[0]
        if self.is_strided:
            positions = range(shard.rank, len(positions) * shard.world, shard.world)
        return [step[position % len(step)] for position in positions]

    def batches(self, keys: Iterator[Any]) -> Iterator[list[Any]]:
        """This rank's batches of these keys."""
        stride = self.batch_size * self.shard.world
        while step := list(islice(keys, stride)):
            if self.drops_uneven:
                del step[len(step) - len(step) % self.shard.world :]
            if step and (len(step) == stride or not self.drop_last):
                yield self.share(step, self.shard)


def undivided(sampler: Any, is_batched: bool, first_world: int) -> Undivided | None:
    """None if that order can't be known. `first_world` is the world size that began the epoch."""
    if not is_batched:
        return _of_keys(sampler)
    if type(sampler).__name__ == "BatchSamplerShard":  # accelerate's
        inner = undivided(sampler.batch_sampler, True, first_world)
        if inner is None or inner.shard != ALONE:
            return None
        size = inner.batch_size // (sampler.num_processes if sampler.split_batches else 1)
        return inner._replace(batch_size=size, shard=SamplerState(sampler).shard())
    stock = [_stock(module, "BatchSampler") for module in ("torch.utils.data", "paddle.io")]
    if _iterates_as(sampler, BatchSampler, *stock):
        inner = _of_keys(sampler.sampler)
        return inner and inner._replace(batch_size=sampler.batch_size, drop_last=sampler.drop_last)
    if _iterates_as(sampler, _stock("paddle.io", "DistributedBatchSampler")):
        # Paddle pads before it shuffles, so its order depends on the number of ranks.
        total = -(-len(sampler.dataset) // first_world) * first_world
        alone = {"nranks": 1, "local_rank": 0, "num_samples": total, "total_size": total}
    elif type(sampler) in (DistributedBatchSampler, InfiniteBatchSampler):
        alone = {"num_replicas": 1, "rank": 0}
    else:
        return None
    keys = _keys_of_copy(sampler, drop_last=False, **alone)
    drop_last = getattr(sampler, "drop_last", False)
    return Undivided(keys, sampler.batch_size, drop_last, SamplerState(sampler).shard())


def _of_keys(sampler: Any) -> Undivided | None:
    shard = SamplerState(sampler).shard()
    is_lightnings = type(sampler).__name__ == "DistributedSamplerWrapper"
    if is_lightnings or _iterates_as(sampler, _stock("torch.utils.data", "DistributedSampler")):
        total = len(sampler.dataset)
        whole = _changed(sampler, num_replicas=1, rank=0, num_samples=total, total_size=total)
        return Undivided(whole, shard=shard, is_strided=True, drops_uneven=sampler.drop_last)
    return Undivided(sampler) if shard == ALONE else None


def _keys_of_copy(batch_sampler: Any, **attributes: Any) -> Iterator[Any]:
    whole = _changed(batch_sampler, **attributes)
    next(iter(batch_sampler), None)  # These samplers count their own passes.
    for batch in whole:
        yield from keys_of(batch)


def _changed(sampler: Any, **attributes: Any) -> Any:
    other = copy.copy(sampler)
    vars(other).update(attributes)
    return other


def _stock(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _iterates_as(sampler: Any, *kinds: Any) -> bool:
    method = getattr(type(sampler), "__iter__", None)
    return any(kind and isinstance(sampler, kind) and method is kind.__iter__ for kind in kinds)
