"""What the report's measuring costs: `python -m bench.overhead`.

Two runs of one loader differ by far more than the 2% at stake, so the cost is added up instead.
One run gives the time that a batch takes. A second counts every reading of a clock, in the trainer
and in the workers, and each reading is priced by timing it alone. The recorder's part is timed by
playing the first run's own measurements into a new one.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import feedline
from bench.race import table
from bench.search import machine
from bench.workloads import WORKLOADS
from feedline._autotune.measures import LoopTiming, TaskTiming
from feedline._report import Recorder
from feedline._workers.clock import runnable_clock

TARGET = 0.02
SECONDS = 1.5


class Cost(NamedTuple):
    """Seconds per batch."""

    work: float  # the trainer's and the workers' time, less the trainer's sleep
    clocks: float
    recording: float

    @property
    def share(self) -> float:
        return (self.clocks + self.recording) / self.work


def run(dataset: Any, batch_size: int, workers: int) -> feedline.DataLoader:
    """A loop with no step, which is where measuring weighs most."""
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": True}
    with feedline.DataLoader(dataset, batch_size, **options) as loader:
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            for _ in loader:
                if time.monotonic() >= end:
                    break
    return loader


def price(statement: str, **names: Any) -> float:
    timer = timeit.Timer(statement, "total = 0.0", globals=names)
    return sorted(timer.repeat(5, 20_000))[2] / 20_000


def prices() -> tuple[float, float]:
    """Of one reading of the wall clock, and of the rest of a task's measuring."""
    reading = price("total += clock() - total", clock=time.perf_counter)
    with runnable_clock() as runnable:
        task = price(
            "TaskTiming(1, 1, 1, 0., cpu() - cpu(), queued() - queued(), 0., 0., 0., None, False);"
            "LoopTiming(1, 1, 0., 0., 0., 0., 0., 0.)",
            cpu=time.thread_time,
            queued=runnable,
            TaskTiming=TaskTiming,
            LoopTiming=LoopTiming,
        )
    return reading, task


@contextmanager
def counting_readings() -> Iterator[Callable[[], int]]:
    """Count feedline's readings of the wall clock, here and in the workers forked from here."""
    real = time.perf_counter
    counts = multiprocessing.RawArray("q", 4096)  # one per process, so that none needs a lock
    mine = [0]
    os.register_at_fork(after_in_child=lambda: mine.__setitem__(0, os.getpid() % len(counts)))

    def clock() -> float:
        counts[mine[0]] += 1
        return real()

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("feedline.") and getattr(module, "perf_counter", None) is real:
                stack.enter_context(patch.object(module, "perf_counter", clock))
        yield lambda: sum(counts)


@contextmanager
def noting_calls() -> Iterator[list[tuple[Any, ...]]]:
    """Every call that a loader makes to its recorder."""
    calls: list[tuple[Any, ...]] = []

    def noting(method: Callable[..., None]) -> Callable[..., None]:
        def call(recorder: Recorder, *arguments: Any) -> None:
            calls.append((method, arguments))
            method(recorder, *arguments)

        return call

    names = ("begin_epoch", "task_done", "delivered", "reviewed", "decided")
    with patch.multiple(Recorder, **{name: noting(getattr(Recorder, name)) for name in names}):
        yield calls


def measure(dataset: Any, batch_size: int, workers: int) -> Cost:
    reading, task = prices()
    with noting_calls() as calls:
        loader = run(dataset, batch_size, workers)
    facts = loader.report().to_dict()
    work = facts["seconds"]
    if workers:
        work += facts["loading"]["total"] - facts["loop"]["blocked"]

    def replay() -> None:
        recorder = Recorder(loader._feedline_engine.monitor.choices)
        for method, arguments in calls:
            method(recorder, *arguments)

    recording = sorted(timeit.repeat(replay, number=1, repeat=3))[1]
    tasks = sum(method is Recorder.task_done for method, _ in calls)
    with counting_readings() as readings:
        batches = run(dataset, batch_size, workers).report().to_dict()["batches"]
    clocks = reading * readings() / batches + task * tasks / facts["batches"]
    return Cost(work / facts["batches"], clocks, recording / facts["batches"])


def main() -> None:
    parser = argparse.ArgumentParser(description="What the report's measuring costs.")
    computing = [name for name, workload in WORKLOADS.items() if workload.cpu_bound]
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=computing)
    parser.add_argument("--batch-size", type=int, help="instead of each workload's own")
    options = parser.parse_args()

    rows, worst = [], 0.0
    for name in options.workloads:
        dataset = WORKLOADS[name].dataset()
        for workers in (0, 2):
            cost = measure(dataset, options.batch_size or WORKLOADS[name].batch_size, workers)
            micros = (f"{1e6 * seconds:,.1f}" for seconds in cost)
            rows.append([name, str(workers), *micros, f"{cost.share:.2%}"])
            worst = max(worst, cost.share)
    print(
        table(["Workload", "Workers", "A batch, µs", "Clocks, µs", "Recording, µs", "Share"], rows)
    )
    verdict = "met" if worst < TARGET else "missed"
    print(f"\nAt most {worst:.2%}, against a target of {TARGET:.0%}: {verdict}. {machine()}.")


if __name__ == "__main__":
    main()
