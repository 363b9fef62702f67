import itertools
import random
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.samplers import BatchSampler, RandomSampler
from tests.samplers.guests import Resetting, Seeking, Shuffling, Skipping, StatefulIterator
from tests.samplers.plans import drain, flat, plan_for, real_rows, take

quick = settings(derandomize=True, deadline=None)


@quick
@given(st.integers(0, 40), st.integers(1, 5), st.integers(1, 5), st.booleans(), st.booleans())
def test_ranks_split_a_sampler_evenly(length, batch_size, world, drop_last, batched):
    def plan(shard):
        if not batched:
            return plan_for([], batch_size, shard, sampler=Shuffling(length), drop_last=drop_last)
        return plan_for([], 1, shard, batch_sampler=list(BatchSampler(range(length), batch_size)))

    plans = [plan((rank, world)) for rank in range(world)]
    whole = flat(drain(plan(None).open(3, 1)))
    kept = length - length % (batch_size * world) if drop_last and not batched else length
    assert real_rows([plan.open(3, 1) for plan in plans]) == whole[:kept]
    assert all(len(drain(plan.open(3, 1))) == plan.length() for plan in plans)


def test_global_draws_follow_the_seed_and_leave_the_trainers_alone():
    plan, before = plan_for([], 4, sampler=Shuffling(30)), random.getstate()
    first = drain(plan.open(1, 0))
    assert random.getstate() == before
    assert drain(plan.open(1, 1)) != first == drain(plan.open(1, 0)) != drain(plan.open(2, 0))


def test_an_endless_iterator_is_pulled_no_further_than_asked():
    keys = itertools.count()
    plan = plan_for([], 2, sampler=keys)
    assert plan.length() is None
    assert take(plan.open(0, 0), 2) == [[0, 1], [2, 3]]
    assert next(keys) == 4


def test_a_used_up_iterator_says_why_the_epoch_is_empty():
    plan = plan_for([], 2, sampler=iter("abc"))
    assert drain(plan.open(0, 0)) == [["a", "b"], ["c"]]
    with pytest.warns(UserWarning, match="used up"):
        assert drain(plan.open(0, 1)) == []


def test_an_error_comes_after_the_good_batches():
    order = plan_for([], 2, sampler=(10 // n for n in (1, 2, 5, 10, 3, 0))).open(0, 0)
    assert take(order, 9) == [[10, 5], [2, 1]]
    with pytest.raises(ZeroDivisionError):
        order.take(1)


def test_an_interrupted_sampler_does_not_look_finished():
    def keys():
        yield 0
        raise KeyboardInterrupt

    order = plan_for([], sampler=keys()).open(0, 0)
    with pytest.raises(KeyboardInterrupt):
        order.take(2)
    with pytest.raises(RuntimeError, match="interrupted"):
        order.take(1)


def test_steps_per_epoch_restarts_a_short_sampler_if_it_can():
    plan = plan_for([], 2, sampler=[0, 1, 2], steps_per_epoch=5)
    assert drain(plan.open(0, 0)) == [[0, 1], [2], [0, 1], [2], [0, 1]]
    with pytest.raises(ValueError, match="ran out after 2 of steps_per_epoch=5"):
        drain(plan_for([], 2, sampler=iter(range(3)), steps_per_epoch=5).open(0, 0))


@pytest.mark.parametrize("kind", [Resetting, Seeking, Skipping, StatefulIterator])
@pytest.mark.parametrize("length", [6, 7])
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"steps_per_epoch": 8}])
def test_a_stateful_sampler_resumes_everywhere_without_replay(kind, length, options):
    def plan():
        return plan_for([], 2, sampler=kind(length), **options)

    original = plan()
    drain(original.open(0, 0))
    order = original.open(0, 1)
    batches = drain(order)
    between = original.initial_cursor()
    following = drain(original.open(0, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(len(batches) + 1):
            resumed = plan()
            assert drain(resumed.open(0, 1, order.cursor(step))) == batches[step:]
            assert drain(resumed.open(0, 2)) == following
        assert drain(plan().open(0, 2, between)) == following


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_replay_starts_from_the_generator_that_the_sampler_held(make):
    original = plan_for([], 2, sampler=Shuffling(9, make(0)))
    drain(original.open(0, 0))
    order = original.open(0, 1)
    batches = drain(order)
    with pytest.warns(UserWarning, match="Shuffling has no state_dict.*replayed"):
        resumed = plan_for([], 2, sampler=Shuffling(9, make(0))).open(0, 1, order.cursor(2))
    assert drain(resumed) == batches[2:]
    assert resumed.first_serial == order.first_serial + 2 * order.serial_stride


@pytest.mark.parametrize("changed", [[3, 2, 1, 0], [0, 1]])
def test_a_replay_that_comes_out_differently_is_refused(changed):
    order = plan_for([], sampler=[0, 1, 2, 3]).open(0, 0)
    order.take(3)
    with pytest.warns(UserWarning, match="replayed"):
        resumed = plan_for([], sampler=changed).open(0, 0, order.cursor(3))
    with pytest.raises(ValueError, match="other keys"):
        resumed.take(1)


@pytest.mark.parametrize("damage", [{"step": -1}, {"step": "1"}, {"generators": 3}, {"x": 1}])
def test_a_damaged_cursor_is_refused(damage):
    plan = plan_for([], sampler=[0, 1])
    with pytest.raises(ValueError, match="cursor"):
        plan.open(0, 0, {**plan.initial_cursor(), **damage})


def test_released_cursors_are_forgotten():
    order = plan_for([], sampler=itertools.count()).open(0, 0)
    for step in range(1, 100):
        order.take(1)
        order.release(step)
    assert order.cursor(99)["step"] == 99
    assert len(order._kept_steps) == 1


def test_a_subclass_with_its_own_iteration_is_obeyed_and_follows_the_seed():
    class Reversed(RandomSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    ours = flat(drain(plan_for(range(20), shuffle=True).open(4, 2)))
    assert flat(drain(plan_for(range(20), sampler=Reversed(range(20))).open(4, 2))) == ours[::-1]


def test_torchs_distributed_sampler_gets_its_epoch_and_is_not_split_again():
    from torch.utils import data

    sampler = data.DistributedSampler(range(20), num_replicas=2, rank=1)
    batches = data.BatchSampler(sampler, 4, False)
    plan = plan_for(range(20), batch_sampler=batches)
    assert plan.shard == (1, 2)
    assert drain(plan.open(0, 3)) == list(batches)
    assert (sampler.epoch, plan.requested_epoch()) == (3, None)
    sampler.set_epoch(7)
    assert plan.requested_epoch() == 7
    with pytest.raises(ValueError, match="split the data twice"):
        plan_for(range(20), shard=(1, 2), batch_sampler=batches)


def test_paddles_sampler_advancing_itself_is_no_request():
    import paddle

    sampler = paddle.io.DistributedBatchSampler(range(20), 4, 2, 1, shuffle=True)
    plan = plan_for(range(20), batch_sampler=sampler)
    assert plan.shard == (1, 2)
    first = drain(plan.open(0, 0))
    assert plan.requested_epoch() is None
    assert drain(plan.open(0, 1)) != first == drain(plan.open(0, 0))


def test_single_keys_from_a_batch_sampler_are_explained():
    with pytest.raises(TypeError, match="use sampler="):
        plan_for([], batch_sampler=range(3)).open(0, 0).take(1)
