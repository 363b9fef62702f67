"""Times one throwaway loader: its steady rate, its CPU and its memory."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

import psutil

from feedline._batches.tree import map_leaves
from feedline._loader.epoch import Epoch
from feedline._loader.scheduler import OutOfTime
from feedline._system.machine import private_memory

MEASURED_WORKERS = 3  # Only this many workers' memory is read, which is slow for a large process.
SETTLED = 8  # After this many rounds, a head start no longer shows in the rate.
CPU_WINDOW = 0.1  # This is in seconds. The system counts other processes' CPU in hundredths.


class TimedBatches(Iterator[Any]):
    """A throwaway loader's batches, which end at a deadline."""

    def __init__(self, epoch: Epoch, deadline: float) -> None:
        self._epoch = epoch
        epoch.scheduler.give_up_at = deadline

    def __next__(self) -> Any:
        try:
            return self._epoch.next()
        except OutOfTime:
            raise StopIteration from None

    @property
    def samples(self) -> int:
        return self._epoch.samples

    def pids(self) -> tuple[int, ...]:
        return self._epoch.scheduler.pool_state().pids


# Its arguments are a worker count and the seconds until the deadline.
OpenLoader = Callable[[int, float], AbstractContextManager[TimedBatches]]


class Counters(NamedTuple):
    """The totals at one moment, or the difference between two moments."""

    batches: int
    samples: int
    seconds: float
    trainer: float  # CPU seconds of the thread that takes the batches

    def since(self, start: Counters) -> Counters:
        return Counters._make(map(operator.sub, self, start))


class Reading(NamedTuple):
    timed: Counters
    cores: float | None
    processes: bool
    worker_bytes: int | None
    batch_bytes: int
    least: float  # seconds that the shortest useful timing would have taken


def measure(
    open_loader: OpenLoader, workers: int, steps: int, enough: float, limit: float
) -> Reading | None:
    """Time up to `steps` batches for `enough` seconds; None if none came within `limit` seconds.

    N workers that start together deliver in bursts of N. So the clock starts once the first round
    is in, which also leaves out start-up and cold caches, and stops at the end of a round.
    """
    per_round = max(1, workers)
    opened = first = now = Counters(0, 0, time.perf_counter(), time.thread_time())
    warm = rough = steady = warm_cpu = cores = None
    warm_pids: Sequence[int] = ()
    batch_bytes = 0
    with open_loader(workers, limit) as batches:
        for batch in islice(batches, steps):
            now = Counters(
                now.batches + 1, batches.samples, time.perf_counter(), time.thread_time()
            )
            if now.batches == 1:
                first, batch_bytes = now, _nbytes(batch)
            if now.batches % per_round == 0:
                if warm is None:
                    warm, warm_pids = now, batches.pids()
                    warm_cpu = _cpu_seconds(warm_pids)
                elif _is_steady(now.since(warm), warm.since(opened)):
                    steady = now.since(warm)
                elif now.seconds > first.seconds:
                    rough = now.since(warm._replace(seconds=first.seconds))
            if (steady and steady.seconds >= enough) or now.seconds >= opened.seconds + limit:
                break
        if not now.batches:
            return None
        if warm and (seconds := time.perf_counter() - warm.seconds) >= CPU_WINDOW:
            cpu = _cpu_seconds(warm_pids)
            cores = None if cpu is None or warm_cpu is None else (cpu - warm_cpu) / seconds
        pids = batches.pids()
        sizes = [size for pid in pids[:MEASURED_WORKERS] if (size := private_memory(pid))]
    took = time.perf_counter() - opened.seconds
    return Reading(
        # With too few batches for a steady rate, an earlier start errs on the slow side.
        timed=steady or rough or now.since(opened),
        cores=cores,
        processes=bool(pids or warm_pids),
        worker_bytes=sum(sizes) // len(sizes) if sizes else None,
        batch_bytes=batch_bytes,
        least=took - (steady.seconds * (1 - per_round / steady.batches) if steady else 0),
    )


def _is_steady(timed: Counters, first_round: Counters) -> bool:
    """Whether enough is timed that batches loaded ahead while one worker lagged don't matter."""
    long = timed.seconds >= first_round.seconds / 2
    return timed.seconds > 0 and (long or timed.batches >= SETTLED * first_round.batches)


def _nbytes(batch: Any) -> int:
    sizes: list[Any] = []

    def note(leaf: Any) -> Any:
        sizes.append(len(leaf) if isinstance(leaf, bytes) else getattr(leaf, "nbytes", 0))
        return leaf

    map_leaves(note, batch)
    return sum(size for size in sizes if isinstance(size, int))


def _cpu_seconds(pids: Sequence[int]) -> float | None:
    """The CPU time of this process and these workers, or None if a worker has exited."""
    try:
        workers = sum(sum(psutil.Process(pid).cpu_times()[:4]) for pid in pids)
    except psutil.Error:
        return None
    return time.process_time() + workers
