"""Remembers what the tuner has tried without success, so that it doesn't swing back and forth."""

from __future__ import annotations

from typing import NamedTuple

_FIRST_HOLD = 10.0  # seconds; four times as long whenever the same change fails again
_LONGEST_HOLD = 1800.0


class Workload(NamedTuple):
    """The seconds that a batch takes to load and to use."""

    cost: float
    pace: float
    error: float  # of the cost, as a share of it

    def resembles(self, other: Workload) -> bool:
        # A step that is tiny beside the cost may change tenfold and mean nothing.
        tiny = max(self.cost, other.cost) / 50
        costs, paces = (self.cost, other.cost), (self.pace + tiny, other.pace + tiny)
        tolerance = 1.6 + 3 * (self.error + other.error)
        return max(costs) <= tolerance * min(costs) and max(paces) <= 1.6 * min(paces)


class Backoff:
    """For each kind of change, the worker count that failed. It applies only to a like workload."""

    def __init__(self) -> None:
        self.now = 0.0  # This clock counts only the loop's time, so nothing expires in a pause.
        # The count, its workload, for how many seconds it is held, and until when.
        self._failures: dict[str, tuple[int, Workload, float, float]] = {}

    def record(self, change: str, workers: int, load: Workload) -> None:
        hold = _FIRST_HOLD
        if self.failed_count(change, load, even_expired=True) is not None:
            _, _, held, until = self._failures[change]
            hold = held if self.now < until else min(4 * held, _LONGEST_HOLD)
        self._failures[change] = workers, load, hold, self.now + hold

    def failed_count(self, change: str, load: Workload, even_expired: bool = False) -> int | None:
        if change not in self._failures:
            return None
        workers, earlier, _, until = self._failures[change]
        return workers if (even_expired or self.now < until) and earlier.resembles(load) else None
