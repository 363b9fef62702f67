"""Datasets that do what makes forking hard."""

import multiprocessing
import os
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from feedline import DataLoader
from tests.support import Calls, lists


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


@pytest.mark.linux
def test_h5py_and_sqlite_handles_opened_in_init_work(tmp_path):
    import h5py

    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=np.arange(500), chunks=(7,), compression="gzip")
    database = sqlite3.connect(tmp_path / "x.db")
    with database:
        database.execute("create table t (x)")
        database.executemany("insert into t values (?)", [(i,) for i in range(500)])

    def load(i):
        (stored,) = database.execute("select x from t where rowid = ?", [i + 1]).fetchone()
        return file["x"][i] + stored

    with h5py.File(tmp_path / "x.h5") as file:
        assert flat(Calls(500, load), num_workers=3) == list(range(0, 1000, 2))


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
