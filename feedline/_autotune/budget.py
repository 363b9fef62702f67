"""How many workers and prefetched bytes the machine, and the user, allow."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from feedline._autotune.measures import Choices, Kind

MB = 1 << 20

# A loop with no step would take workers without end. `max_workers` replaces these.
_MOST = {"inline": 0, "thread": 256, "process": 128, "remote": 256}
_UNMEASURED_WORKER = 512 * MB  # a fresh interpreter that has imported a framework


class Cap(NamedTuple):
    workers: int
    why: str


@dataclass
class Budget:
    """One rank's share of the machine. The tuner keeps the figures up to date."""

    choices: Choices
    cores: float
    steps: int | None = None  # batches in an epoch
    spare: float = math.inf  # bytes free above a safety margin; negative once inside the margin
    used: int = 0  # bytes in workers and slots when `spare` was read
    worker_bytes: int | None = None
    batch_bytes: float = 0.0
    share: float = math.inf  # bytes of the machine's memory that fall to this rank
    open_files: int | None = None  # the process's limit
    room: int | None = None  # for remote workers
    has_other_ranks: bool = False  # The step may then include a wait for the slowest rank.

    def cap(self, kind: Kind, cpu_share: float) -> Cap:
        """The most workers to grow to, if each spends `cpu_share` of its time on a core."""
        if kind == "remote":
            return self.hard_cap(kind, growing=True)
        # Workers that wait may outnumber the cores. Their bursts of CPU collide, the more so on
        # few cores, so it takes some extra to keep the cores busy.
        waiting = self.cores * (1 / cpu_share - 1) * (1 + 2 / math.sqrt(max(1, self.cores)))
        cores = Cap(math.ceil(self.cores) + int(waiting), "cores")
        return min(cores, self.hard_cap(kind, growing=True), key=lambda cap: cap.workers)

    def hard_cap(self, kind: Kind, growing: bool = False) -> Cap:
        """The most workers that may run at all. With `growing`, leave some memory to spare."""
        choices, default = self.choices, max(_MOST[kind], math.ceil(self.cores))
        limits = {
            "lanes": choices.lanes,
            "max_workers": choices.max_workers,
            "the default max_workers": default if choices.max_workers is None else None,
            "loading failed with more workers": choices.ceiling,
            "batches in an epoch": self.steps or None,
            "room in the cluster": self.room,
        }
        caps = [Cap(workers, why) for why, workers in limits.items() if workers is not None]
        if self.open_files and kind != "remote":  # Each worker takes one, and may open more.
            caps.append(Cap(self.open_files // 4, "open files"))
        each = max(1.0, self._worker(kind) + (choices.prefetch_factor or 2) * self.batch_bytes)
        caps += [
            Cap(int(size / each), why) for size, why in self._memory(growing) if size < math.inf
        ]
        workers, why = min(caps, key=lambda cap: cap.workers)
        return Cap(max(1, workers), why)

    def prefetch_bytes(self, kind: Kind, workers: int) -> float:
        """The memory left for batches once the workers have theirs."""
        return min(size for size, _ in self._memory(growing=True)) - workers * self._worker(kind)

    def _worker(self, kind: Kind) -> int:
        return (self.worker_bytes or _UNMEASURED_WORKER) if kind == "process" else 0

    def _memory(self, growing: bool) -> list[tuple[float, str]]:
        # A forked worker keeps growing as it touches its parent's pages, so use half at a time.
        spare = min(self.spare, self.spare / 2) if growing else self.spare
        sizes = [(min(self.used + spare, self.share * (0.9 if growing else 1)), "memory")]
        if self.choices.memory_limit is not None:
            sizes.append((self.choices.memory_limit * (0.9 if growing else 1), "memory_limit"))
        return sizes
