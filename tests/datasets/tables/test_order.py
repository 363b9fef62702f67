import json
import os
import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline
from feedline import DataLoader
from feedline._autotune.measures import TaskTiming
from feedline._sources.tables.source import TaskSizer
from feedline.datasets import MixedDataset, ParquetDataset, TableDataset
from feedline.datasets._traits import traits
from tests.datasets.tables.files import Runs, flat, ids, load, write_parts

SIZES = st.lists(st.integers(0, 23), min_size=1, max_size=7)
quick = settings(max_examples=40, deadline=None, derandomize=True)


@quick
@given(SIZES, st.none() | st.integers(1, 9), st.integers(1, 4), st.integers(0, 30), st.booleans())
def test_ranks_take_equal_steps_and_each_row_once(sizes, batch_size, world, buffer, drop_last):
    dataset, drop_last = TableDataset(Runs(sizes)), drop_last and batch_size is not None
    options = {"shuffle": buffer > 0, "shuffle_buffer": buffer or None, "drop_last": drop_last}
    real, shapes = [], set()
    for rank in range(world):
        loader = DataLoader(dataset, batch_size, shard=(rank, world), num_workers=0, **options)
        lengths = []
        for batch in loader:
            lengths.append(len(batch["id"]))
            real += batch["id"][: lengths[-1] - loader.padding].tolist()
        assert len(lengths) == len(loader)
        assert batch_size is None or set(lengths[: None if drop_last else -1]) <= {batch_size}
        shapes.add(tuple(lengths) if batch_size else len(lengths))
    assert len(shapes) == 1
    total = sum(sizes)
    assert len(real) == len(set(real)) == total - (total % (batch_size * world) if drop_last else 0)
    assert buffer or not batch_size or real == list(range(len(real)))


@quick
@given(
    SIZES, st.none() | st.integers(1, 9), st.booleans(), st.none() | st.integers(1, 9), st.data()
)
def test_resuming_gives_the_rest_and_the_next_epoch(sizes, batch_size, shuffle, steps, data):
    def make():
        options = {"shuffle_buffer": 20 if shuffle else None, "steps_per_epoch": steps}
        dataset = TableDataset(Runs([*sizes, 1]))
        return DataLoader(dataset, batch_size, shuffle, num_workers=0, shard=(1, 2), **options)

    whole, first, second = make(), make(), make()
    expected, batches = ids(whole) + ids(whole), iter(first)
    had = [next(batches) for _ in range(data.draw(st.integers(0, len(first))))]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert ids(had) + ids(second) + ids(second) == expected


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_do_not_depend_on_the_workers(tmp_path, shuffle):
    def jitter(batch):
        return {**batch, "noise": np.random.random(), "own": feedline.rng().random()}

    dataset = ParquetDataset(write_parts(tmp_path, [37, 5, 160]), transform=jitter)
    options = {"shuffle": shuffle, "shuffle_buffer": 40 if shuffle else None}
    expected = load(dataset, 7, **options)
    assert len({batch["noise"] for batch in expected}) == len(expected) == 29
    for workers in (1, 3, "auto"):
        np.testing.assert_equal(load(dataset, 7, **options, num_workers=workers), expected)
    assert ids(load(dataset, 7, **options, num_workers=2, worker_mode="thread")) == ids(expected)


