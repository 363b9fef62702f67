"""Datasets that do what makes forking hard."""

import multiprocessing
import os
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

from feedline import DataLoader
from tests.support import Calls, eventually, first_time, lists


def flat(dataset, **options):
    return [value for batch in lists(DataLoader(dataset, 8, **options)) for value in batch]


class Records:
    def __init__(self, path, mode, buffering):
        self.file = open(path, mode, buffering)  # noqa: SIM115

    def __len__(self):
        return 4000

    def __getitem__(self, index):
        self.file.seek(index * 1024)
        os.sched_yield()
        return int.from_bytes(self.file.read(4), "little")


@pytest.fixture
def records(tmp_path):
    np.repeat(np.arange(4000, dtype="<u4"), 256).tofile(tmp_path / "records")
    return tmp_path / "records"


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_file_opened_in_init_reads_right(processes, records, buffering):
    dataset = Records(records, "rb", buffering)
    assert flat(dataset, **processes) == list(range(4000))
    assert dataset.file.tell() == 0


@pytest.mark.parametrize("buffering", [0, -1])
def test_threads_take_turns_at_a_file_opened_in_init(records, buffering):
    with pytest.warns(RuntimeWarning, match=r"dataset\.file is an open file"):
        values = flat(Records(records, "rb", buffering), num_workers=4, worker_mode="thread")
    assert values == list(range(4000))


@pytest.mark.linux
def test_a_file_opened_for_update_reads_right(records):
    assert flat(Records(records, "r+b", 0), num_workers=3) == list(range(4000))


def test_lanes_in_one_worker_each_read_their_own_file(tmp_path):
    class Lines:
        def __iter__(self):
            return map(int, self.file)

    (tmp_path / "lines").write_text("1\n2\n")
    dataset = Lines()
    with open(tmp_path / "lines") as dataset.file:
        assert flat(dataset, lanes=2, num_workers=1) == [1, 2, 1, 2]


def test_a_dataset_may_start_threads_and_processes(processes):
    def load(index):
        with ThreadPoolExecutor(2) as threads:
            text = threads.submit(subprocess.check_output, ["echo", str(index)]).result()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(int, [text])

    assert flat(Calls(4, load), **processes) == [0, 1, 2, 3]


@pytest.mark.linux
@pytest.mark.parametrize("held", [True, False])
def test_an_executor_that_the_trainer_has_used_works_in_workers(held, monkeypatch):
    with ThreadPoolExecutor(2) as threads:
        monkeypatch.setitem(globals(), "THREADS", threads)
        if held:
            dataset = Calls(9, lambda i: threads.submit(int, i).result())
        else:
            dataset = Calls(9, lambda i: globals()["THREADS"].submit(int, i).result())
        assert list(threads.map(time.sleep, [0.01] * 2)) == [None] * 2
        assert flat(dataset, num_workers=2, timeout=30) == list(range(9))


@pytest.mark.linux
def test_a_pool_that_workers_cannot_inherit_is_named():
    dataset = Calls(2)
    with multiprocessing.get_context("fork").Pool(1) as dataset.pool:  # noqa: SIM117
        with pytest.warns(RuntimeWarning, match=r"dataset\.pool.* is a running thread"):
            assert flat(dataset, num_workers=1) == [0, 1]


@pytest.mark.linux
def test_multiprocessing_objects_in_a_dataset_work():
    context = multiprocessing.get_context("fork")
    with context.Manager() as manager:
        cache, queue = manager.dict({i: -i for i in range(200)}), context.Queue()
        queue.put("started")
        dataset = Calls(200, lambda i: queue.put(i) or cache[i])
        assert flat(dataset, num_workers=3) == [-i for i in range(200)]
    assert {queue.get(timeout=30) for _ in range(201)} == {"started", *range(200)}


@pytest.mark.linux
def test_openmp_and_opencv_work_after_the_trainer_used_them():
    import cv2
    import threadpoolctl
    import torch

    def load(index):
        picture = cv2.GaussianBlur(np.full((900, 900), index, "float32"), (9, 9), 0)
        total = (torch.from_numpy(picture) @ torch.ones(900, 64)).exp2().log2().numel()
        threads = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return round(float(picture.mean())), total, max(*threads, torch.get_num_threads())

    load(0)
    assert list(DataLoader(Calls(3, load), None, num_workers=2, timeout=60)) == [
        (index, 57600, 1) for index in range(3)
    ]


