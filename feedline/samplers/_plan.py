"""Turns a loader's sampling arguments into a plan."""

from __future__ import annotations

from typing import Any

from feedline._system.ranks import ALONE, Shard
from feedline.samplers._base import IndexSampler
from feedline.samplers._batches import BatchSampler, PlannedSampler
from feedline.samplers._foreign.plan import ForeignPlan
from feedline.samplers._foreign.reader import SamplerReader
from feedline.samplers._indexed import IndexedPlan
from feedline.samplers._order import Plan


def make_plan(
    dataset: Any,
    sampler: Any,
    batch_sampler: Any,
    batch_size: int,
    drop_last: bool,
    shard: Shard,
    steps_per_epoch: int | None,
) -> Plan:
    """Return the plan for a batch sampler or, if there is none, for a sampler."""
    if _iterates_as(batch_sampler, PlannedSampler):
        own = Shard(batch_sampler.rank, batch_sampler.num_replicas)
        if ALONE not in (own, shard) and own != shard:
            raise ValueError(
                f"shard={tuple(shard)} contradicts the batch sampler, which is rank {own.rank} "
                f"of {own.world}; give only one of them"
            )
        batch_sampler._check_dataset(dataset)
        plan: Plan = batch_sampler._plan(shard if own == ALONE else own, steps_per_epoch)
        return plan
    if _iterates_as(batch_sampler, BatchSampler):
        batch_size, drop_last = batch_sampler.batch_size, batch_sampler.drop_last
        sampler = batch_sampler.sampler
    elif batch_sampler is not None:
        drop_last = getattr(batch_sampler, "drop_last", False) is True
        return ForeignPlan(
            SamplerReader(batch_sampler, None, drop_last, shard, steps_per_epoch, dataset)
        )
    if _iterates_as(sampler, IndexSampler):
        return IndexedPlan(sampler, batch_size, bool(drop_last), shard, steps_per_epoch)
    return ForeignPlan(
        SamplerReader(sampler, batch_size, bool(drop_last), shard, steps_per_epoch, dataset)
    )


def _iterates_as(sampler: Any, ours: Any) -> bool:
    """Whether the sampler is of our class, and no subclass has overridden its `__iter__`."""
    return isinstance(sampler, ours) and type(sampler).__iter__ is ours.__iter__
