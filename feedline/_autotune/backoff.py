"""What the tuner has tried in vain, so that it doesn't swing back and forth."""

from __future__ import annotations

from typing import NamedTuple

_FIRST_HOLD = 10.0  # seconds; four times as long whenever the same lesson is learned again
_LONGEST_HOLD = 1800.0


class Load(NamedTuple):
    """The work as it was when a lesson was learned, in seconds per batch."""

    cost: float
    pace: float
    error: float  # of the cost, as a share of it

    def resembles(self, other: Load) -> bool:
        # A step that is a sliver of the cost may change tenfold and mean nothing.
        sliver = max(self.cost, other.cost) / 50
        return _near(self.cost, other.cost, 1.6 + 3 * (self.error + other.error)) and _near(
            self.pace + sliver, other.pace + sliver, 1.6
        )


def _near(a: float, b: float, ratio: float) -> bool:
    return max(a, b) <= ratio * min(a, b)


class _Lesson(NamedTuple):
    workers: int
    load: Load
    hold: float
    until: float


class Backoff:
    """Worker counts by topic. Each lapses in time, and holds only for work like its own."""

    def __init__(self) -> None:
        self._lessons: dict[str, _Lesson] = {}
        self._now = 0.0

    def age(self, seconds: float) -> None:
        """Time here is the loop's own, so that a pause wears out no lesson."""
        self._now += seconds

    def learn(self, topic: str, workers: int, load: Load) -> None:
        hold = _FIRST_HOLD
        if (old := self._lessons.get(topic)) and old.load.resembles(load):
            hold = old.hold if self._now < old.until else min(4 * old.hold, _LONGEST_HOLD)
        self._lessons[topic] = _Lesson(workers, load, hold, self._now + hold)

    def recall(self, topic: str, load: Load, lapsed: bool = False) -> int | None:
        lesson = self._lessons.get(topic)
        if lesson and (lapsed or self._now < lesson.until) and lesson.load.resembles(load):
            return lesson.workers
        return None
