"""Errors after which a pass can't go on must never look like its end."""

import asyncio
import itertools

import pytest

from feedline import DataLoader, get_worker_info
from tests.loader.test_errors import failing
from tests.support import Calls, Stream, lists


class Made:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


class Wrapping:
    def __init__(self, inner):
        self.inner = inner

    def __next__(self):
        return next(self.inner)


def generator():
    yield from map(failing({2}, OSError), range(9))


@pytest.mark.parametrize(
    "make",
    [
        lambda: map(int, generator()),
        lambda: itertools.islice(generator(), 8),
        lambda: itertools.islice(map(failing({2}, OSError), range(9)), 8),
        lambda: itertools.chain(generator(), range(3)),
        lambda: Wrapping(generator()),
    ],
)
def test_skipping_never_shortens_a_stream(make):
    with pytest.raises(OSError, match="sample 2 of lane 0"):
        list(DataLoader(Made(make), 2, on_error="skip", num_workers=0))


def sampler():
    yield from (0, 1)
    raise OSError


@pytest.mark.parametrize("source", ["stream", "sampler"])
def test_a_pass_that_cannot_go_on_does_not_look_complete(workers, source):
    if source == "stream":
        loader = DataLoader(Made(generator), 2, **workers)
    else:
        loader = DataLoader(Calls(9), 2, sampler=Made(sampler), **workers)
    batches = iter(loader)
    next(batches)
    before = loader.state_dict()
    with pytest.raises(OSError, match=r"lane 0|sampler"):
        next(batches)
    with pytest.raises(RuntimeError, match="before its epoch ended"):
        next(batches)
    assert loader.state_dict() == before


@pytest.mark.parametrize("culprit", ["worker_init_fn", "set_epoch"])
def test_a_worker_that_could_not_be_set_up_loads_nothing(culprit, tmp_path):
    def fail(_):
        if get_worker_info() is not None:
            raise OSError

    dataset = Calls(400, lambda _: (tmp_path / "loaded").touch() or 0)
    dataset.set_epoch = fail if culprit == "set_epoch" else int
    init = fail if culprit == "worker_init_fn" else None
    loader = DataLoader(dataset, num_workers=1, worker_init_fn=init, persistent_workers=True)
    if culprit == "set_epoch":  # Only a worker from an earlier epoch has to be told.
        list(loader)
        (tmp_path / "loaded").unlink()
    tuner = loader._feedline_engine.monitor.tuner
    tuner.begin_epoch = lambda *_: None
    tuner.settings = tuner.settings._replace(group=8)
    batches = iter(loader)
    with pytest.raises(OSError, match=culprit):
        next(batches)
    with pytest.raises(RuntimeError, match="before its epoch ended"):
        next(batches)
    assert not (tmp_path / "loaded").exists()


class Panic(BaseException):
    pass


@pytest.mark.parametrize("kind", [Panic, asyncio.CancelledError])
def test_whatever_is_raised_but_an_interrupt_is_the_samples_error(workers, kind):
    for dataset in (Calls(4, failing({1}, kind)), Stream(4, failing({1}, kind))):
        with pytest.raises(RuntimeError, match=rf"{kind.__name__}.*sample 1"):
            list(DataLoader(dataset, 2, **workers))
    skipping = DataLoader(Calls(4, failing({1}, kind)), 2, on_error="skip", **workers)
    assert lists(skipping) == [[0], [2, 3]]


def test_lanes_in_threads_each_read_their_own_file(tmp_path):
    class Lines:
        def __iter__(self):
            return map(int, self.file)

    (tmp_path / "lines").write_text("1\n2\n")
    dataset = Lines()
    with open(tmp_path / "lines") as dataset.file:
        loader = DataLoader(dataset, 2, lanes=2, num_workers=2, worker_mode="thread")
        assert lists(loader) == [[1, 2], [1, 2]]
