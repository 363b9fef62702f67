import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from feedline._random.permutation import hashes, permutation
from feedline.samplers._base import pass_key

SURPRISE = 1e-4  # the keys are fixed, so a test that passes once always does


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 2**64 - 1), st.integers(0, 40) | st.integers(16_380, 70_000))
def test_a_permutation_has_every_index_once(key, size):
    positions = np.arange(size)
    np.testing.assert_array_equal(np.sort(permutation(key, size)(positions)), positions)


@pytest.mark.parametrize("size", [10**9 + 7, 2**62])
def test_huge_permutations_stay_in_range_and_fill_it(size):
    values = permutation(5, size)(np.arange(size - 50_000, size))
    assert len(set(values.tolist())) == 50_000
    assert 0 <= values.min() <= values.max() < size
    assert stats.kstest(values / size, "uniform").pvalue > SURPRISE


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_all_orders_of_a_tiny_dataset_are_equally_likely(size):
    keys = (pass_key(0, epoch) for epoch in range(6000))
    seen = Counter(tuple(permutation(key, size)(np.arange(size)).tolist()) for key in keys)
    counts = [seen[order] for order in itertools.permutations(range(size))]
    assert stats.chisquare(counts).pvalue > SURPRISE


@pytest.mark.parametrize("size", [1000, 16_385, 1_000_003])
def test_a_pair_of_positions_is_uniform_over_epochs(size):
    pairs = np.array([permutation(pass_key(1, e), size)(np.array([0, 1])) for e in range(2000)])
    cells = pairs * 6 // size
    assert stats.chisquare(np.bincount(cells @ [6, 1], minlength=36)).pvalue > SURPRISE


@pytest.mark.parametrize("lag", [1, 2, 500, 501])
def test_neighbours_on_the_feistel_grid_are_unrelated(lag):
    values = permutation(pass_key(2, 0), 250_000)(np.arange(250_000))
    for part in (values // 500, values % 500):
        gaps = (part[lag:] - part[:-lag]) % 500
        assert stats.chisquare(np.bincount(gaps)).pvalue > SURPRISE


def test_orders_never_change_because_checkpoints_rest_on_them():
    # SplitMix64's published first outputs for the seed 0.
    assert hashes(0, np.array([1, 2])).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert permutation(pass_key(0, 0), 8)(np.arange(8)).tolist() == [7, 0, 1, 6, 3, 4, 2, 5]
    assert permutation(pass_key(0, 0), 10**6)(np.arange(3)).tolist() == [822381, 648590, 279289]
    assert permutation(pass_key(0, 0), 10**9)(np.arange(2)).tolist() == [786720667, 930010674]
