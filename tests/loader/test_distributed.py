import json
import random
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import DataLoader
from feedline.samplers import DistributedBatchSampler, RandomSampler
from tests.loader import two_ranks
from tests.resume.checks import rows
from tests.support import Stream, lists, on_loopback

JOB = '"$SCRIPT" "$FRAMEWORK" "$FOLDER"'
LAUNCHERS = {
    "torch": f'"$PYTHON" -m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2 {JOB}',
    "paddle": f'"$PYTHON" -m paddle.distributed.launch --host 127.0.0.1 --nproc_per_node 2 {JOB}',
    "jax": f'"$PYTHON" {JOB} 1 & "$PYTHON" {JOB} 0 && wait $!',
}


@pytest.mark.parametrize("framework", LAUNCHERS)
def test_two_real_ranks_train_like_one_process(framework, tmp_path):
    env = {"SCRIPT": two_ranks.__file__, "FRAMEWORK": framework, "FOLDER": str(tmp_path)}
    env["PYTHON"] = sys.executable
    on_loopback("sh", "-ec", LAUNCHERS[framework], env=env, cwd=tmp_path)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    for rank, result in enumerate(results):
        assert result["started"] == [rank, 2]
        assert result["launcher"] == ([0, 1] if framework == "jax" else [rank, 2])
        np.testing.assert_allclose(result["together"], result["alone"], rtol=1e-5)
        np.testing.assert_allclose(np.ravel(result["together"]), [1, -2, 3], atol=0.6)
    epochs = [a + b for a, b in zip(results[0]["seen"], results[1]["seen"], strict=True)]
    orders = {tuple(index for index, _ in epoch) for epoch in epochs}
    assert len(orders) == two_ranks.EPOCHS
    assert all(sorted(order) == list(range(two_ranks.SAMPLES)) for order in orders)
    draws = [draw for epoch in epochs for _, draw in epoch]
    assert len(set(draws)) == len(draws)


class SelfShuffling:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(random.sample(range(self.length), self.length))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from([range, SelfShuffling]),
    st.integers(0, 30),
    st.integers(1, 4),
    st.integers(2, 5),
    st.booleans(),
    st.booleans(),
)
def test_ranks_without_a_seed_share_out_each_sample_once(
    kind, length, batch_size, world, shuffle, drop_last
):
    options = {"drop_last": drop_last, "num_workers": 0}
    ranks = [
        DataLoader(kind(length), batch_size, shuffle, shard=(rank, world), **options)
        for rank in range(world)
    ]
    for _ in range(2):
        samples = rows(ranks)
        assert len(samples) == len(set(samples))
        assert len(samples) == length - drop_last * (length % (batch_size * world))


def test_steps_per_epoch_keeps_ranks_with_unequal_streams_in_step():
    ranks = [DataLoader(SelfShuffling(length), 2, steps_per_epoch=4) for length in (3, 50)]
    assert [len(list(loader)) for loader in ranks] == [4, 4]


@pytest.fixture
def second_of_two_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")


@pytest.mark.usefixtures("second_of_two_ranks")
@pytest.mark.parametrize("dataset", [range(8), Stream(8)])
def test_ranks_that_all_read_the_same_data_get_one_warning(dataset):
    loader = DataLoader(dataset, 2, num_workers=0)
    with pytest.warns(UserWarning, match='one of 2 ranks.*shard="auto"') as caught:
        assert lists(loader) == lists(loader)
    assert len(caught) == 1


@pytest.mark.usefixtures("second_of_two_ranks")
@pytest.mark.filterwarnings("error")
def test_ranks_whose_data_is_divided_get_no_warning():
    divided = [
        {"shard": "auto"},
        {"sampler": range(1, 8, 2)},
        {"batch_sampler": DistributedBatchSampler(range(8), 1)},
    ]
    for options in divided:
        assert len(list(DataLoader(range(8), num_workers=0, **options))) == 4
    assert len(list(DataLoader(range(8), num_workers=0, shard=(0, 1)))) == 8


@pytest.mark.parametrize("length", [10, 20_004])
def test_ranks_share_an_order_that_is_longer_than_the_dataset(length):
    def batches(batch_size, shard):
        sampler = RandomSampler(range(length), num_samples=length + 1, seed=0)
        loader = DataLoader(range(length), batch_size, sampler=sampler, shard=shard, num_workers=0)
        return [batch[: len(batch) - loader.padding].tolist() for batch in loader]

    steps = zip(batches(8, (0, 2)), batches(8, (1, 2)), strict=True)
    assert [first + second for first, second in steps] == batches(16, None)
