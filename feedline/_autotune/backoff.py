"""Remembers what the tuner has tried without success, so that it doesn't swing back and forth."""

from __future__ import annotations

from feedline._autotune.window import Window

_FIRST_HOLD = 10.0  # seconds; four times as long whenever the same change fails again
_LONGEST_HOLD = 1800.0


class Backoff:
    """For each kind of change, the worker count that failed. It applies only to similar work."""

    def __init__(self) -> None:
        self.now = 0.0  # This clock counts only the loop's time, so nothing expires in a pause.
        # Each holds the count, the timings then, the seconds that it is held for, and their end.
        self._failures: dict[str, tuple[int, Window, float, float]] = {}

    def record(self, change: str, workers: int, window: Window) -> None:
        hold = _FIRST_HOLD
        if self.failed_count(change, window, even_expired=True) is not None:
            _, _, held, until = self._failures[change]
            hold = held if self.now < until else min(4 * held, _LONGEST_HOLD)
        self._failures[change] = workers, window, hold, self.now + hold

    def failed_count(self, change: str, window: Window, even_expired: bool = False) -> int | None:
        if change not in self._failures:
            return None
        workers, earlier, _, until = self._failures[change]
        is_held = even_expired or self.now < until
        return workers if is_held and _is_similar(earlier, window) else None


def _is_similar(a: Window, b: Window) -> bool:
    # A step that is tiny beside the cost may change tenfold and mean nothing.
    tiny = max(a.cost, b.cost) / 50
    costs, paces = (a.cost, b.cost), (a.pace() + tiny, b.pace() + tiny)
    tolerance = 1.6 + 3 * (a.error + b.error)
    return max(costs) <= tolerance * min(costs) and max(paces) <= 1.6 * min(paces)
