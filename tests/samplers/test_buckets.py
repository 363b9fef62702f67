import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from feedline.samplers import BucketBatchSampler
from tests.samplers.plans import drain, flat, plan_for, real_rows

quick = settings(derandomize=True, deadline=None, max_examples=150)
length_lists = st.lists(st.integers(0, 64), max_size=80)
limits = st.tuples(st.none() | st.integers(1, 9), st.none() | st.integers(64, 300)).filter(any)
TEXT = np.random.default_rng(0).lognormal(5, 0.8, 20_000).astype(int).clip(1, 2048)


@quick
@given(length_lists, limits, st.sampled_from([1, 8]), st.booleans())
def test_batches_keep_their_limits_and_cover_every_sample(lengths, limit, multiple, shuffle):
    rows, tokens = limit
    sampler = BucketBatchSampler(lengths, *limit, multiple_of=multiple, shuffle=shuffle, seed=0)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    assert sorted(flat(batches)) == list(range(len(lengths)))
    for batch in batches:
        width = -(-max(lengths[i] for i in batch) // multiple) * multiple
        assert 0 < len(batch) <= (rows or np.inf)
        assert len(batch) * width <= (tokens or np.inf)


@quick
@given(length_lists, limits, st.integers(1, 5), st.integers(1, 5), st.data())
def test_ranks_keep_in_step_and_resume_on_another_world(lengths, limit, before, after, data):
    sampler = BucketBatchSampler(lengths, *limit, seed=0)

    def ranks(world, cursor=None):
        plans = [plan_for(lengths, shard=(r, world), batch_sampler=sampler) for r in range(world)]
        return [plan.open(0, 0, cursor) for plan in plans]

    whole = drain(*ranks(1))
    assert real_rows(ranks(before)) == flat(whole)
    step = data.draw(st.integers(0, ranks(before)[0].steps))
    assert real_rows(ranks(after, ranks(before)[0].cursor(step))) == flat(whole[step * before :])


@pytest.mark.parametrize("limit", [{"batch_size": 32}, {"max_tokens": 8192}])
def test_padding_is_under_five_percent_on_text(limit):
    batches = list(BucketBatchSampler(TEXT, **limit, seed=0))
    assert TEXT.sum() / sum(len(batch) * TEXT[batch].max() for batch in batches) > 0.95


def test_epochs_shuffle_within_and_across_buckets():
    sampler = BucketBatchSampler(TEXT, 32, seed=0)
    first, second = list(sampler), list(sampler)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 100
    widths = [TEXT[batch].max() for batch in first]
    assert stats.spearmanr(widths, range(len(first))).pvalue > 1e-3


def test_drop_last_leaves_out_different_samples_each_epoch():
    sampler = BucketBatchSampler(range(1, 11), 4, drop_last=True, seed=0)
    epochs = [list(sampler) for _ in range(10)]
    assert all([len(batch) for batch in epoch] == [4, 4] for epoch in epochs)
    assert set(flat(flat(epochs))) == set(range(10))
