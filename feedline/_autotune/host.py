"""The tuner's only contact with the operating system. Simulations replace it."""

from __future__ import annotations

import sys
import time
from collections import deque

from feedline._autotune.budget import MB
from feedline._system import machine
from feedline._system.ranks import cores_per_rank, local_ranks


class Host:
    """This rank's share of the cores and of free memory, and what a worker process costs."""

    def __init__(self) -> None:
        self._sizes: deque[int] = deque(maxlen=4)
        self._turn = 0
        self._measure_at = 0.0
        self._memory = machine.memory_limit()
        self._margin = min(max(self._memory // 10, 64 * MB), 4096 * MB)

    def cores(self) -> float:
        return cores_per_rank()

    def spare_memory(self) -> float:
        """Bytes that this rank may still take, or must give back if negative."""
        return (machine.available_memory() - self._margin) / local_ranks()

    def memory_share(self) -> float:
        """The most that this rank may hold, even if the other ranks have yet to take theirs."""
        return max(0, self._memory - self._margin) / local_ranks()

    def open_files(self) -> int | None:
        if sys.platform == "win32":
            return None
        import resource

        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return None if soft == resource.RLIM_INFINITY else soft

    def worker_bytes(self, pids: tuple[int, ...], urgent: bool = False) -> int | None:
        """Measure at most one worker's private memory. Return the largest of the last few."""
        start = time.perf_counter()
        if pids and (urgent or start >= self._measure_at):
            # The oldest has touched the most of its parent's pages, and shows what the rest will.
            self._turn, cpu = self._turn + 1, time.thread_time()
            pid = pids[0] if self._turn % 2 else pids[self._turn // 2 % len(pids)]
            if size := machine.private_memory(pid):
                self._sizes.append(size)
            # The kernel walks the page tables to answer, which is slow for a big process.
            self._measure_at = start + 300 * (time.thread_time() - cpu)
        return max(self._sizes, default=None)
