"""What scheduling costs the trainer per batch: `python -m bench.scheduler`.

The loader, its sampler, tuner and report are real. The workers are simulated: they load nothing,
and one answers each time that the trainer waits. So the trainer never sleeps, every batch is a task
of its own, and the rate is the one at which the scheduler saturates a core.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections import deque
from typing import Any

import feedline
from bench.race import rounded, table
from bench.search import machine
from feedline._autotune.measures import TaskTiming
from feedline._workers.executor import Executor
from feedline._workers.pool import PendingTask, Pool, Worker, WorkerDeath
from feedline._workers.tasks import Job, Result
from feedline._workers.worker_status import StatusTable

BATCH_SIZE = 64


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


def seconds_per_batch(workers: int, batches: int, repeats: int = 5) -> float:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 16, 256, 1024])
    parser.add_argument("--batches", type=int, default=5000, help="in each timed stretch")
    arguments = parser.parse_args()
    costs = {count: seconds_per_batch(count, arguments.batches) for count in arguments.workers}
    rows = [
        [str(count), f"{cost * 1e6:.0f} µs", rounded(1 / cost)] for count, cost in costs.items()
    ]
    print(table(["Simulated workers", "Trainer's CPU per batch", "Saturates at, batches/s"], rows))
    print(f"\n{machine()}")


if __name__ == "__main__":
    main()
