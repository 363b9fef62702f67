"""What the loop changes in a dataset or a sampler shows in the batches that follow."""

import itertools
import multiprocessing
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline.torch
from feedline import DataLoader
from feedline.datasets import ArrayDataset, ConcatDataset
from feedline.samplers import SubsetRandomSampler
from tests.exact.datasets import InPlaceSampler
from tests.support import Calls, eventually, lists, output_of


@pytest.mark.parametrize("kind", [DataLoader, feedline.torch.DataLoader])
def test_without_workers_a_batch_is_read_when_it_is_asked_for(kind):
    labels = data.TensorDataset(torch.zeros(8000))
    for step, (batch,) in enumerate(kind(data.Subset(labels, range(8000)), 4, num_workers=0)):
        assert batch[0] == step
        if step % 2:
            labels.tensors[0].add_(1)
        else:
            labels.tensors = (labels.tensors[0] + 1,)


def test_a_wrapper_does_not_inherit_thread_safety_through_getattr():
    class Wrapper(Calls):
        def __getattr__(self, name):
            return getattr(ArrayDataset([0]), name)

    dataset = Wrapper(4, lambda _: threading.current_thread().name)
    del dataset.thread_safe
    assert set(DataLoader(dataset, None, num_workers=2)) == {"MainThread"}


@pytest.mark.parametrize("persistent", [False, True])
def test_loading_leaves_the_trainer_when_a_part_begins_to_draw(persistent):
    def run(workers):
        dataset = ConcatDataset([np.zeros(8)])
        loader = DataLoader(dataset, 2, seed=0, num_workers=workers, persistent_workers=persistent)
        list(loader)
        dataset.datasets[0] = Calls(8, lambda _: np.random.rand())
        return lists(loader), loader.report().num_workers > 0

    assert run("auto") == (run(0)[0], True)


def test_torchs_draws_are_kept_when_a_part_begins_to_draw():
    def run(kind):
        torch.manual_seed(0)
        loader = kind(dataset := data.ConcatDataset([[0.0] * 40]), 2, num_workers=2)
        list(loader)
        dataset.datasets[0] = Calls(40, lambda _: torch.rand(1).item())
        return lists(loader)

    assert run(feedline.torch.DataLoader) == run(data.DataLoader)


@pytest.mark.linux
def test_persistent_workers_see_a_change_made_between_epochs():
    level = multiprocessing.Value("i")
    loader = DataLoader(Calls(4, lambda _: level.value), num_workers=2, persistent_workers=True)
    for _ in loader:
        time.sleep(0.02)
    level.value = 1
    assert lists(loader) == [[1]] * 4


@pytest.mark.linux
def test_overlapping_epochs_load_ahead_and_still_follow_the_sampler():
    loads, sampler = multiprocessing.Value("i"), SubsetRandomSampler(range(4))

    def load(index):
        loads.value += 1
        return index

    options = {"num_workers": 1, "persistent_workers": True, "overlap_epochs": True}
    with DataLoader(Calls(8, load), sampler=sampler, **options) as loader:
        list(loader)
        assert eventually(lambda: loads.value > 4)
        sampler.indices = np.arange(4, 8)
        assert sorted(lists(loader)) == [[4], [5], [6], [7]]
    with pytest.raises(ValueError, match="overlap_epochs needs persistent_workers"):
        DataLoader(range(4), overlap_epochs=True)


class Drawing:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return (int(self.rng.integers(1000)) for _ in range(200))


@pytest.mark.parametrize("make", [Drawing, itertools.count])
def test_the_pass_after_a_break_is_what_it_would_be_without_prefetching(make):
    sampler = make()
    expected = [list(itertools.islice(sampler, 4)) for _ in range(3)]
    loader = DataLoader(range(1000), 4, sampler=make(), num_workers=2)
    assert [next(iter(loader)).tolist() for _ in range(3)] == expected


def test_a_generator_that_the_loop_shares_is_never_put_back():
    loader, seen = DataLoader(range(1000), 4, sampler=(sampler := Drawing()), num_workers=1), []
    for _ in range(3):
        seen += [sampler.rng.random() for _ in itertools.islice(loader, 1)]
    assert len(set(seen)) == 3


