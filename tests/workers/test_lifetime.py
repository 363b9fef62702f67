"""Workers end with their loop, their loader and their trainer."""

import gc
import json
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from feedline import DataLoader
from tests.support import ROOT, Calls, eventually, is_running, lists, output_of, script


def image(index):
    return np.full(100_000, index, "float32")


@pytest.mark.linux
def test_the_end_of_an_epoch_ends_forked_workers(leftovers):
    loader = DataLoader(Calls(8), 2, num_workers=2)
    list(loader)
    assert set(leftovers()) <= {"descriptor"}
    loader.close()
    assert not leftovers()


def test_break_leaves_nothing(workers, leftovers):
    loader = DataLoader(Calls(100, image), 4, **workers)
    for batch in loader:  # noqa: B007
        break
    assert not leftovers()
    assert batch[:, 0].tolist() == [0, 1, 2, 3]


def test_an_exception_that_is_still_held_keeps_no_workers(leftovers):
    loader = DataLoader(Calls(100, lambda i: 1 / (i - 5)), num_workers=2)
    with pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    assert not leftovers(), caught


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_persistent_workers_end_with_their_loader(workers, ending, leftovers):
    loader = DataLoader(Calls(8, image), 2, persistent_workers=True, **workers)
    list(loader)
    assert leftovers() or workers["num_workers"] == 0
    if ending == "close":
        loader.close()
    del loader
    assert not leftovers()


def test_workers_end_when_a_loader_in_a_cycle_is_collected(leftovers):
    loader = DataLoader(Calls(8), 2, num_workers=1, persistent_workers=True)
    list(loader)
    loader.dataset.owner = loader
    del loader
    gc.collect()
    assert not leftovers()


def test_close_ends_live_iterators_and_the_loader_can_start_again(workers, leftovers):
    loader = DataLoader(Calls(4), 2, **workers)
    batches = iter(loader)
    loader.close()
    assert not leftovers()
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    assert lists(loader) == [[0, 1], [2, 3]]


ONE = {"num_workers": 1, "prefetch_factor": 2}  # The tuner's choices would move the memory too.
KINDS = {
    "inline": {"num_workers": 0},
    "threads": {**ONE, "worker_mode": "thread"},
    "persistent": {**ONE, "persistent_workers": True},
    "forked": ONE,
}


def check_flat(kind, loop):
    """In an interpreter of its own, which is quick to fork and whose memory is all ours."""
    source = f"""
        import psutil, threading, numpy as np, feedline
        from tests.support import Calls, slot_bytes

        def loader(length):
            dataset = Calls(length, lambda i: np.full(100_000, i, "float32"))
            return feedline.DataLoader(dataset, 2, **{KINDS[kind]})

        def census():
            me = psutil.Process()
            family = [me, *me.children(recursive=True)]
            memory = slot_bytes() + sum(each.memory_info().rss for each in family)
            print(len(family) + me.num_fds() + threading.active_count(), memory)

        short, long = loader(6), loader(40)
        for tenth in range(10):
            {loop}
            if tenth in (0, 9):
                census()
    """
    things, memory, things_later, memory_later = map(int, output_of(source).split())
    assert things_later == things
    assert memory_later < memory + 20e6


@pytest.mark.linux
@pytest.mark.parametrize("kind", KINDS)
def test_a_thousand_abandoned_iterators_cost_nothing(kind):
    check_flat(kind, "for _ in range(100): assert next(iter(long))[1, 0] == 1")


@pytest.mark.linux
@pytest.mark.parametrize("kind", KINDS)
def test_loaders_of_unequal_length_zipped_for_a_hundred_epochs_stay_flat(kind):
    pairs = "[(a[0, 0], b[0, 0]) for a, b in zip(long, short)]"
    check_flat(kind, f"for _ in range(10): assert {pairs} == [(0, 0), (2, 2), (4, 4)]")


def test_abandoned_passes_leave_no_fresh_interpreters(monkeypatch, leftovers):
    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    short, long = (DataLoader(Calls(length, image), 2, num_workers=1) for length in (6, 40))
    with short, long:
        counts = set()
        for _ in range(4):
            assert len(list(zip(long, short, strict=False))) == 3
            counts.add(len(leftovers()))
    assert len(counts) == 1
    assert not leftovers()


