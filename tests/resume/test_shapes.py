"""Resuming with another batch size, another number of ranks or another `steps_per_epoch`."""

import json
from collections import Counter
from itertools import islice

import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import feedline.paddle
import feedline.torch
from feedline import DataLoader, samplers
from feedline.datasets import MixedDataset, ParquetDataset, TableDataset, TarDataset
from tests.datasets.tables.files import Runs, write_parts
from tests.datasets.tar.shards import write_numbered
from tests.resume.checks import numbers, saved
from tests.support import Calls, StatefulStream, Stream

pytestmark = pytest.mark.filterwarnings("ignore:.*replayed")

N = 61
SIZES = [9, 1, 20, 14, 17]
# Each is a batch size, a world size, and the steps that are made in that shape.
SHAPES = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 4), st.integers(0, 4)), max_size=5)
quick = settings(derandomize=True, deadline=None, max_examples=20)


def run(make, shapes, last, epochs=1, state=None):
    """Each step's samples over all ranks. The job restarts in each shape, from the last rank."""
    steps = []
    for size, world, count in [*shapes, (*last, None)]:
        job = [make(size, (rank, world)) for rank in range(world)]
        for loader in job if state else ():
            loader.load_state_dict(state)
        for _ in range(job[0].epoch, epochs):
            iterators, before = list(map(iter, job)), len(steps)
            for batches in islice(zip(*iterators, strict=True), count):
                rows = zip(job, map(numbers, batches), strict=True)
                steps.append([n for loader, own in rows for n in own[: len(own) - loader.padding]])
            if count is not None and not (count := count - (len(steps) - before)):
                break
        state = saved(job[-1])
        assert len(json.dumps(state)) < 20_000
        for loader in job:
            loader.close()
    return steps


def flat(steps):
    return [number for step in steps for number in step]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    tar = write_numbered(tmp_path_factory.mktemp("tar"), SIZES, size=8)
    packed = write_numbered(tmp_path_factory.mktemp("gz"), SIZES, ".tar.gz", 8, mode="w:gz")
    table = TableDataset(Runs(SIZES))
    return {
        "indexed": (range(N), {"shuffle": True}),
        "mixture": (MixedDataset([range(20), range(20, N)], [20, 41]), {"shuffle": True}),
        "tar": (TarDataset(tar), {"shuffle": True}),
        "tar in windows": (TarDataset(tar, shuffle_window=8), {"shuffle": True}),
        "compressed tar": (TarDataset(packed), {"shuffle": True}),
        "table": (table, {"shuffle": True, "shuffle_buffer": 12}),
        "table in order": (table, {}),
        "parquet": (
            ParquetDataset(write_parts(tmp_path_factory.mktemp("parquet"), SIZES, 7)),
            {"shuffle": True},
        ),
        "a list as the sampler": (range(N), {"sampler": list(range(N))[::-1]}),
        "stream": (Stream(N), {"lanes": 2, "shuffle": True, "shuffle_buffer": 5}),
        "stateful stream": (StatefulStream(N), {"lanes": 2}),
    }


def maker(datasets, kind, **more):
    dataset, options = datasets[kind]
    options = {"seed": 5, "num_workers": 0, **options, **more}
    return lambda size, shard: DataLoader(dataset, size, shard=shard, **options)


BLOCKS = ["tar", "tar in windows", "compressed tar", "table", "table in order", "parquet"]
OURS = ["indexed", "mixture", *BLOCKS]


@pytest.mark.parametrize("kind", [*OURS, "a list as the sampler", "stream", "stateful stream"])
@quick
@given(SHAPES, st.integers(1, 6), st.integers(1, 4))
def test_each_remaining_sample_comes_once_however_often_the_shape_changes(
    datasets, kind, shapes, size, world
):
    samples = flat(run(maker(datasets, kind), shapes, (size, world), epochs=2))
    assert sorted(samples[:N]) == sorted(samples[N:]) == list(range(N))


@pytest.mark.parametrize("kind", OURS)
@quick
@given(SHAPES)
def test_drop_last_drops_less_than_one_step_after_a_change(datasets, kind, shapes):
    samples = flat(run(maker(datasets, kind, drop_last=True), shapes, (2, 2)))
    assert len(set(samples)) == len(samples) > N - 24
    if sum(size * world * steps for size, world, steps in shapes) < N - 24:
        assert len(samples) > N - 4


@pytest.mark.parametrize("kind", ["indexed", "mixture", "a list as the sampler"])
def test_the_same_global_batch_gives_the_same_global_batches(datasets, kind):
    make = maker(datasets, kind)
    assert run(make, [(6, 2, 1), (3, 4, 2), (12, 1, 3)], (4, 3), 2) == run(make, [], (12, 1), 2)