def test_a_sampler_that_goes_on_after_a_break_gets_a_warning():
    class Counting:
        at = 0

        def __iter__(self):
            while self.at < 98:
                self.at += 1
                yield self.at

    with pytest.warns(UserWarning, match="Counting changes as it is read"):
        next(iter(DataLoader(range(99), sampler=Counting(), num_workers=2)))


class Private:
    _epoch = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        return iter([self._epoch] * 2)


class Derived(Private):
    def set_epoch(self, epoch):
        self.keys = [epoch + 0] * 2

    def __iter__(self):
        return iter(self.keys)


class Wrapping:
    def __init__(self):
        self.inner = Private()

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize(
    ("kind", "told", "expected"),
    [
        (Private, [None] * 3, [0, 1, 2]),
        (Private, [10, 11, 11], [10, 11, 11]),
        (Private, [0, 0, 0], [0, 0, 0]),
        (Private, [None, 7, 3], [0, 7, 3]),
        (Derived, [None] * 3, [0, 1, 2]),
        (Derived, [10, 11, 5], [10, 11, 5]),
        (Derived, [0, 0, 1], [0, 0, 1]),
        (Wrapping, [5, 6, 6], [5, 6, 6]),
        (Wrapping, [None] * 3, [0, 1, 2]),
    ],
)
def test_an_epoch_that_the_user_set_on_a_sampler_stands(kind, told, expected):
    loader, seen = DataLoader(range(20), 2, sampler=(sampler := kind())), []
    sampler.limit = 6  # This is no call of set_epoch.
    for epoch in told:
        if epoch is not None:
            sampler.set_epoch(epoch)
        seen.append(lists(loader)[0][0])
        sampler.weights = np.random.rand(2)
    assert seen == expected


@pytest.mark.parametrize("kind", [Private, Derived, Wrapping])
def test_a_samplers_epoch_stands_when_each_epoch_has_a_new_loader(kind):
    sampler = kind()
    for epoch in np.arange(3):
        sampler.set_epoch(epoch)
        assert lists(DataLoader(range(20), 2, sampler=sampler)) == [[epoch] * 2]


def test_an_epoch_that_was_set_before_the_loader_was_made_stands():
    (sampler := Private()).set_epoch(10)
    assert lists(DataLoader(range(20), 2, sampler=sampler)) == [[10, 10]]


@pytest.mark.filterwarnings("ignore:.*replayed")
@pytest.mark.parametrize("taken", [0, 2])
def test_a_sampler_that_shuffles_in_place_resumes_twice(taken):
    def build(state=None):
        loader = DataLoader(range(12), 3, sampler=InPlaceSampler(), seed=0, num_workers=1)
        if state:
            loader.load_state_dict(state)
        return loader

    loader = build()
    list(loader), next(iter(loader)), list(loader)
    rest = iter(loader) if taken else loader
    for _ in range(taken):
        next(rest)
    resumed = build(loader.state_dict())
    assert lists(resumed) == lists(rest)
    assert lists(build(resumed.state_dict())) == lists(loader)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_shared_tensors_stay_shared_in_fresh_interpreters(strategy):
    source = f"""
        import torch
        from feedline.torch import DataLoader
        from tests.support import Calls

        if "{strategy}" in torch.multiprocessing.get_all_sharing_strategies():
            torch.multiprocessing.set_sharing_strategy("{strategy}")
        level = torch.zeros(2, 3).share_memory_()[:, 1]
        options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
        loader = DataLoader(Calls(2, lambda index: int(level[index])), **options)
        for epoch in range(3):
            level += 1
            print(*map(int, loader), end=" ")
    """
    assert output_of(source).split() == list("112233")


@pytest.mark.linux
def test_settings_in_a_module_outlast_the_start_of_jax_with_one_warning():
    source = """
        import warnings
        import feedline.jax
        from tests import support

        support.Calls.__getitem__ = lambda self, index: 7
        loader = feedline.jax.DataLoader(support.Calls(1), num_workers=1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print([int(batch[0]) for _ in range(3) for batch in loader])
        print(sum("imported modules" in str(warning.message) for warning in caught))
    """
    assert output_of(source).splitlines() == ["[7, 7, 7]", "1"]