def test_shuffling_mixes_blocks_within_a_bounded_window_anew_each_epoch():
    dataset = TableDataset(Runs([100] * 20))
    loader = DataLoader(dataset, 50, True, shuffle_buffer=400, seed=1, num_workers=0)
    first, second = ids(loader), ids(loader)
    assert {len({row // 100 for row in batch}) for batch in first} == {4}
    assert {row // 100 for row in first[0]} != {row // 100 for row in second[0]}


def test_drop_last_drops_other_rows_each_epoch_even_from_one_block():
    loader = DataLoader(TableDataset(Runs([25])), 10, True, drop_last=True, seed=0, num_workers=0)
    assert len({row for _ in range(6) for row in flat(loader)}) == 25


def test_steps_per_epoch_goes_on_through_the_data_in_full_batches():
    loader = DataLoader(TableDataset(Runs([3, 4])), 4, steps_per_epoch=3, num_workers=0)
    assert flat(loader) + flat(loader) == [row % 7 for row in range(24)]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_block_is_decoded_about_once(shuffle, workers):
    adapter = Runs([300] * 12)
    options = {"shuffle": shuffle, "shuffle_buffer": 600 if shuffle else None}
    batches = load(TableDataset(adapter), 7, num_workers=workers, worker_mode="thread", **options)
    assert sorted(flat(batches)) == list(range(3600))
    assert 3600 <= sum(adapter.asked) <= 3600 + 6 * 7


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_limit_is_global_and_keeps_all_workers_busy(shuffle):
    dataset = TableDataset(Runs([50, 50]), limit=9, transform=lambda b: {**b, "pid": os.getpid()})
    batches = load(dataset, 2, shuffle=shuffle, num_workers=2)
    assert len(dataset) == 9
    assert sorted(flat(batches)) == list(range(9))
    assert len({batch["pid"] for batch in batches}) == 2
    ranks = [flat(load(dataset, 3, shuffle=shuffle, shard=(rank, 3))) for rank in range(3)]
    assert sorted(np.ravel(ranks)) == list(range(9))


def test_costly_windows_are_shared_out_in_tasks_of_bounded_size():
    def size(decoding, making, nbytes):
        sizer = TaskSizer(costly=True)
        sizer.observe(TaskTiming(1, 1, nbytes, decoding + making, 0, 0, decoding, 0, 0, None, 0))
        return sizer.size(window=500, epoch=10_000, workers=4)

    assert size(0.1, 0.001, 1000) == 500
    assert size(0.1, 0.001, 32 << 20) == 8
    assert size(0.125, 0.25, 1000) == 5


def test_a_killed_worker_changes_nothing(tmp_path):
    def die_once(batch):
        if 77 in batch["id"] and feedline.get_worker_info() and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    dataset = TableDataset(Runs([30] * 6), transform=die_once)
    with pytest.warns(RuntimeWarning, match="was replaced"):
        batches = load(dataset, 7, shuffle=True, shuffle_buffer=60, num_workers=2)
    assert ids(batches) == ids(load(dataset, 7, shuffle=True, shuffle_buffer=60))


@pytest.mark.filterwarnings("ignore:Worker")
def test_a_block_that_always_kills_is_an_error():
    class Deadly(Runs):
        def head(self, split, columns, rows):
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match=r"workers in a row died.*split 0"):
        load(TableDataset(Deadly([500])), 2, num_workers=1, worker_mode="process")


def test_leaving_the_loop_stops_the_reader_in_mid_split():
    started, closed = threading.Event(), threading.Event()

    class Slow(Runs):
        def head(self, split, columns, rows):
            try:
                for chunk in super().head(split, columns, rows):
                    started.set()
                    time.sleep(0.01)
                    yield chunk
            finally:
                closed.set()

    dataset = TableDataset(Slow([300_000]))  # It would take longer than the test may.
    with DataLoader(dataset, 4, num_workers=1, worker_mode="thread") as loader:
        batches = iter(loader)
        assert started.wait(30)
        del batches
    assert closed.wait(30)


def test_a_checkpoint_for_other_data_is_refused():
    state = DataLoader(TableDataset(Runs([5, 7])), 2).state_dict()
    with pytest.raises(ValueError, match="block_lengths"):
        DataLoader(TableDataset(Runs([7, 5])), 2).load_state_dict(state)


def test_a_checkpoint_brings_its_window_size():
    dataset = TableDataset(Runs([10] * 9))
    first = DataLoader(dataset, 4, True, shuffle_buffer=20, num_workers=0)
    second = DataLoader(dataset, 4, True, num_workers=0)
    second.load_state_dict(first.state_dict())
    assert ids(second) == ids(first)


@pytest.mark.parametrize("sizes", [[3, 4, 2, 5], [14]])
def test_the_lanes_of_a_mixture_share_out_a_tables_rows(sizes):
    rows = TableDataset(Runs(sizes), batch_format="row")
    weighted = DataLoader(MixedDataset([rows, [{"id": -1}] * 2], [1, 1], length=40), lanes=2)
    assert sum(batch["id"][0] >= 0 for batch in weighted) == 20
    loader = DataLoader(MixedDataset([rows], [1]), 3, lanes=2, num_workers=0)
    assert sorted(number for batch in loader for number in batch["id"]) == list(range(14))


def test_a_mixture_is_not_forked_if_one_of_its_tables_cannot_be():
    (adapter := Runs([2])).fork_safe = False
    mixtures = (MixedDataset([TableDataset(a), [1]], [1, 1]) for a in (adapter, Runs([2])))
    assert [traits(mixture).fork_safe for mixture in mixtures] == [False, True]


def test_indexing_a_table_says_how_to_read_it():
    with pytest.raises(TypeError, match="give it to one of feedline's loaders"):
        TableDataset(Runs([9]))[0]


def test_a_table_of_many_windows_starts_on_workers_and_a_small_one_inline():
    modes = [DataLoader(TableDataset(Runs([n])), 8).report().to_dict() for n in (9, 1 << 24)]
    assert [mode["worker_mode"] for mode in modes] == ["inline", "process"]
