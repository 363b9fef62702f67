"""Turns a loader's sampling arguments into a plan."""

from __future__ import annotations

from typing import Any

from feedline._system.ranks import ALONE, Shard
from feedline.samplers._base import IndexSampler
from feedline.samplers._batches import BatchSampler, PlannedSampler
from feedline.samplers._blocks import own_order
from feedline.samplers._foreign import ForeignPlan
from feedline.samplers._indexed import IndexedPlan
from feedline.samplers._indices import RandomSampler, SequentialSampler
from feedline.samplers._order import Order, Plan

__all__ = ["Order", "Plan", "make_plan"]


def make_plan(
    dataset: Any,
    *,
    batch_size: int,
    shuffle: bool,
    sampler: Any,
    batch_sampler: Any,
    drop_last: bool,
    shard: Shard | None,
    steps_per_epoch: int | None,
    own_globals: bool = True,
) -> Plan:
    """The plan for arguments that the loader has already checked for conflicts.

    With `own_globals`, someone else's sampler draws from global generators seeded for it alone.
    """
    shard = shard or ALONE
    if _iterates_as(batch_sampler, PlannedSampler):
        own = Shard(batch_sampler.rank, batch_sampler.num_replicas)
        if ALONE not in (own, shard) and own != shard:
            raise ValueError(
                f"shard={tuple(shard)} contradicts the batch sampler, which is rank {own.rank} "
                f"of {own.world}; give only one of them"
            )
        plan: Plan = batch_sampler._plan(shard if own == ALONE else own, steps_per_epoch, dataset)
        return plan
    if _iterates_as(batch_sampler, BatchSampler):
        batch_size, drop_last = batch_sampler.batch_size, batch_sampler.drop_last
        sampler = batch_sampler.sampler
    elif batch_sampler is not None:
        drop_last = getattr(batch_sampler, "drop_last", False) is True
        return ForeignPlan(
            batch_sampler, None, drop_last, shard, steps_per_epoch, dataset, own_globals
        )
    elif sampler is None:
        if not hasattr(dataset, "__len__"):
            raise TypeError(
                f"the dataset, a {type(dataset).__name__}, has no __len__; add one or pass sampler="
            )
        sampler = _shuffler(dataset, batch_size, shard) if shuffle else SequentialSampler(dataset)
    drop_last = bool(drop_last)
    if _iterates_as(sampler, IndexSampler):
        return IndexedPlan(sampler, batch_size, drop_last, shard, steps_per_epoch, dataset=dataset)
    return ForeignPlan(sampler, batch_size, drop_last, shard, steps_per_epoch, dataset, own_globals)


def _shuffler(dataset: Any, batch_size: int, shard: Shard) -> IndexSampler:
    own = own_order(dataset, batch_size, shard.world)
    return RandomSampler(dataset) if own is None else own


def _iterates_as(sampler: Any, ours: Any) -> bool:
    """Whether we may compute the sampler's order: not if a subclass has its own ideas."""
    return isinstance(sampler, ours) and type(sampler).__iter__ is ours.__iter__
