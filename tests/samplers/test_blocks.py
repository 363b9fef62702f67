from functools import partial

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.datasets._traits import Builtin, Traits
from feedline.samplers._blocks import BlockSampler
from tests.samplers.plans import drain, flat, plan_for, real_rows


class Sharded(Builtin):
    def __init__(self, counts, window, run=1):
        self.counts, self.window, self.run = np.array(counts), window, run

    def __len__(self):
        return int(self.counts.sum())

    def __getitem__(self, index):
        return index

    def _traits(self):
        return Traits(order=partial(BlockSampler, self.counts, self.window, self.run))


def order(dataset, batch_size, shard=None, epoch=0, cursor=None, **options):
    return plan_for(dataset, batch_size, shard, shuffle=True, **options).open(7, epoch, cursor)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=6),
    st.none() | st.integers(1, 50),
    st.integers(1, 6),
    st.integers(1, 7),
    st.integers(1, 4),
)
def test_each_sample_comes_once_and_any_step_resumes(counts, window, run, batch_size, world):
    dataset = Sharded(counts, window, run)
    ranks = [order(dataset, batch_size, (rank, world)) for rank in range(world)]
    assert sorted(real_rows(ranks)) == list(range(len(dataset)))
    whole = drain(order(dataset, batch_size, (0, world)))
    step = len(whole) // 2
    assert drain(order(dataset, batch_size, (0, world), 0, ranks[0].cursor(step))) == whole[step:]


def test_each_rank_reads_its_own_shards_a_window_at_a_time():
    dataset = Sharded([100] * 16, 20)
    for rank in range(4):
        indices = np.array(flat(drain(order(dataset, 10, (rank, 4)))))
        assert len(set(indices // 100)) <= 5
        assert all((np.diff(np.sort(window)) > 1).sum() <= 1 for window in indices.reshape(-1, 20))
        assert (np.diff(indices) == 1).mean() < 0.15


def test_runs_stay_together_and_come_from_anywhere():
    batches = np.array(drain(order(Sharded([1000] * 8, None, 4), 32)))
    assert (np.diff(batches.reshape(-1, 4)) == 1).mean() > 0.99
    assert np.mean([len(set(batch // 1000)) for batch in batches]) > 4


def test_drop_last_drops_other_samples_each_epoch():
    dataset = Sharded([109], 5)
    epochs = [flat(drain(order(dataset, 10, epoch=epoch, drop_last=True))) for epoch in range(5)]
    assert len(set(flat(epochs))) == 109


def test_the_order_is_the_same_in_every_release():
    frozen = [23, 24, 7, 8, 5, 6, 13, 14, 9, 10, 11, 12, 2]
    assert flat(drain(order(Sharded([5, 3, 8, 9], 6, 2), 2, (1, 2)))) == frozen
