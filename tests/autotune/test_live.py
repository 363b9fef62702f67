"""The tuner on the real loader. Each test waits for a behaviour, however busy the machine is."""

import mmap
import random
import time

import numpy as np

import feedline
from feedline._system import machine
from feedline.datasets import ArrayDataset

MB = 1 << 20


class Storage:
    """Samples that wait. Its latency, and its count of loads, are shared with forked workers."""

    def __init__(self, latency, length=20_000):
        self.latency = np.frombuffer(mmap.mmap(-1, 8))
        self.latency[0] = latency
        self.loads = np.frombuffer(mmap.mmap(-1, length), np.uint8)

    def __len__(self):
        return len(self.loads)

    def __getitem__(self, index):
        time.sleep(self.latency[0])
        self.loads[index] += 1
        return index, random.random()


class Hungry(Storage):
    """Each worker allocates 50 MB."""

    def __getitem__(self, index):
        if not hasattr(self, "cache"):
            self.cache = np.ones(50 * MB, np.uint8)
        return super().__getitem__(index)


class ThreadSafe(Storage):
    thread_safe = True


class Loop:
    def __init__(self, loader, step):
        self.loader, self.step, self.batches = loader, step, iter(loader)
        self.seen, self.counts = [], []

    @property
    def tuner(self):
        return self.loader._feedline_engine.monitor.tuner

    def until(self, reached):
        deadline = time.monotonic() + 60
        while True:
            self.seen.append([column.tolist() for column in next(self.batches)])
            self.counts.append(self.tuner.settings.workers)
            if reached(self.counts[-1]):
                return
            assert time.monotonic() < deadline, self.loader.report()
            time.sleep(self.step)


def test_the_pool_grows_and_shrinks_in_mid_epoch_and_the_batches_never_notice():
    dataset = Storage(0.05, length=4000)
    with feedline.DataLoader(dataset, 2, shuffle=True, seed=3) as loader:
        loop = Loop(loader, step=0.02)
        loop.until(lambda workers: workers >= 4)
        dataset.latency[0] = 0
        loop.until(lambda workers: workers == 1)
        assert loader.report().num_workers == 1
        seen = loop.seen + [[column.tolist() for column in batch] for batch in loop.batches]
    assert (dataset.loads == 1).all()
    inline = feedline.DataLoader(dataset, 2, shuffle=True, seed=3, num_workers=0)
    assert seen == [[column.tolist() for column in batch] for batch in inline]


def test_max_workers_caps_a_loop_that_would_take_more():
    with feedline.DataLoader(Storage(0.02), 2, max_workers=5) as loader:
        loop = Loop(loader, step=0)
        loop.until(lambda workers: workers == 5 and loop.tuner.limit == "max_workers")
    assert max(loop.counts) == 5


def test_memory_limit_goes_by_what_a_worker_really_costs():
    with feedline.DataLoader(Hungry(0.02), 2, memory_limit=400 * MB) as loader:
        loop = Loop(loader, step=0)
        loop.until(lambda workers: workers > 2 and loop.tuner.limit == "memory_limit")
        assert loop.tuner.worker_bytes > 50 * MB
    assert max(loop.counts) * 50 * MB < 400 * MB


def test_workers_are_let_go_when_the_machine_runs_short_of_memory(monkeypatch):
    with feedline.DataLoader(Hungry(0.02), 2, max_workers=6) as loader:
        loop = Loop(loader, step=0)
        loop.until(lambda workers: workers == 6)
        monkeypatch.setattr(machine, "available_memory", lambda: 32 * MB)
        loop.until(lambda workers: workers == 1)
        assert loop.tuner.limit == "memory"


def test_a_thread_safe_dataset_that_waits_goes_from_inline_to_threads():
    dataset = ThreadSafe(0.02)
    with feedline.DataLoader(dataset, 2, max_workers=16) as loader:
        loop = Loop(loader, step=0)
        loop.until(lambda workers: workers == 16 and len(loop.seen) > 100)
        assert loop.tuner.settings.kind == "thread"
    assert loop.counts[0] == 0
    assert [index for indices, _ in loop.seen for index in indices] == list(
        range(2 * len(loop.seen))
    )
    assert dataset.loads.max() == 1


def test_cheap_batches_are_grouped_under_a_fixed_count():
    dataset = ArrayDataset(np.arange(4_000_000), np.arange(4_000_000))
    with feedline.DataLoader(dataset, 2, num_workers=1) as loader:
        loop = Loop(loader, step=0)
        loop.until(lambda _: loop.tuner.settings.group > 4)
    assert set(loop.counts) == {1}


def test_the_next_epoch_starts_with_what_the_last_one_learned():
    with feedline.DataLoader(Storage(0.02), 2, max_workers=6) as loader:
        Loop(loader, step=0).until(lambda workers: workers == 6)
        again = Loop(loader, step=0)
        again.until(lambda workers: True)
    assert again.counts == [6]


def test_a_collate_fn_that_reuses_its_buffer_is_not_run_ahead_inline():
    buffer = np.empty(2, np.int64)

    def collate(samples):
        buffer[:] = samples
        return buffer

    with feedline.DataLoader(list(range(60_000)), 2, collate_fn=collate) as loader:
        assert [int(batch[0]) for batch in loader] == list(range(0, 60_000, 2))
