from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.samplers import (
    BatchSampler,
    DistributedBatchSampler,
    InfiniteBatchSampler,
    RandomSampler,
)
from tests.samplers.plans import drain, flat, plan_for, real_rows, take

quick = settings(derandomize=True, deadline=None, max_examples=150)
lengths, batch_sizes, worlds = st.integers(0, 120), st.integers(1, 9), st.integers(1, 7)


def open_ranks(length, batch_size, world, cursor=None, **options):
    plans = [plan_for(range(length), batch_size, (rank, world), **options) for rank in range(world)]
    return [plan.open(7, 2, cursor) for plan in plans]


@quick
@given(lengths, batch_sizes, worlds, st.booleans(), st.booleans())
def test_ranks_split_the_order_of_one_process(length, batch_size, world, shuffle, drop_last):
    whole = flat(drain(*open_ranks(length, 1, 1, shuffle=shuffle)))
    assert sorted(whole) == list(range(length))
    kept = length - length % (batch_size * world) if drop_last else length
    orders = open_ranks(length, batch_size, world, shuffle=shuffle, drop_last=drop_last)
    assert real_rows(orders) == whole[:kept]


@quick
@given(lengths, batch_sizes, worlds, st.booleans())
def test_ranks_get_equal_batches_and_distinct_serials(length, batch_size, world, drop_last):
    orders = open_ranks(length, batch_size, world, shuffle=True, drop_last=drop_last)
    ranks = [drain(order, at_a_time) for at_a_time, order in enumerate(orders, 1)]
    assert len({tuple(map(len, batches)) for batches in ranks}) == 1
    assert all(order.steps == len(ranks[0]) for order in orders)
    assert all(0 <= key < length for batches in ranks for key in flat(batches))
    steps = range(len(ranks[0]))
    assert sum(order.padding(step) for order in orders for step in steps) < world
    serials = [
        order.first_serial + step * order.serial_stride for step in steps for order in orders
    ]
    assert serials == list(range(len(serials)))


@quick
@given(lengths, batch_sizes, worlds, worlds, st.data())
def test_another_world_size_gets_exactly_the_rest(length, batch_size, before, after, data):
    whole = real_rows(open_ranks(length, batch_size, before, shuffle=True))
    orders = open_ranks(length, batch_size, before, shuffle=True)
    step = data.draw(st.integers(0, orders[0].steps))
    (cursor,) = {order.cursor(step) for order in orders}
    resumed = open_ranks(length, batch_size, after, cursor, shuffle=True)
    assert real_rows(resumed) == whole[step * batch_size * before :]


@pytest.mark.parametrize("at_a_time", [1, 1000, 100_000])
def test_blocks_join_without_a_seam(at_a_time):
    sampler = RandomSampler(range(50_001), seed=1)
    order = plan_for(range(50_001), 7, sampler=sampler).open(0, 0)
    first = order.take(at_a_time)
    assert len(first) == min(at_a_time, order.steps)
    assert first[0].dtype == np.int64
    assert flat(first) + flat(drain(order, at_a_time)) == list(sampler)


def test_any_position_of_a_huge_dataset_opens_at_once():
    plan = plan_for(range(10**12), 64, shuffle=True)
    early = plan.open(0, 0, 64 * 10**9)
    take(early, 5)
    assert take(plan.open(0, 0, early.cursor(5)), 2) == take(early, 2)


@quick
@given(st.integers(1, 30), batch_sizes, worlds, st.integers(1, 6))
def test_steps_per_epoch_runs_on_through_whole_passes(length, batch_size, world, steps):
    plans = [
        plan_for(range(length), batch_size, (rank, world), shuffle=True, steps_per_epoch=steps)
        for rank in range(world)
    ]
    keys = flat(real_rows([plan.open(1, epoch) for plan in plans]) for epoch in range(5))
    assert len(keys) == 5 * steps * batch_size * world
    for start in range(0, len(keys) - length + 1, length):
        assert sorted(keys[start : start + length]) == list(range(length))


def test_infinite_batches_are_full_and_reshuffled_each_pass():
    sampler = InfiniteBatchSampler(range(10), 4)
    plans = [plan_for(range(10), shard=(rank, 2), batch_sampler=sampler) for rank in range(2)]
    assert plans[0].length() is None
    keys = flat(flat(zip(*(take(plan.open(0, 0), 50) for plan in plans), strict=True)))
    passes = [tuple(keys[start : start + 10]) for start in range(0, 400, 10)]
    assert all(sorted(one) == list(range(10)) for one in passes)
    assert len(set(passes)) == 40
    assert set(Counter(keys).values()) == {40}


def test_a_samplers_own_seed_beats_the_loaders():
    def keys(own, loaders):
        plan = plan_for(range(30), 5, sampler=RandomSampler(range(30), seed=own))
        assert plan.seed == own
        return drain(plan.open(loaders, 0))

    assert keys(3, 1) == keys(3, 2) == keys(None, 3) != keys(None, 4)


def test_the_dataset_may_grow_between_epochs():
    dataset = [0, 1, 2]
    plan = plan_for(dataset, 2, shuffle=True)
    running = plan.open(0, 0)
    dataset += [3, 4]
    assert sorted(flat(drain(running))) == [0, 1, 2]
    assert sorted(flat(drain(plan.open(0, 1)))) == dataset


def test_set_epoch_on_the_sampler_is_reported_until_the_next_open():
    batches = BatchSampler(RandomSampler(range(5)), 2)
    plan = plan_for(range(5), batch_sampler=batches)
    assert plan.indexed
    assert plan.requested_epoch() is None
    for _ in range(2):
        batches.set_epoch(4)
        assert plan.requested_epoch() == 4
        plan.open(0, 4)
        assert plan.requested_epoch() is None


def test_a_distributed_sampler_brings_its_shard():
    sampler = DistributedBatchSampler(range(9), 2, num_replicas=3, rank=1)
    assert plan_for(range(9), batch_sampler=sampler).shard == (1, 3)
    assert plan_for(range(9), shard=(1, 3), batch_sampler=sampler).shard == (1, 3)
    with pytest.raises(ValueError, match="contradicts"):
        plan_for(range(9), shard=(1, 2), batch_sampler=sampler)


@pytest.mark.parametrize("cursor", [-1, 11, 2.0, "2", True, {}, [2]])
def test_a_damaged_cursor_is_refused(cursor):
    with pytest.raises(ValueError, match="cursor"):
        plan_for(range(10), 2).open(0, 0, cursor)


def test_an_empty_dataset_cannot_fill_steps_per_epoch():
    with pytest.raises(ValueError, match="empty dataset"):
        plan_for([], steps_per_epoch=3).open(0, 0)
