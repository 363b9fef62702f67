"""Times a worker's tasks: on a core, waiting for one, and waiting for anything else."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter, sleep, thread_time

_BRIEF = 1e-3  # seconds; timing a shorter task by itself would take a noticeable share of it
_STREAK, _TOGETHER = 64, 32  # After 64 brief tasks in a row, they are reported 32 at a time.
_GIL_DELAY = 5e-4  # Giving up the GIL and getting it back takes a tenth of this when it is free.


@contextmanager
def runnable_clock() -> Iterator[Callable[[], float]]:
    """How long this thread has waited for a core, which tells a busy machine from slow storage.

    It stands still where the kernel doesn't keep count.
    """
    fd = None
    with suppress(OSError):
        if sys.platform == "linux":
            fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    if fd is None:
        yield float
        return
    try:
        yield lambda: int(os.pread(fd, 96, 0).split()[1]) / 1e9
    finally:
        os.close(fd)


def core_seconds(thread: int) -> tuple[float, float]:
    """How long the thread with this native id has run, and has waited for a core, or zeros."""
    try:
        with open(f"/proc/self/task/{thread}/schedstat", "rb") as file:
            running, waiting = file.read().split()[:2]
    except (OSError, ValueError):
        return 0.0, 0.0
    return int(running) / 1e9, int(waiting) / 1e9


def must_queue_for_gil() -> bool:
    """Whether other threads keep this one waiting for the GIL. To a worker, that looks like I/O."""
    with runnable_clock() as runnable:
        start, queued = perf_counter(), runnable()
        sleep(0)
        queued = runnable() - queued
        return perf_counter() - start - queued > _GIL_DELAY


class TaskClock:
    """Gives figures for each task or, with `merges`, for several brief tasks together.

    Reading the CPU clock is a system call, so it is read only for the first of the merged tasks.
    """

    def __init__(self, merges: bool) -> None:
        self._merges = merges
        self._streak = self._tasks = self._batches = self._samples = self._nbytes = 0
        self.stopped = self._started = self._wall = self._cpu = self._queued = 0.0

    def start(self, runnable: Callable[[], float]) -> None:
        self._started = perf_counter()
        if not self._tasks:
            self._cpu, self._queued = thread_time(), runnable()

    def stop(
        self, runnable: Callable[[], float], batches: int, samples: int, nbytes: int
    ) -> tuple[int, int, int, float, float, float] | None:
        """The first fields of a `TaskTiming`, or None if this task will be part of a later one."""
        if not self._tasks:
            self._cpu, self._queued = thread_time() - self._cpu, runnable() - self._queued
        self.stopped = now = perf_counter()
        wall = now - self._started
        self._tasks += 1
        self._batches += batches
        self._samples += samples
        self._nbytes += nbytes
        self._wall += wall
        self._streak = self._streak + 1 if wall < _BRIEF and self._merges else 0
        if self._streak > _STREAK and self._tasks < _TOGETHER:
            return None
        # Assume that each of the merged tasks took as much CPU time as the first.
        cpu = min(self._cpu * self._tasks, self._wall) if self._tasks > 1 else self._cpu
        figures = self._batches, self._samples, self._nbytes, self._wall, cpu, self._queued
        self._tasks = self._batches = self._samples = self._nbytes = 0
        self._wall = 0.0
        return figures
