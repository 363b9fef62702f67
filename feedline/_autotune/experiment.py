"""Judges whether a change of workers made the loop faster."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from feedline._autotune.measures import Settings
from feedline._autotune.window import Window

STARVED = 0.01  # the share of its time that a fed loop may spend blocked
GAIN = 1.05  # the least speed-up that is worth more workers
_LONGEST = 0.6  # seconds after which even a close result is judged


@dataclass
class Experiment:
    """The settings before a change, and the loop's timings before and after it."""

    old: Settings
    before: Window
    after: Window = field(default_factory=Window)

    def periods(self, new: Settings) -> tuple[float, float]:
        """The time per batch before and since, worked out in the same way."""
        old, before, after = self.old, self.before, self.after
        # If the workers were enough on average, only the loop's real wait can show a gain.
        enough = before.cost < old.workers * before.pace() and new.workers > old.workers
        if enough or (_steady(before, old) and _steady(after, new)):
            return before.period, after.period
        return _sustained(before, old), _sustained(after, new)

    def verdict(self, new: Settings) -> bool | None:
        """Whether to keep the change. None means that more timings are needed."""
        old, after = self.old, self.after
        was, now = self.periods(new)
        gain, doubt = was / now, math.hypot(self.before.error, after.error)
        if gain > 1.25 + doubt:
            return True
        if after.delivered < new.workers and not after.whole_epochs:
            return None  # Workers that began together deliver together, so wait for them all.
        if gain < 0.8 - 2 * doubt:
            return False
        if after.seconds < _LONGEST or after.delivered < 8:
            return None
        if new.kind == "inline" or (new.kind == old.kind and new.workers < old.workers):
            return gain > 0.98 - min(doubt, 0.015)
        if after.blocked_share <= STARVED:  # The loop is fed, but its step may have slowed down.
            noise = 2 * math.hypot(self.before.step_error, after.step_error)
            if abs(gain - 0.98) < noise and after.seconds < 4 * _LONGEST:
                return None
            return gain > 0.98 - noise
        return gain > GAIN - doubt / 2


@dataclass
class ExperimentAmongRanks(Experiment):
    """Adds workers to one of several ranks. The loop gets faster only once all have done so.

    So the workers are kept if batches cost no more than before. If they cost more, the ranks
    may be taking shared storage from each other, and then the loop itself has to show a gain.
    """

    uncontended_cost: float = math.inf

    def periods(self, new: Settings) -> tuple[float, float]:
        return _sustained(self.before, self.old), self.after.period

    def verdict(self, new: Settings) -> bool | None:
        after, (was, now) = self.after, self.periods(new)
        if after.delivered < new.workers and not after.whole_epochs:
            return None
        if after.cost <= 1.25 * self.uncontended_cost:
            return True
        if after.seconds < 2 * _LONGEST:  # The other ranks get time to grow too.
            return None
        return after.cost < GAIN * self.before.cost or was / now > 1.15


def period(window: Window, settings: Settings) -> float:
    """The best estimate of the time per batch that these settings keep up."""
    return window.period if _steady(window, settings) else _sustained(window, settings)


def _steady(window: Window, settings: Settings) -> bool:
    """Whether the window is so long that a filling or draining queue doesn't skew it."""
    return window.whole_epochs or window.delivered >= 10 * settings.depth * settings.group


def _sustained(window: Window, settings: Settings) -> float:
    """The period of the loop or of the workers, whichever is slower."""
    if settings.kind == "inline":
        return window.period
    return max(window.pace(), window.wall / window.loaded / settings.workers)
