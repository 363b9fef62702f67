"""Times one throwaway loader: its steady rate, its CPU and its memory."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple, Protocol

import psutil

from feedline._batches.tree import map_leaves
from feedline._system.machine import private_memory

WEIGHED = 3  # workers whose memory is read, which is slow for a large process
SETTLED = 8  # rounds after which a head start no longer shows in the rate
CPU_WINDOW = 0.1  # seconds; the system counts other processes' CPU in hundredths


class Batches(Protocol):
    """A throwaway loader's iterator."""

    @property
    def samples(self) -> int:
        """How many have been delivered."""

    def pids(self) -> Sequence[int]: ...

    def __iter__(self) -> Iterator[Any]: ...

    def __next__(self) -> Any: ...


# Given a worker count, and the seconds after which its iterator ends rather than keep waiting.
OpenLoader = Callable[[int, float], AbstractContextManager[Batches]]


class Lap(NamedTuple):
    """Counters at one moment, or the difference between two."""

    batches: int
    samples: int
    seconds: float
    trainer: float  # CPU seconds of the thread that takes the batches

    def since(self, start: Lap) -> Lap:
        return Lap._make(map(operator.sub, self, start))


class Reading(NamedTuple):
    lap: Lap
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
    opened = first = now = Lap(0, 0, time.perf_counter(), time.thread_time())
    warm = rough = steady = usage = None
    batch_bytes = 0
    with open_loader(workers, limit) as batches:
        for batch in islice(batches, steps):
            now = Lap(now.batches + 1, batches.samples, time.perf_counter(), time.thread_time())
            if now.batches == 1:
                first, batch_bytes = now, _nbytes(batch)
            if now.batches % per_round == 0:
                if warm is None:
                    warm, usage = now, _Usage(batches.pids())
                elif _is_steady(now.since(warm), warm.since(opened)):
                    steady = now.since(warm)
                elif now.seconds > first.seconds:
                    rough = now.since(warm._replace(seconds=first.seconds))
            if (steady and steady.seconds >= enough) or now.seconds >= opened.seconds + limit:
                break
        if not now.batches:
            return None
        cores = usage.cores() if usage else None
        pids = batches.pids()
        sizes = [size for pid in pids[:WEIGHED] if (size := private_memory(pid))]
    took = time.perf_counter() - opened.seconds
    return Reading(
        # With too few batches for a steady rate, an earlier start errs on the slow side.
        lap=steady or rough or now.since(opened),
        cores=cores,
        processes=bool(pids or (usage and usage.pids)),
        worker_bytes=sum(sizes) // len(sizes) if sizes else None,
        batch_bytes=batch_bytes,
        least=took - (steady.seconds * (1 - per_round / steady.batches) if steady else 0),
    )


def _is_steady(timed: Lap, first_round: Lap) -> bool:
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


class _Usage:
    """The cores kept busy by this process and its workers, from now on."""

    def __init__(self, pids: Sequence[int]) -> None:
        self.pids = pids
        self._start = time.perf_counter()
        self._used = self._cpu_seconds()

    def cores(self) -> float | None:
        seconds, used = time.perf_counter() - self._start, self._cpu_seconds()
        if used is None or self._used is None or seconds < CPU_WINDOW:
            return None
        return (used - self._used) / seconds

    def _cpu_seconds(self) -> float | None:
        try:
            workers = sum(sum(psutil.Process(pid).cpu_times()[:4]) for pid in self.pids)
        except psutil.Error:  # a worker has finished
            return None
        return time.process_time() + workers