STUCK = """
    import ctypes, os, subprocess, sys, feedline
    from tests.support import Calls

    def load(index):
        if index:
            subprocess.Popen(["sleep", "600"])
            print("stuck", flush=True)
            ctypes.PyDLL(None).sleep(600)
        return index

    loader = feedline.DataLoader(Calls(9, load), num_workers=2, prefetch_factor=2)
    batches = iter(loader)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("ending", ["kill", "interrupt", "exit"])
def test_stuck_workers_end_with_the_trainer(method, ending, monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", method)
    last_line = "    sys.stdin.read()" if ending == "exit" else "    list(batches)"
    trainer = script(STUCK + last_line, stdin=-1, start_new_session=True)
    assert trainer.stdout.readline().startswith("stuck")
    family = psutil.Process(trainer.pid).children(recursive=True)
    mapped = {m.path for p in family for m in p.memory_maps() if m.path.startswith("/dev/shm")}
    if ending != "exit":
        os.killpg(trainer.pid, signal.SIGKILL if ending == "kill" else signal.SIGINT)
    errors = trainer.communicate(timeout=60)[1]
    assert eventually(lambda: not any(map(is_running, family)))
    assert errors.count("Traceback") == (ending == "interrupt"), errors
    assert not mapped


def test_signal_handlers_stay_the_trainers_own():
    def load(_):
        return signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL

    previous = signal.signal(signal.SIGUSR1, print)
    try:
        before = {number: signal.getsignal(number) for number in signal.valid_signals()}
        for default_in_worker in DataLoader(Calls(2, load), None, num_workers=1):
            assert default_in_worker
            assert {number: signal.getsignal(number) for number in before} == before
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_loaders_run_in_several_threads_and_outlive_them(processes):
    loaders = [DataLoader(Calls(20), 10, persistent_workers=True, **processes) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lists, loaders))
    assert results == [lists(loader) for loader in loaders]
    assert results[0][1] == list(range(10, 20))
    assert not any("replaced" in str(loader.report()) for loader in loaders)


def test_a_loader_in_use_works_in_a_forked_daemon_too(processes):
    with DataLoader(Calls(4), 2, persistent_workers=True, **processes) as loader:
        batches = iter(loader)
        next(batches)
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        daemon = context.Process(target=lambda: theirs.send(lists(loader)), daemon=True)
        daemon.start()
        assert ours.poll(60)
        assert ours.recv() == [[0, 1], [2, 3]]
        daemon.join()
        assert lists(batches) == [[2, 3]]


def test_workers_load_while_the_trainer_is_away(tmp_path):
    dataset = Calls(9, lambda i: (tmp_path / str(i)).touch() or "text" * 100_000)
    threads = threading.active_count()
    batches = iter(DataLoader(dataset, num_workers=1, prefetch_factor=2))
    assert eventually((tmp_path / "0").exists)
    assert threading.active_count() == threads
    next(batches)
    assert eventually((tmp_path / "1").exists)
    time.sleep(0.2)
    assert not (tmp_path / "3").exists()


def test_a_process_running_jax_is_never_forked():
    source = """
        import os, jax, feedline

        class Doubled:
            def __len__(self): return 4
            def __getitem__(self, index): return jax.numpy.array(index) * 2

        jax.numpy.zeros(1)
        os.register_at_fork(before=lambda: print("forked"))
        loader = feedline.DataLoader(Doubled(), 2, num_workers=1, framework="jax")
        print([batch.tolist() for batch in loader])
    """
    assert output_of(source) == "[[0, 2], [4, 6]]\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_notebook_survives_an_interrupt(method, tmp_path):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    env = {**os.environ, "PYTHONPATH": str(ROOT), "FEEDLINE_START_METHOD": method}
    manager.start_kernel(env={**env, "IPYTHONDIR": str(tmp_path)}, cwd=tmp_path)
    client = manager.client()
    client.start_channels()

    def run(code, **expressions):
        request = client.execute(code, user_expressions=expressions, stop_on_error=False)
        # A kernel that was slow to start also answers each time that it was asked if it had.
        messages = iter(lambda: client.get_shell_msg(timeout=60), None)
        ours = (m["content"] for m in messages if m["parent_header"]["msg_id"] == request)
        return lambda: next(ours)

    try:
        client.wait_for_ready(60)
        setup = """
import collections, os, time, feedline
Row = collections.namedtuple("Row", "id")
class Rows:
    def __len__(self): return 4
    def __getitem__(self, i):
        if i == 3 and not os.path.exists("stuck"):
            open("stuck", "w").close()
            time.sleep(600)
        return Row(i)
loader = feedline.DataLoader(Rows(), 2, num_workers=2, collate_fn=lambda rows: rows[-1])
"""
        assert run(setup)()["status"] == "ok"
        reply = run("list(loader)")
        assert eventually((tmp_path / "stuck").exists)
        manager.interrupt_kernel()
        assert reply()["ename"] == "KeyboardInterrupt"
        reply = run("", rows="[row.id for row in loader if type(row) is Row]")()
        assert json.loads(reply["user_expressions"]["rows"]["data"]["text/plain"]) == [1, 3]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_an_iterator_that_outlives_the_modules_ends_quietly():
    process = script("""
        import sys, feedline
        from feedline._loader import live_epochs
        loader = feedline.DataLoader(range(99), 2, num_workers=1)
        next(batches := iter(loader))
        # Modules that are still referred to at exit get emptied, the latest first.
        sys.kept = sys.modules[__name__], live_epochs
    """)
    assert process.communicate(timeout=60) == ("", "")
