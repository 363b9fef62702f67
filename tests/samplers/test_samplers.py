"""The samplers by themselves, as another loader would use them."""

import copy
import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from feedline.samplers import (
    BatchSampler,
    BucketBatchSampler,
    DistributedBatchSampler,
    InfiniteBatchSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from tests.samplers.plans import drain, flat, plan_for, take

DATA = range(40)
SHUFFLING = {
    "random": lambda: RandomSampler(DATA, seed=1),
    "replacement": lambda: RandomSampler(DATA, True, seed=1),
    "oversampled": lambda: RandomSampler(DATA, num_samples=90, seed=1),
    "subset": lambda: SubsetRandomSampler(DATA[::2], seed=1),
    "weighted": lambda: WeightedRandomSampler(DATA, seed=1),
    "weighted once": lambda: WeightedRandomSampler(DATA, 10, False, seed=1),
    "batch": lambda: BatchSampler(RandomSampler(DATA, seed=1), 3),
    "distributed": lambda: DistributedBatchSampler(DATA, 3, 2, 1, shuffle=True),
    "infinite": lambda: InfiniteBatchSampler(DATA, 3, seed=1),
    "bucket": lambda: BucketBatchSampler(DATA, 3, seed=1),
}


def one_pass(sampler):
    return list(itertools.islice(sampler, 100))


@pytest.mark.parametrize("name", SHUFFLING)
def test_each_pass_is_the_next_epoch_and_matches_the_loaders(name):
    sampler = SHUFFLING[name]()
    iter(sampler)
    first, second = one_pass(sampler), one_pass(sampler)
    assert first != second
    assert name == "infinite" or len(first) == len(sampler)
    sampler.set_epoch(1)
    assert one_pass(pickle.loads(pickle.dumps(sampler))) == second
    assert one_pass(copy.deepcopy(sampler)) == second
    if isinstance(first[0], list):
        assert take(plan_for(DATA, batch_sampler=sampler).open(9, 1), 100) == second
        assert type(first[0][0]) is int
    else:
        assert flat(drain(plan_for(DATA, 7, sampler=sampler).open(9, 1))) == second
        assert type(first[0]) is int


def test_they_work_in_torchs_loader():
    import torch

    expected = SHUFFLING["distributed"]()
    loader = torch.utils.data.DataLoader(DATA, batch_sampler=SHUFFLING["distributed"]())
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == list(expected)


def test_without_a_seed_samplers_differ_but_ranks_agree():
    assert list(RandomSampler(DATA)) != list(RandomSampler(DATA))
    ranks = [InfiniteBatchSampler(DATA, 20, shard=(rank, 2)) for rank in range(2)]
    assert sorted(flat(next(iter(sampler)) for sampler in ranks)) == list(DATA)


@pytest.mark.parametrize(
    ("length", "drop_last", "sizes"), [(6, True, [3, 3]), (7, True, [3, 3]), (7, False, [3, 3, 1])]
)
def test_drop_last_drops_only_a_short_batch(length, drop_last, sizes):
    sampler = BatchSampler(SequentialSampler(range(length)), 3, drop_last)
    assert [len(batch) for batch in sampler] == sizes
    assert len(sampler) == len(sizes)


def test_oversampling_repeats_nothing_before_all_have_come():
    keys = list(SHUFFLING["oversampled"]())
    assert sorted(keys[:40]) == sorted(keys[40:80]) == list(DATA)
    assert keys[:40] != keys[40:80]


@pytest.mark.parametrize("keys", [["a", "b", "c"], [(0, 1), (1, 0), (2, 2)], {"x", "y"}, []])
def test_a_subset_keeps_keys_of_any_type(keys):
    sampler = SubsetRandomSampler(keys)
    assert sorted(sampler) == sorted(keys)
    assert sorted(flat(drain(plan_for({}, 2, sampler=sampler).open(0, 0)))) == sorted(keys)


def test_draws_with_replacement_are_uniform():
    counts = np.bincount(list(RandomSampler(range(7), True, 50_000, seed=0)))
    assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize("scale", [1, 1e-300, 2e307])
def test_draws_follow_the_weights(scale):
    weights = np.array([0, 1, 0, 2, 7, 0])
    counts = np.bincount(list(WeightedRandomSampler(weights * scale, 50_000, seed=0)), minlength=6)
    assert not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], [5000, 10_000, 35_000]).pvalue > 1e-4


@pytest.mark.parametrize("zeros", [0, 5])
def test_draws_without_replacement_follow_the_weights_that_are_left(zeros):
    chances = [0.1, 0.3, 0.6]
    sampler = WeightedRandomSampler(chances + [0] * zeros, 2, replacement=False, seed=0)
    seen = Counter(tuple(sampler) for _ in range(3000))
    pairs = list(itertools.permutations(range(3), 2))
    expected = [3000 * chances[a] * chances[b] / (1 - chances[a]) for a, b in pairs]
    assert stats.chisquare([seen[pair] for pair in pairs], expected).pvalue > 1e-4


def test_weights_may_be_a_tensor_and_are_left_unchanged():
    import torch

    weights = torch.tensor([2.0, 0, 4], dtype=torch.float64, requires_grad=True)
    assert sorted(WeightedRandomSampler(weights, replacement=False)) == [0, 2]
    assert set(WeightedRandomSampler(weights, 100, seed=0)) == {0, 2}
    assert weights.tolist() == [2, 0, 4]


def test_explicit_ranks_beat_the_launchers(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert list(DistributedBatchSampler(range(8), 2)) == [[6, 7]]
    assert list(DistributedBatchSampler(range(8), 2, num_replicas=2, rank=0)) == [[0, 1], [4, 5]]
    assert len(DistributedBatchSampler(range(8), 2, num_replicas=1)) == 4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SequentialSampler(iter(DATA)), "data_source must have a length"),
        (lambda: RandomSampler(DATA, 5), "replacement"),
        (lambda: RandomSampler(DATA, num_samples=0), "num_samples"),
        (lambda: RandomSampler(DATA, seed=1.5), "seed"),
        (lambda: list(RandomSampler([], num_samples=3)), "empty dataset"),
        (lambda: SubsetRandomSampler(np.array([True, False])), "flatnonzero"),
        (lambda: SubsetRandomSampler([True, False]), "flatnonzero"),
        (lambda: WeightedRandomSampler([1, -1]), r"weights\[1\] is -1"),
        (lambda: WeightedRandomSampler([1, 2, np.nan]), r"weights\[2\] is nan"),
        (lambda: WeightedRandomSampler([0, 0]), "all zero"),
        (lambda: WeightedRandomSampler([[1]]), "shape"),
        (lambda: WeightedRandomSampler([1, 0], 2, False), "1 non-zero"),
        (lambda: BatchSampler(DATA, 0), "batch_size"),
        (lambda: DistributedBatchSampler(DATA, 2, 2, 2), "rank must be below"),
        (lambda: DistributedBatchSampler(DATA, 2, 2), "needs rank="),
        (lambda: InfiniteBatchSampler([], 2), "empty dataset"),
        (lambda: BucketBatchSampler([1, 2]), "batch_size, max_tokens"),
        (lambda: BucketBatchSampler([1, 9], max_tokens=8), "sample 1 takes 9"),
        (lambda: BucketBatchSampler([1, -2], 2), r"lengths\[1\]"),
        (lambda: BucketBatchSampler([1.5], 2), "one integer per sample"),
        (lambda: plan_for(DATA, batch_sampler=BucketBatchSampler([1], 2)), "1 lengths for 40"),
    ],
)
def test_wrong_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
