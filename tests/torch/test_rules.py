"""What an option does under torch's rules and under feedline's, and how "auto" seeds a batch."""

import functools
import multiprocessing
import os
import signal

import pytest
import torch
from torch.utils import data

from feedline.torch import DataLoader
from tests.drop_ins.cases import plain
from tests.support import Calls, eventually, first_time, lists
from tests.torch.scripts import Noisy, draws, seed_all


@pytest.mark.parametrize("option", [{"seed": 0}, {"shard": (0, 2)}, {"steps_per_epoch": 2}])
def test_a_generator_is_an_error_under_feedlines_rules(option):
    with pytest.raises(ValueError, match="Leave out generator=, and pass seed="):
        DataLoader(range(4), generator=torch.Generator(), **option)


def test_the_batch_samplers_size_counts_only_under_torchs_rules():
    def sizes(loader):
        list(loader)
        loader.batch_sampler.batch_size = 3
        return len(loader), [len(batch) for batch in loader]

    assert sizes(DataLoader(range(6), 2)) == sizes(data.DataLoader(range(6), 2)) == (2, [3, 3])
    assert sizes(DataLoader(range(6), 2, seed=0)) == (3, [2, 2, 2])


OVERLAP = {"num_workers": 1, "persistent_workers": True, "overlap_epochs": True}


@pytest.mark.linux
def test_epochs_overlap_under_feedlines_rules():
    loads = multiprocessing.Value("i")

    def load(index):
        loads.value += 1
        return index

    with DataLoader(Calls(4, load), seed=0, **OVERLAP) as loader:
        list(loader)
        assert eventually(lambda: loads.value > 4)


@pytest.mark.linux
def test_epochs_dont_overlap_under_torchs_rules():
    epoch = multiprocessing.Value("i")
    with DataLoader(Calls(4, lambda _: epoch.value), **OVERLAP) as loader:
        for epoch.value in range(20):
            assert lists(loader) == [[epoch.value]] * 4


def seed_worker(seed, log, _):
    seed_all(seed)
    log.touch()


@pytest.mark.parametrize(("workers", "is_replaced"), [("auto", True), (1, False)])
def test_only_auto_replaces_the_seed_of_worker_init_fn(workers, is_replaced, tmp_path):
    def run(seed):
        seed_all()
        init = functools.partial(seed_worker, seed, log := tmp_path / str(seed))
        batches = plain(list(DataLoader(Noisy(8), 4, num_workers=workers, worker_init_fn=init)))
        assert log.exists()
        return batches

    assert (run(1) == run(2)) == is_replaced


def dies_once(flag, index):
    if index == 9 and first_time(flag):
        os.kill(os.getpid(), signal.SIGKILL)
    return index, torch.tensor(draws())


@pytest.mark.posix
@pytest.mark.parametrize(("workers", "is_same"), [("auto", True), (1, False)])
def test_only_auto_keeps_the_augmentation_after_a_worker_dies(workers, is_same, tmp_path):
    def run():
        seed_all()
        dataset = Calls(16, functools.partial(dies_once, tmp_path / "died"))
        loader = DataLoader(dataset, 4, num_workers=workers, worker_mode="process")
        return [plain(column) for column in zip(*loader, strict=True)]

    with pytest.warns(RuntimeWarning, match="was replaced"):
        order, augmentation = run()
    undisturbed = run()
    assert order == undisturbed[0]
    assert (augmentation == undisturbed[1]) == is_same
