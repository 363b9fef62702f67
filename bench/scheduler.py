"""What scheduling costs the trainer: `python -m bench.scheduler [simulated] [sleeping] [growth]`.

- simulated: the CPU time per batch, with workers that load nothing. One of them answers each time
  that the trainer waits, so the rate is the one at which the scheduler saturates a core.
- sleeping: the same with real workers, which sleep in place of loading.
- growth: the longest `next()` while a pool grows, under a trainer that holds much memory.

The loader, its sampler, tuner and report are real, and every batch is a task of its own.
"""

from __future__ import annotations

import argparse
import itertools
import mmap
import os
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np

import feedline
from bench.race import rounded, table
from bench.search import machine
from feedline._autotune.measures import TaskTiming
from feedline._autotune.policy import Move
from feedline._workers.executor import Executor
from feedline._workers.pool import PendingTask, Pool, Worker, WorkerDeath
from feedline._workers.tasks import Job, Result
from feedline._workers.worker_status import StatusTable

BATCH_SIZE = 64
RATE = 2000  # batches a second from the sleeping workers together, however many they are
STEP = 0.02  # seconds
HELD = 4 << 30  # bytes


class SimulatedPool(Pool[Worker]):
    kind = "remote"

    def __init__(self, job: Job) -> None:
        super().__init__(job, StatusTable())
        self._turns: deque[Worker] = deque()

    def collect(self, timeout: float) -> list[PendingTask | WorkerDeath]:
        if not (timeout and self._turns):
            return []
        worker = self._turns.popleft()
        keys = worker.pending_tasks[0].task.keys
        items = [((worker.number, batch), len(batch), None) for batch in keys]
        samples = len(keys) * BATCH_SIZE
        timing = TaskTiming(len(keys), samples, 1 << 20, 0.05, 0.05, 0, 0.05, 0, 0, None, False)
        return [self._finish(worker, Result(items, timing, time.perf_counter()))]

    def close(self) -> None:
        self.workers.clear()

    def _start(self, number: int) -> Worker:
        return Worker(number, ready=True)

    def _send(self, worker: Worker, pending: PendingTask) -> None:
        self._turns.append(worker)

    def _stop(self, worker: Worker) -> None:
        pass


class Simulation(Executor):
    def _pool(self, job: Job) -> Pool[Any]:
        return SimulatedPool(job)

    def _room(self, held: int = 0) -> int:
        return 1 << 20


def seconds_per_batch(workers: int, batches: int = 5000, repeats: int = 5) -> float:
    """The median of several stretches of one epoch."""
    options = {"num_workers": workers, "prefetch_factor": 2, "executor": Simulation()}
    times, used = [], set()
    with feedline.DataLoader(range(1 << 40), BATCH_SIZE, shuffle=True, **options) as loader:
        epoch = iter(loader)
        for _ in range(1 + repeats):
            start = time.process_time()
            used.update(worker for worker, _ in itertools.islice(epoch, batches))
            times.append((time.process_time() - start) / batches)
    if len(used) != workers:
        raise RuntimeError(f"only {len(used)} of {workers} workers were given work")
    return statistics.median(times[1:])


class Sleeping:
    """Each sample stands for a whole batch, so that the workers leave the cores to the trainer."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return 1 << 40

    def __getitem__(self, index: int) -> np.ndarray:
        time.sleep(self.seconds)
        return np.zeros(256, np.float32)


def cpu_per_batch(workers: int) -> float:
    """The CPU time of the trainer's thread. The loop takes batches as fast as they come."""
    options = {"num_workers": workers, "worker_mode": "process", "prefetch_factor": 2}
    with feedline.DataLoader(Sleeping(workers / RATE), 1, shuffle=True, **options) as loader:
        epoch = iter(loader)
        deque(itertools.islice(epoch, RATE), 0)
        start = time.thread_time()
        deque(itertools.islice(epoch, RATE), 0)
        return (time.thread_time() - start) / RATE


def waits(epoch: Iterator[Any]) -> Iterator[float]:
    """Run the training loop, and yield the seconds that each `next()` takes."""
    while True:
        time.sleep(STEP)
        start = time.perf_counter()
        next(epoch)
        yield time.perf_counter() - start


def waits_around_growth(mode: str) -> tuple[float, float, float]:
    """The longest `next()` before and during growth, and the seconds until all workers are ready.

    Two workers feed this loop, so that any wait is the fault of growing. The tuner would see no
    reason to grow, so it is handed the decision.
    """
    options = {"num_workers": 2, "worker_mode": mode, "prefetch_factor": 2}
    with feedline.DataLoader(Sleeping(STEP / 2), 1, **options) as loader:
        epoch = iter(loader)
        loop, scheduler = waits(epoch), epoch._epoch.scheduler
        before = max(itertools.islice(loop, 25, 75))
        start, during = time.perf_counter(), []
        scheduler._tuner._apply(start, Move(scheduler._pool.kind, 64, "asked by the benchmark"))
        scheduler._tuner.due = start
        while (pool := scheduler.pool_state()).workers < 64 or pool.starting:
            during.append(next(loop))
        seconds = time.perf_counter() - start
        during += itertools.islice(loop, 50)  # The tuner now measures the new workers' memory.
    return before, max(during), seconds


def spread(seconds: Sequence[float], scale: float, unit: str) -> str:
    low, middle, high = (scale * pick(seconds) for pick in (min, statistics.median, max))
    return f"{middle:.0f} {unit} ({low:.0f} to {high:.0f})"


def simulated() -> str:
    costs = {count: seconds_per_batch(count) for count in (2, 16, 256, 1024)}
    rows = [
        [str(count), f"{cost * 1e6:.0f} µs", rounded(1 / cost)] for count, cost in costs.items()
    ]
    return table(
        ["Simulated workers", "Training process's CPU per batch", "Saturates at, batches/s"], rows
    )


def sleeping() -> str:
    runs: dict[int, list[float]] = {count: [] for count in (2, 8, 32, 128)}
    for _, count in itertools.product(range(3), runs):
        runs[count].append(cpu_per_batch(count))
    rows = [
        [str(count), spread(costs, 1e6, "µs"), rounded(1 / statistics.median(costs))]
        for count, costs in runs.items()
    ]
    return table(
        ["Worker processes", "Training process's CPU per batch", "Ceiling, batches/s"], rows
    )


def growth() -> str:
    # Unlike a NumPy array, this gets no huge pages, which would make it cheap to fork.
    with mmap.mmap(-1, HELD, mmap.MAP_PRIVATE | mmap.MAP_POPULATE) as held:
        held.madvise(mmap.MADV_NOHUGEPAGE)
        rows = []
        for name, mode, method in [
            ("Forked processes", "process", "fork"),
            ("Fresh interpreters", "process", "spawn"),
            ("Threads", "thread", ""),
        ]:
            with patch.dict(os.environ, FEEDLINE_START_METHOD=method):
                runs = [waits_around_growth(mode) for _ in range(3)]
            before, during, seconds = zip(*runs, strict=True)
            waited = (spread(each, 1e3, "ms") for each in (before, during))
            rows.append([name, *waited, f"{statistics.median(seconds):.1f} s"])
    return table(["Workers", "Longest `next()` before", "While growing", "All ready after"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (simulated, sleeping, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(parts)} (default: simulated)")
    names = parser.parse_args().parts or ["simulated"]
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part called {', '.join(sorted(unknown))}")
    print(*(parts[name]() for name in names), machine(), sep="\n\n")


if __name__ == "__main__":
    main()
