"""The tuner's only contact with the operating system. Simulations replace it."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress

from feedline._autotune.budget import MB
from feedline._system import machine
from feedline._system.ranks import cores_per_rank, detect, local_ranks

_SLOW = 0.008  # seconds; the loop doesn't wait for a measurement that takes longer


class Host:
    """This rank's share of the cores and of free memory, and what a worker process costs."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._turn = 0
        self._measure_at, self._is_slow = 0.0, False
        self._memory = machine.memory_limit()
        self._margin = min(max(self._memory // 10, 64 * MB), 4096 * MB)

    def cores(self) -> float:
        return cores_per_rank()

    def has_other_ranks(self) -> bool:
        return detect().world > 1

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
        if pids and (urgent or time.perf_counter() >= self._measure_at):
            # The oldest has touched the most of its parent's pages, and shows what the rest will.
            self._turn += 1
            pid = pids[0] if self._turn % 2 else pids[self._turn // 2 % len(pids)]
            if self._is_slow:  # The thread spends its time in one system call, without the GIL.
                self._measure_at = time.perf_counter() + 1  # It puts this off when it has finished.
                with suppress(RuntimeError):  # The system may allow no more threads.
                    threading.Thread(target=self._measure_quietly, args=[pid], daemon=True).start()
            else:
                self._measure(pid)
        return max(self._sizes, default=None)

    def _measure(self, pid: int) -> None:
        """The kernel walks the page tables to answer, which takes milliseconds for a gigabyte."""
        cpu = time.thread_time()
        if size := machine.private_memory(pid):
            self._sizes = [*self._sizes[-3:], size]
            cpu = time.thread_time() - cpu
            self._is_slow, self._measure_at = cpu > _SLOW, time.perf_counter() + 500 * cpu

    def _measure_quietly(self, pid: int) -> None:
        with suppress(OSError):  # Out of descriptors. The loader reports that where it matters.
            self._measure(pid)
