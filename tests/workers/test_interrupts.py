"""Ctrl-C and close(), at the worst moments."""

import _thread
import functools
import operator
import signal
import threading
import time

import numpy as np
import pytest

from feedline import DataLoader
from tests.support import Calls, eventually, lists


def image(index):
    return np.full(100_000, index, "float32")


def drop_during_ctrl_c(held):
    """The signal arrives, and the objects die before Python has looked at it."""
    steps = [_thread.interrupt_main, held.clear]
    list(map(operator.methodcaller("__call__"), steps))
    time.sleep(0)


@pytest.mark.parametrize("victim", ["batch", "batch of a closed loader", "iterator"])
def test_ctrl_c_is_not_lost_in_a_finalizer(workers, victim, leftovers):
    with DataLoader(Calls(40, image), 2, **workers) as loader:
        batches = [iter(loader)]
        batch = [next(batches[0])]
        if "closed" in victim:
            loader.close()
        with pytest.raises(KeyboardInterrupt):
            drop_during_ctrl_c(batches if victim == "iterator" else batch)
        assert victim == "batch" or not leftovers()


def test_ctrl_c_with_a_batch_in_hand_does_not_lose_it(workers, monkeypatch):
    def interrupted(begun):
        signal.raise_signal(signal.SIGINT)

    with DataLoader(Calls(6), 2, **workers) as loader:
        batches = iter(loader)
        next(batches)
        with monkeypatch.context() as patch:
            patch.setattr(loader._feedline_engine.converter, "finish", interrupted)
            with pytest.raises(KeyboardInterrupt):
                next(batches)
        with pytest.raises(RuntimeError, match="interrupted"):
            next(batches)
        loader.load_state_dict(loader.state_dict())
        assert lists(loader) == [[2, 3], [4, 5]]


@pytest.mark.parametrize("mode", ["thread", "process"])
@pytest.mark.parametrize("caller", ["thread", "signal handler"])
def test_close_ends_a_next_that_is_waiting(mode, caller, tmp_path, leftovers):
    def load(index):
        (tmp_path / "waiting").touch()
        eventually((tmp_path / "go").exists, 600)
        return index

    def close_soon(close):
        eventually(lambda: (tmp_path / "waiting").exists() and batches._epoch._in_next)
        close()

    loader = DataLoader(Calls(4, load), 2, num_workers=1, worker_mode=mode)
    batches = iter(loader)
    previous = signal.signal(signal.SIGUSR1, lambda *_: loader.close())
    send = functools.partial(signal.pthread_kill, threading.get_ident(), signal.SIGUSR1)
    closer = threading.Thread(
        target=close_soon, args=[loader.close if caller == "thread" else send]
    )
    closer.start()
    try:
        with pytest.raises(RuntimeError, match="closed"):
            next(batches)
    finally:
        closer.join()
        signal.signal(signal.SIGUSR1, previous)
        (tmp_path / "go").touch()
    assert eventually(lambda: not leftovers())
    assert lists(loader) == [[0, 1], [2, 3]]