class Stores:
    def __init__(self, folder):
        self.folder, self.opened = folder, {}

    def open(self):
        import h5py

        return h5py.File(self.folder / "x.h5"), sqlite3.connect(self.folder / "x.db")

    def __len__(self):
        return 500

    def __getitem__(self, i):
        if (thread := threading.get_ident()) not in self.opened:
            self.opened[thread] = self.open()
        file, database = self.opened[thread]
        (stored,) = database.execute("select x from t where rowid = ?", [i + 1]).fetchone()
        return file["x"][i] + stored


@pytest.fixture
def stores(tmp_path):
    import h5py

    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=np.arange(500), chunks=(7,), compression="gzip")
    with closing(sqlite3.connect(tmp_path / "x.db")) as database, database:
        database.execute("create table t (x)")
        database.executemany("insert into t values (?)", [(i,) for i in range(500)])
    return Stores(tmp_path)


def test_h5py_and_sqlite_handles_opened_on_first_use_work(workers, stores):
    assert flat(stores, **workers) == list(range(0, 1000, 2))


@pytest.mark.linux
def test_h5py_and_sqlite_handles_opened_in_the_trainer_work(stores):
    assert stores[1] == 2
    assert flat(stores, num_workers=3) == list(range(0, 1000, 2))


@pytest.mark.parametrize("which", [0, 1], ids=["h5py", "sqlite"])
def test_h5py_and_sqlite_handles_that_cannot_be_sent_are_named(which, stores, monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    stores.handle = stores.open()[which]
    with pytest.raises(TypeError, match=r"dataset\.handle.*first use"):
        flat(stores, num_workers=1)


def test_what_cannot_be_sent_is_named(monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    dataset = Calls(4)
    dataset.steps = [abs, {"guard": threading.Lock()}]
    with pytest.raises(TypeError, match=r"dataset\.steps\[1\]\['guard'\]"):
        list(DataLoader(dataset, num_workers=1))


class Homebound(Calls):
    def __setstate__(self, state):
        raise OSError("no licence in this process")


def test_what_cannot_be_rebuilt_is_an_error_or_loads_inline(monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    with pytest.raises(TypeError, match="no licence"):
        list(DataLoader(Homebound(4), num_workers=1))
    assert flat(Homebound(40)) == list(range(40))


@pytest.mark.linux
@pytest.mark.parametrize("mapped", [False, True])
def test_fresh_interpreters_share_large_arrays_and_are_kept(monkeypatch, tmp_path, mapped):
    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    table = np.arange(20_000_000)
    if mapped:
        np.save(tmp_path / "table.npy", table)
        table = np.load(tmp_path / "table.npy", mmap_mode="r")
    part = table[5:][::2] if mapped else table[5:]

    def load(_):
        assert part.sum()
        anonymous = sum(region.anonymous for region in psutil.Process().memory_maps())
        return part[:2].tolist(), anonymous, os.getpid()

    with DataLoader(Calls(1, load), None, num_workers=1) as loader:
        ((values, anonymous, pid),), ((_, _, same_pid),) = loader, loader
    assert values == part[:2].tolist()
    assert anonymous < table.nbytes / 2
    assert pid == same_pid


class Gate:
    """Holds up the first worker that unpickles it."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        vars(self).update(state)
        if first_time(self.folder / "held"):
            eventually((self.folder / "go").exists)


class Checked(Calls):
    def __setstate__(self, state):
        vars(self).update(state)
        (self.gate.folder / f"intact={self.table.all()}").touch()


@pytest.mark.linux
def test_a_worker_that_starts_an_epoch_late_finds_its_arrays_intact(monkeypatch, tmp_path):
    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    dataset = Checked(0, lambda _: os.getpid())
    dataset.gate, dataset.table = Gate(tmp_path), np.ones(100_000)
    with DataLoader(dataset, None, num_workers=2) as loader:
        assert not list(loader)
        assert eventually((tmp_path / "held").exists)
        assert not list(loader)
        (tmp_path / "go").touch()
        dataset.length, pids = 8, set()
        assert eventually(lambda: pids.update(loader) or len(pids) == 2)
    assert [path.name for path in tmp_path.glob("intact=*")] == ["intact=True"]
