"""Datasets that keep a state of their own, as they are written for torchdata's loader."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline
from feedline.datasets import MappedDataset, MixedDataset, Subset
from feedline.torch import DataLoader
from tests.resume import trainers
from tests.resume.checks import check_every_step, saved
from tests.support import lists

pytestmark = pytest.mark.filterwarnings("ignore:.*replayed", "ignore:This DataLoader will create")


def share():
    """The lanes differ in length, so that one ends before the other."""
    info = data.get_worker_info()
    return range(info.id * 100, info.id * 100 + 2 + 3 * info.id) if info else range(5)


class Counts(data.IterableDataset):
    at = epoch = 0

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.at, self.epoch = state["at"], state["epoch"]


class Resets(Counts):
    def __iter__(self):
        self.at, self.epoch = 0, self.epoch + 1
        return self

    def __next__(self):
        if self.at == len(share()):
            raise StopIteration
        self.at += 1
        return share()[self.at - 1] + 10 * self.epoch


class CountsEpochs(Counts):
    def __iter__(self):
        while self.at < len(share()):
            self.at += 1
            yield share()[self.at - 1] + 10 * self.epoch
        self.at, self.epoch = 0, self.epoch + 1


class UsesAnOffsetOnce(data.IterableDataset):
    offset = 0

    def __iter__(self):
        start, self.offset = self.offset, 0
        for self.reached, key in enumerate(share()[start:], start + 1):
            yield key

    def state_dict(self):
        return {"offset": self.reached}

    def load_state_dict(self, state):
        self.offset = state["offset"]


class HasAStatefulIterator(data.IterableDataset):
    def __iter__(self):
        return iter(Resets())


class HoldsAGenerator(data.IterableDataset):
    def __init__(self):
        self.random = random.Random(3)

    def __iter__(self):
        return iter(self.random.sample(share(), len(share())))


class Shuffles(data.IterableDataset):
    def __iter__(self):
        return (key + int(torch.randint(10**6, ())) for key in share())


def hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"id": range(6)}).to_iterable_dataset(num_shards=2)


STREAMS = [Resets, CountsEpochs, UsesAnOffsetOnce, HasAStatefulIterator, HoldsAGenerator]
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def seeded(make, size=2, **options):
    return lambda: DataLoader(make(), size, generator=torch.Generator().manual_seed(4), **options)


@pytest.mark.filterwarnings("ignore:.*random generator")
@pytest.mark.parametrize("stream", [*STREAMS, hugging_face])
@pytest.mark.parametrize("size", [1, 2])
def test_without_workers_a_stream_goes_on_as_it_would_have(stream, size, tmp_path):
    check_every_step(trainers.plain_loop, seeded(stream, size), tmp_path)


@pytest.mark.filterwarnings("ignore:.*random generator")
@pytest.mark.parametrize("stream", [*STREAMS, Shuffles])
def test_persistent_workers_streams_go_on_as_they_would_have(stream, tmp_path):
    check_every_step(trainers.plain_loop, seeded(stream, **PERSISTENT), tmp_path)


@pytest.mark.parametrize("stream", [Resets, HasAStatefulIterator])
@pytest.mark.parametrize("wrap", ["bare", "mapped", "mixed"])
def test_a_stream_that_iter_resets_resumes_under_feedlines_rules(stream, wrap, tmp_path):
    wrappers = {
        "bare": stream,
        "mapped": lambda: MappedDataset(stream(), abs),
        "mixed": lambda: MixedDataset([stream(), range(3)], [2, 1]),
    }

    def build():
        return feedline.DataLoader(wrappers[wrap](), 2, num_workers=0, seed=0)

    check_every_step(trainers.plain_loop, build, tmp_path)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("stream", [CountsEpochs, UsesAnOffsetOnce])
@pytest.mark.parametrize("limit", [None, 2])
def test_a_streams_state_carries_over_under_lightning(stream, limit, tmp_path):
    def train(*arguments):
        return trainers.under_lightning(*arguments, limit_train_batches=limit)

    check_every_step(train, seeded(stream, 1), tmp_path)


def test_without_workers_a_stream_that_shuffles_from_a_global_generator_is_replayed_alike():
    class Permuted(data.IterableDataset):
        def __iter__(self):
            return iter(torch.randperm(12).tolist())

    seen, state = [], None
    for steps in (2, 1, None):
        loader = DataLoader(Permuted(), 2)
        if state:
            loader.load_state_dict(state)
        before = torch.get_rng_state()
        seen += [key for batch in lists(islice(loader, steps)) for key in batch]
        assert not state or torch.equal(torch.get_rng_state(), before)
        state = saved(loader)
    assert sorted(seen) == list(range(12))


def test_workers_that_were_left_early_dont_repeat_their_first_epoch():
    before, after = (seeded(Shuffles, **PERSISTENT)() for _ in range(2))
    first = lists(islice(before, 2))
    after.load_state_dict(saved(before))
    after.set_epoch(1)
    assert lists(islice(after, 2)) != first


class Augmented:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return int(self.generator.integers(1000))


@pytest.mark.parametrize("wrap", ["mixed", "mapped"])
def test_generators_beside_a_stateful_stream_go_on_from_the_checkpoint(wrap, tmp_path):
    def build():
        dataset = MixedDataset([CountsEpochs(), Augmented()], [1, 1], length=8)
        if wrap == "mapped":
            dataset = MappedDataset(CountsEpochs(), Augmented().__getitem__)
        return feedline.DataLoader(dataset, 2, seed=0, num_workers=0)

    check_every_step(trainers.plain_loop, build, tmp_path)


class CountsReads(data.Dataset):
    reads = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.reads += 1
        return 100 * self.reads + index

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, PERSISTENT])
def test_an_indexed_datasets_state_is_restored_in_each_worker(workers, tmp_path):
    check_every_step(trainers.plain_loop, seeded(CountsReads, shuffle=True, **workers), tmp_path)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_indexed_datasets_state_is_restored_inside_our_wrappers(workers, tmp_path):
    def build():
        return feedline.DataLoader(Subset(CountsReads(), range(5)), 2, num_workers=workers)

    check_every_step(trainers.plain_loop, build, tmp_path)


def test_states_of_other_workers_are_warned_of():
    before = DataLoader(CountsReads(), 2, num_workers=2)
    next(iter(before))
    with pytest.warns(UserWarning, match="Pass num_workers=2 to restore"):
        DataLoader(CountsReads(), 2, num_workers=1).load_state_dict(before.state_dict())


def test_a_state_that_json_cant_hold_is_left_out_with_a_warning():
    dataset = CountsReads()
    dataset.state_dict = lambda: {"file": object()}
    with pytest.warns(UserWarning, match="leaves out the dataset's state"):
        feedline.DataLoader(dataset).state_dict()
