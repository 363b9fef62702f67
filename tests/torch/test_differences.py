"""The manual's list of differences from torch's loader, with torch's side where that is safe."""

import functools
import multiprocessing
import os
import sys
import traceback
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

from feedline.torch import DataLoader
from tests.support import Calls, eventually, lists
from tests.torch.scripts import seed_all

PERSISTENT = {"num_workers": 1, "persistent_workers": True}


def raises_at_two(kind, index):
    if index == 2:
        raise kind("unreadable")
    return index


def test_an_exception_names_the_sample_and_has_the_workers_traceback_as_its_cause():
    dataset = Calls(4, functools.partial(raises_at_two, OSError))
    theirs = iter(data.DataLoader(dataset, num_workers=1))
    with pytest.raises(OSError, match="in raises_at_two"):
        list(theirs)
    list(theirs)  # This ends its worker.
    with pytest.raises(OSError, match="unreadable") as ours:
        list(DataLoader(dataset, num_workers=1))
    assert "sample 2" in str(ours.value)
    assert "raises_at_two" not in str(ours.value)
    assert "in raises_at_two" in "".join(traceback.format_exception(ours.value.__cause__))


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_from_a_sample_is_an_error(workers):
    dataset = Calls(4, functools.partial(raises_at_two, StopIteration))
    assert lists(data.DataLoader(dataset)) == [[0], [1]]
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(dataset, num_workers=workers))


def test_a_timeout_is_both_kinds_of_error_and_ends_the_pass(tmp_path):
    stuck = Calls(4, lambda _: eventually((tmp_path / "never").exists))
    batches = iter(DataLoader(stuck, num_workers=1, timeout=0.05))
    with pytest.raises(RuntimeError, match="timed out") as caught:
        next(batches)
    assert isinstance(caught.value, TimeoutError)
    with pytest.raises(RuntimeError, match="closed or interrupted"):
        next(batches)


class Understated(data.IterableDataset):
    starts = 0

    def __len__(self):
        return 2

    def __iter__(self):
        self.starts += 1
        return iter(range(4))


def test_a_stream_may_be_longer_than_its_length_without_a_warning():
    theirs, ours = data.DataLoader(Understated()), DataLoader(Understated())
    assert len(theirs) == len(ours) == 2
    with pytest.warns(UserWarning, match="was reported to be 2"):
        expected = lists(theirs)
    with warnings.catch_warnings(action="error"):
        assert lists(ours) == expected == [[0], [1], [2], [3]]


def test_a_stream_is_started_by_the_first_next():
    iter(data.DataLoader(theirs := Understated()))
    batches = iter(DataLoader(ours := Understated()))
    assert (theirs.starts, ours.starts) == (1, 0)
    next(batches)
    assert ours.starts == 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("width", [2, 100_000])
def test_a_batch_is_not_shared_and_cannot_grow(workers, width):
    rows = [torch.ones(width)] * 2
    (theirs,), (ours,) = (
        cls(rows, 2, num_workers=workers) for cls in (data.DataLoader, DataLoader)
    )
    assert (theirs.is_shared(), ours.is_shared()) == (bool(workers), False)
    if not workers:
        theirs.resize_(3, width)
    with pytest.raises(RuntimeError, match="not resizable"):
        ours.resize_(3, width)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_collation_gives_contiguous_tensors(workers):
    image = torch.arange(24.0).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last)
    sample = image, image[0], image[0].numpy(), np.asfortranarray(image[0, 0])
    (batch,) = DataLoader([sample] * 2, 2, num_workers=workers)
    assert [field.is_contiguous() for field in batch] == [True] * 4
    assert all(map(torch.equal, batch, data.default_collate([sample] * 2)))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_collation_stacks_sparse_tensors(workers):
    rows = [torch.eye(2).to_sparse(), torch.ones(2, 2).to_sparse()]
    with pytest.raises(RuntimeError, match="sparse"):
        list(data.DataLoader(rows, 2))
    (batch,) = DataLoader(rows, 2, num_workers=workers)
    assert batch.is_sparse
    assert torch.equal(batch.to_dense(), torch.stack(rows).to_dense())


@pytest.mark.linux
def test_opencv_has_one_thread_in_a_worker():
    import cv2

    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        assert lists(DataLoader(Calls(1, lambda _: cv2.getNumThreads()), num_workers=1)) == [[1]]
        assert cv2.getNumThreads() == 3
    finally:
        cv2.setNumThreads(before)


@pytest.mark.posix
def test_forkserver_gives_a_fresh_interpreter_and_takes_a_lambda():
    dataset = Calls(1, lambda _: ("pytest" in sys.modules, os.getppid()))
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="forkserver")
    assert list(loader) == [[False, os.getpid()]]


@pytest.mark.posix
@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_a_fresh_interpreter_cannot_be_sent_a_lock(context):
    dataset = Calls(1)
    dataset.lock = multiprocessing.Lock()
    with pytest.raises(TypeError, match=r"Cannot send dataset\.lock"):
        list(DataLoader(dataset, num_workers=1, multiprocessing_context=context))


def test_a_second_iter_closes_the_first_iterator_of_persistent_workers():
    theirs = data.DataLoader(range(3), **PERSISTENT)
    assert iter(theirs) is iter(theirs)
    with DataLoader(range(3), **PERSISTENT) as ours:
        next(first := iter(ours))
        second = iter(ours)
        with pytest.raises(RuntimeError, match="closed or interrupted"):
            next(first)
        assert lists(second) == [[0], [1], [2]]


def draw(_):
    return torch.rand(()).item()


def test_a_datapipes_persistent_workers_restart_with_their_first_seeds():
    def two_epochs(loader_class):
        seed_all()
        pipe = data.datapipes.iter.IterableWrapper([0]).map(draw)
        loader = loader_class(pipe, None, **PERSISTENT)
        return [*loader, *loader]

    theirs, ours = two_epochs(data.DataLoader), two_epochs(DataLoader)
    assert ours[0] == ours[1] == theirs[0] != theirs[1]


def test_a_changed_attribute_applies_and_restarts_persistent_workers():
    def three_epochs(loader_class):
        loader = loader_class([0], collate_fn=lambda _: ("old", os.getpid()), **PERSISTENT)
        seen = [*loader, *loader]
        loader.collate_fn = lambda _: ("new", os.getpid())
        seen += loader
        return [(name, process == seen[0][1]) for name, process in seen]

    assert three_epochs(data.DataLoader) == [("old", True)] * 3
    assert three_epochs(DataLoader) == [("old", True), ("old", True), ("new", False)]


def test_torchs_profiler_shows_no_range_for_the_loader():
    def has_range(loader_class):
        with torch.autograd.profiler.profile() as profile:
            list(loader_class(range(2)))
        return any("enumerate(DataLoader)" in event.name for event in profile.function_events)

    assert (has_range(data.DataLoader), has_range(DataLoader)) == (True, False)


def test_overriding_private_names_does_nothing():
    def batches(base):
        class Mine(base):
            def _get_iterator(self):
                return iter([torch.tensor([-1])])

        return lists(Mine(range(2)))

    assert (batches(data.DataLoader), batches(DataLoader)) == ([[-1]], [[0], [1]])
    with DataLoader(range(2), **PERSISTENT) as loader:
        loader._iterator = mine = iter([])
        assert lists(loader) == [[0], [1]]
        assert loader._iterator is mine
