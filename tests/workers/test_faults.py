"""Workers that really die or hang."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from feedline import DataLoader
from feedline._loader import scheduler
from feedline._workers import forked
from feedline._workers.worker_status import READY, TASK
from tests.support import (
    Calls,
    StatefulStream,
    Stream,
    augmented,
    epochs,
    eventually,
    first_time,
    frozen,
    is_running,
    lists,
)

pytestmark = pytest.mark.filterwarnings("ignore:Worker .* replaced")


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


def kill():
    psutil.Process().kill()


def leave():
    os._exit(0)


def doomed(index, act, flag=None):
    def load(i):
        if i == index and (flag is None or first_time(flag)):
            act()
        return augmented(i)

    return load


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        pytest.param(kill, "SIGKILL", marks=pytest.mark.posix),
        pytest.param(segfault, "SIGSEGV", marks=pytest.mark.posix),
        (leave, "code 0"),
    ],
)
def test_a_dead_worker_is_replaced_and_its_batches_redone(processes, act, cause, tmp_path):
    loader = DataLoader(Calls(30, doomed(13, act, tmp_path / "once")), 3, True, seed=7, **processes)
    with pytest.warns(RuntimeWarning, match=f"{cause}.*sample 13"):
        batches = list(map(frozen, loader))
    assert [batches] == epochs(Calls(30, augmented), 3, True, count=1, num_workers=0)
    assert cause in str(loader.report())


@pytest.mark.linux
def test_an_exit_code_is_told_even_if_the_template_hears_of_it_late(tmp_path):
    def stop_the_template_and_leave():
        os.kill(os.getppid(), signal.SIGSTOP)  # The trainer wakes it, to ask for the exit code.
        leave()

    for attempt in range(5):
        dataset = Calls(6, doomed(3, stop_the_template_and_leave, tmp_path / str(attempt)))
        with pytest.warns(RuntimeWarning, match="exited with code 0"):
            assert len(list(DataLoader(dataset, num_workers=1))) == 6


@pytest.mark.parametrize("kind", [Stream, StatefulStream])
@pytest.mark.parametrize("lanes", [1, 3])
def test_a_stream_goes_on_from_where_its_worker_died(kind, lanes, tmp_path):
    dataset = kind(60, doomed(41, kill, tmp_path / "once"))
    expected = epochs(kind(60, augmented), 3, lanes=lanes, num_workers=0)
    assert epochs(dataset, 3, lanes=lanes, num_workers=2) == expected
    assert (tmp_path / "once").exists()


@pytest.mark.parametrize("kind", [Calls, Stream, StatefulStream])
@pytest.mark.parametrize("victims", ["workers", "all"])
def test_killing_idle_workers_or_their_template_changes_nothing(kind, victims, leftovers):
    options = {"lanes": 3} if kind is not Calls else {}
    batches = []
    for batch in DataLoader(
        kind(90, augmented), 3, seed=7, num_workers=2, prefetch_factor=1, **options
    ):
        batches.append(frozen(batch))
        if len(batches) in (5, 17):
            time.sleep(0.1)
            for process in [p for p in leftovers() if isinstance(p, psutil.Process)]:
                with suppress(psutil.NoSuchProcess):
                    if victims == "all" or not process.children():
                        process.kill()
    assert [batches] == epochs(kind(90, augmented), 3, count=1, num_workers=0, **options)


@pytest.mark.posix
def test_a_worker_killed_half_way_through_sending_is_replaced(processes, tmp_path):
    def die_in_the_next_reply():
        def send(connection, data):
            os.write(connection.fileno(), bytes(data[: len(data) // 2]))
            kill()

        socket.socket.send = send

    dataset = Calls(12, doomed(7, die_in_the_next_reply, tmp_path / "once"))
    with pytest.warns(RuntimeWarning, match="SIGKILL"):
        assert epochs(dataset, 2, **processes) == epochs(Calls(12, augmented), 2, num_workers=0)


@pytest.mark.parametrize("obstacle", ["process", "unwinding"])
@pytest.mark.posix
def test_a_terminated_worker_does_not_wait_for_what_the_dataset_started(obstacle, tmp_path):
    def terminate():
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            time.sleep(600 * (obstacle == "unwinding"))

    dataset = Calls(4, doomed(1, terminate, tmp_path / "once"))
    with pytest.warns(RuntimeWarning, match="SIGTERM"):
        assert len(list(DataLoader(dataset, num_workers=1, timeout=60))) == 4


@pytest.mark.parametrize(
    ("method", "victims"),
    [("spawn", "worker"), ("fork", "worker"), ("fork", "template")]
    + [("fork", "template, worker")] * 20,  # Their exits race.
)
@pytest.mark.posix
def test_a_dead_workers_subprocesses_die_with_it(method, victims, monkeypatch):
    def load(_):
        return os.getppid(), os.getpid(), subprocess.Popen(["sleep", "600"]).pid

    monkeypatch.setenv("FEEDLINE_START_METHOD", method)
    with DataLoader(Calls(1, load), None, num_workers=1, persistent_workers=True) as loader:
        (pids,) = loader
        template, worker, helper = map(psutil.Process, pids)
        for victim in victims.split(", "):
            with suppress(psutil.NoSuchProcess):
                {"template": template, "worker": worker}[victim].kill()
        assert eventually(lambda: list(loader) and not is_running(helper))


@pytest.mark.linux
@pytest.mark.parametrize("for_good", [False, True])
def test_a_stopped_template_holds_nothing_up(for_good, tmp_path, monkeypatch, leftovers):
    def stop_template_and_die():
        os.kill(os.getppid(), signal.SIGSTOP)
        kill()

    if for_good:  # As under a debugger, which keeps SIGCONT from it.
        send = os.kill
        monkeypatch.setattr(os, "kill", lambda pid, n: n == signal.SIGCONT or send(pid, n))
        monkeypatch.setattr(forked, "_PATIENCE", 0.5)
    dataset = Calls(6, doomed(3, stop_template_and_die, tmp_path / "once"))
    assert epochs(dataset, num_workers=1) == epochs(Calls(6, augmented), num_workers=0)
    assert eventually(lambda: not leftovers())


@pytest.mark.linux
def test_a_dead_templates_process_id_is_not_used_again(monkeypatch):
    loader = DataLoader(
        Calls(10**5, lambda _: os.getppid()), None, num_workers=1, prefetch_factor=1
    )
    batches = iter(loader)
    template = psutil.Process(int(next(batches)))
    template.kill()
    assert any(pid != template.pid for pid in batches)
    signalled, send = [], os.kill
    monkeypatch.setattr(os, "kill", lambda pid, n: signalled.append(pid) or send(pid, n))
    loader.close()
    assert signalled
    assert template.pid not in signalled


@pytest.mark.linux
def test_a_worker_with_nothing_to_do_may_be_killed_any_number_of_times():
    def spare():
        next(batches)
        worker = batches._epoch.scheduler._pool.workers[1]
        return worker.pid not in killed and status[TASK] == READY and worker.pid

    with DataLoader(Stream(10**9), num_workers=1, prefetch_factor=1) as loader:
        batches, killed = iter(loader), set()
        pool = batches._epoch.scheduler._pool
        pool.resize(2)  # The one lane stays with worker 0.
        status = pool.statuses.of(1)
        for _ in range(12):
            assert eventually(spare)
            killed.add(pid := pool.workers[1].pid)
            os.kill(pid, signal.SIGKILL)
    assert len(killed) == 12


class Batched(Calls):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("kind", [Calls, Batched, Stream])
@pytest.mark.posix
def test_a_sample_that_kills_every_worker_is_named_at_its_batch(kind):
    batches = iter(DataLoader(kind(12, doomed(7, segfault)), 3, num_workers=2))
    assert [next(batches)[0].tolist() for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(RuntimeError, match=r"SIGSEGV.*sample 7\b"):
        next(batches)


@pytest.mark.posix
def test_a_stream_cannot_skip_a_sample_that_kills():
    with pytest.raises(RuntimeError, match=r"SIGSEGV.*sample 4\b"):
        list(DataLoader(Stream(6, doomed(4, segfault)), 3, num_workers=1, on_error="skip"))


@pytest.mark.posix
def test_a_sample_that_kills_can_be_skipped():
    loader = DataLoader(Calls(6, doomed(4, segfault)), 3, num_workers=1, on_error="skip")
    assert [batch[0].tolist() for batch in loader] == [[0, 1, 2], [3, 5]]


@pytest.mark.posix
def test_workers_that_die_as_they_start_end_in_an_error():
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(DataLoader(Calls(4), num_workers=1, worker_init_fn=lambda _: kill()))


@pytest.mark.linux
def test_an_iterator_is_not_replayed(monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", "fork")
    with pytest.raises(RuntimeError, match="can't read the lost batches again"):
        list(DataLoader(map(doomed(3, kill), range(6)), num_workers=1))


def wait_for_storage():
    time.sleep(3)


def never_return():
    ctypes.PyDLL(None).sleep(600)  # holding the GIL


@pytest.mark.parametrize(
    ("mode", "hang"), [("process", never_return), ("thread", wait_for_storage)]
)
@pytest.mark.posix
def test_timeout_names_the_worker_the_sample_and_the_stack(mode, hang, tmp_path):
    dataset = Calls(8, doomed(5, hang, tmp_path / "once"))
    loader = DataLoader(dataset, 2, num_workers=2, worker_mode=mode, timeout=2)
    batches = iter(loader)
    with pytest.raises(TimeoutError, match=rf"(?s)Worker \d.*sample 5.*{hang.__name__}"):
        list(batches)
    with pytest.raises(RuntimeError, match="closed or interrupted"):
        next(batches)
    assert len(list(loader)) == 4


@pytest.mark.posix
def test_a_long_stall_is_logged_once_and_waited_out(monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "STALL", 0.8)
    dataset = Calls(4, lambda i: (wait_for_storage() if i == 2 else None) or i)
    assert lists(DataLoader(dataset, 2, num_workers=1)) == [[0, 1], [2, 3]]
    (message,) = [m for m in caplog.messages if "still waiting" in m and "sample 2" in m]
    assert "wait_for_storage" in message