@pytest.mark.parametrize("kind", [kind for kind in OURS if kind != "mixture"])
@quick
@given(SHAPES, st.lists(st.integers(2, 7), min_size=6, max_size=6))
def test_with_steps_per_epoch_no_sample_gets_ahead_of_another(datasets, kind, shapes, limits):
    steps, state = [], None
    for (size, world, count), limit in zip([*shapes, (5, 1, 30)], limits, strict=False):
        make = maker(datasets, kind, steps_per_epoch=limit)
        job = [make(size, (rank, world)) for rank in range(world)]
        for loader in job if state else ():
            loader.load_state_dict(state)
        steppers = [feedline.Stepper(loader) for loader in job]
        steps += [numbers(each.next_batch()) for _ in range(count) for each in steppers]
        state = saved(job[0])
    counts = Counter(flat(steps))
    # A table's ranks each take a whole share of a lap, and so repeat a few rows to even it out.
    repeats = sum(world - 1 for _, world, _ in shapes) * ("table" in kind or kind == "parquet")
    laps = (len(flat(steps)) - 2 * repeats) // N - (kind == "table" or kind == "parquet")
    assert len(counts) == N
    assert min(counts.values()) >= laps
    assert (
        sum(max(0, count - len(flat(steps)) // N - 1) for count in counts.values()) <= repeats + 5
    )


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("limits", [(None, 40), (40, None), (3, 40)])
def test_steps_per_epoch_may_be_added_removed_or_changed(datasets, kind, limits):
    before = maker(datasets, kind, steps_per_epoch=limits[0])(4, None)
    samples = flat(map(numbers, islice(before, 3)))
    after = maker(datasets, kind, steps_per_epoch=limits[1])(7, None)
    after.load_state_dict(saved(before))
    rest = flat(map(numbers, after))
    # With steps_per_epoch, a table's last window takes in the first rows of the next lap.
    extra = 7 + 3 if kind in ("table", "parquet") else 0
    assert set((samples + rest)[: N + extra]) == set(range(N))
    assert len(rest) >= 37 * 7 if limits[1] else len(rest) <= N - 12 + extra


@quick
@given(SHAPES, st.integers(1, 4))
def test_whole_blocks_resume_on_other_ranks(shapes, world):
    def make(_, shard):
        return DataLoader(TableDataset(Runs(SIZES)), None, True, shard=shard, num_workers=0)

    assert sorted(flat(run(make, shapes, (1, world)))) == list(range(N))


def test_batches_get_new_seeds_after_a_change():
    def make(size, shard):
        dataset = Calls(N, lambda _: int(feedline.rng().integers(2**60)))
        return DataLoader(dataset, size, shard=shard, num_workers=0)

    assert len(set(flat(run(make, [(2, 2, 3), (6, 1, 2)], (3, 2))))) == N


STOCK = {
    "torch": lambda keys, size, rank, world: feedline.torch.DataLoader(
        keys, size, sampler=data.DistributedSampler(keys, world, rank)
    ),
    "ours": lambda keys, size, rank, world: feedline.torch.DataLoader(
        keys, batch_sampler=samplers.DistributedBatchSampler(keys, size, world, rank, True)
    ),
    "paddle": lambda keys, size, rank, world: feedline.paddle.DataLoader(
        keys, batch_sampler=paddle.io.DistributedBatchSampler(keys, size, world, rank, True)
    ),
}


@pytest.mark.parametrize("sampler", STOCK)
@quick
@given(SHAPES, st.integers(1, 6), st.integers(1, 4))
def test_the_drop_ins_resume_distributed_samplers_in_another_shape(sampler, shapes, size, world):
    def make(size, shard):
        return STOCK[sampler](list(range(N)), size, *shard)

    samples = flat(run(make, shapes, (size, world)))
    assert set(samples) == set(range(N))
    assert len(samples) <= N + 6  # These loaders can't tell their padding.


@pytest.mark.parametrize("cls", [feedline.torch.DataLoader, feedline.paddle.DataLoader])
def test_a_drop_ins_own_shuffle_resumes_with_another_batch_size(cls):
    def make(size, _):
        return cls(list(range(N)), batch_size=size, shuffle=True)

    assert sorted(flat(run(make, [(4, 1, 3), (7, 1, 2)], (5, 1)))) == list(range(N))


def test_a_table_resumes_a_billion_rows_in_without_decoding_what_it_skips():
    class Counted(Runs):
        decoded = 0

        def read(self, *arguments):
            Counted.decoded += 1
            return super().read(*arguments)

    def make(size, shard, **options):
        table = TableDataset(Counted([20_000] * 100_000))
        options = {"shuffle_buffer": 30_000, "num_workers": 0, **options}
        return DataLoader(table, size, True, shard=shard, **options)

    before = make(1000, (0, 8))
    before._feedline_engine.skip(125_000)
    next(iter(before))
    after, Counted.decoded = make(300, (2, 5)), 0
    after.load_state_dict(saved(before))
    assert len(next(iter(after))["id"]) == 300
    assert 0 < Counted.decoded < 10
    assert len(json.dumps(saved(after))) < 2000
