"""Shards through a loader: workers, shuffles, ranks and resume."""

import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from feedline import DataLoader
from feedline.datasets import ConcatDataset, Subset, TarDataset
from feedline.datasets._storage import compression, spools
from feedline.samplers import RandomSampler
from tests.datasets.tar.shards import labels, numbered, payload, write, write_numbered

LENGTHS = [40, 0, 23, 61, 7]
ORDERS = [{}, {"shuffle_window": 16}, {"shuffle_run": 3}]
ROOT = Path(__file__).parents[3]


def loader(dataset, **options):
    return DataLoader(dataset, 8, shuffle=True, **{"seed": 1, "num_workers": 0, **options})


@pytest.mark.parametrize(("suffix", "mode"), [(".tar", "w"), (".tgz", "w:gz"), (".tzst", "w:zst")])
def test_every_kind_of_worker_gives_the_same_batches(tmp_path, workers, suffix, mode):
    dataset = TarDataset(write_numbered(tmp_path, LENGTHS, suffix, mode=mode))
    expected = labels(loader(dataset))  # which also leaves files open for a fork to inherit
    assert sorted(n for batch in expected for n in batch) == list(range(131))
    assert labels(loader(dataset, **workers)) == expected


def test_undecoded_members_come_through_workers(tmp_path, workers):
    dataset = TarDataset(write_numbered(tmp_path, LENGTHS), decode=False)
    assert dataset[0]["bin"] == payload(0)
    batches = list(DataLoader(dataset, 8, **workers))
    assert [data for batch in batches for data in batch["bin"]] == list(map(payload, range(131)))


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("lengths", [LENGTHS, [131]], ids=["uneven", "one shard"])
def test_ranks_share_the_samples_in_equal_steps_and_resume_exactly(tmp_path, order, lengths):
    write_numbered(tmp_path, lengths)
    seen = []
    for rank in range(3):
        whole = labels(loader(TarDataset(tmp_path, **order), shard=(rank, 3)))
        assert len(whole) == 6
        seen += [number for batch in whole for number in batch]

        first, second = (loader(TarDataset(tmp_path, **order), shard=(rank, 3)) for _ in range(2))
        batches = iter(first)
        head = labels(islice(batches, 2))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert head + labels(second) == whole
    assert (set(seen), len(seen)) == (set(range(131)), 132)


def test_a_window_keeps_reads_close_together(tmp_path):
    write_numbered(tmp_path, [100] * 6)
    for options, most in [({"shuffle_window": 16}, 2), ({}, 6)]:
        batches = labels(loader(TarDataset(tmp_path, **options)))
        assert max(len({number // 100 for number in batch}) for batch in batches) == most


@pytest.mark.filterwarnings("error")
def test_a_window_over_many_compressed_shards_unpacks_each_about_once(tmp_path, monkeypatch):
    dataset = TarDataset(
        write_numbered(tmp_path, [20] * 12, ".tgz", mode="w:gz"), shuffle_window=80
    )
    opened, real = [], compression.Stream
    monkeypatch.setattr(compression, "Stream", lambda *given: opened.append(1) or real(*given))
    monkeypatch.setattr(spools, "_SPOOLED_BYTES", 1)  # as if the shards were large
    assert sum(map(len, labels(loader(dataset)))) == 240
    assert len(opened) <= 15


def test_large_compressed_samples_are_mixed_in_a_shorter_window(tmp_path, monkeypatch):
    write_numbered(tmp_path, [20] * 6, ".tgz", mode="w:gz")
    half_a_shard = (tmp_path / "s-000.tgz").stat().st_size // 2
    monkeypatch.setattr("feedline.datasets._tar.dataset._WINDOW_BYTES", half_a_shard)
    batches = labels(loader(TarDataset(tmp_path)))
    assert max(len({number // 20 for number in batch}) for batch in batches) == 2


def test_an_order_that_keeps_unpacking_shards_again_is_warned_of(tmp_path, monkeypatch):
    dataset = TarDataset(write_numbered(tmp_path, [300] * 4, ".tgz", mode="w:gz"), shuffle_window=9)
    monkeypatch.setattr(spools, "_SPOOLED_BYTES", 1)
    with pytest.warns(RuntimeWarning, match=r"s-00\d\.tgz are being unpacked again") as caught:
        list(
            DataLoader(
                dataset, sampler=RandomSampler(dataset, num_samples=40, seed=1), num_workers=0
            )
        )
    assert len(caught) == 1


@pytest.mark.parametrize("seed", range(5))
def test_subsets_and_joins_keep_reading_shard_by_shard(tmp_path, seed):
    paths = sorted(write_numbered(tmp_path, [40] * 6).iterdir())
    first, second = (TarDataset(part, shuffle_window=8) for part in (paths[:2], paths[2:]))
    chosen = np.random.default_rng(seed).permutation(160)[:120]
    joined = ConcatDataset([first, Subset(second, chosen - 160)])
    whole = [*range(80), *(80 + chosen)]
    for dataset, expected in [(joined, whole), (Subset(joined, range(199, 9, -1)), whole[10:])]:
        batches = labels(loader(dataset, seed=seed))
        numbers = [number for batch in batches for number in batch]
        assert sorted(numbers) == sorted(expected)
        assert np.count_nonzero(np.diff(np.array(numbers) // 40)) < 40  # At random, about 160.


def test_a_small_subset_is_mixed_in_as_wide_a_window_as_the_whole(tmp_path):
    dataset = TarDataset(write_numbered(tmp_path, [400]), shuffle_window=16)
    numbers = np.ravel(labels(loader(Subset(dataset, range(24)))))
    assert np.count_nonzero(np.diff(numbers) == 1) < 12


def test_views_of_mapped_shards_are_never_sent_through_a_process(tmp_path):
    def kinds(**options):
        return DataLoader(TarDataset(tmp_path, **options), 8)._feedline_engine.monitor.choices.kinds

    write_numbered(tmp_path, [3])
    assert (kinds(decode=False), kinds()) == (("inline", "thread"), ("inline", "thread", "process"))


def test_a_checkpoint_follows_moved_shards_but_not_other_samples(tmp_path):
    state = loader(TarDataset(write(tmp_path / "a.tar", numbered(range(9))))).state_dict()
    loader(TarDataset(write(tmp_path / "b.tar", numbered(range(9))))).load_state_dict(state)
    with pytest.raises(ValueError, match="sample_keys"):
        loader(TarDataset(write(tmp_path / "c.tar", numbered(range(1, 10))))).load_state_dict(state)


def test_5000_shards_need_no_more_than_256_descriptors(tmp_path):
    data = write(tmp_path / "0.tar", numbered([3])).read_bytes()[:3584]
    for number in range(1, 5000):
        (tmp_path / f"{number}.tar").write_bytes(data)
    code = """
import resource, sys, feedline
assert "feedline.datasets._tar" not in sys.modules
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
for decode, workers in [(False, 0), (True, 2)]:
    dataset = feedline.datasets.TarDataset(sys.argv[1], decode=decode)
    kept = list(feedline.DataLoader(dataset, 500, shuffle=True, num_workers=workers))
    print(sum(int(label) for batch in kept for label in batch["cls"]))
"""
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT)
    assert output.split() == [b"15000"] * 2
