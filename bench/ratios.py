"""Compares two contenders that ran in turns."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Ratio(NamedTuple):
    """The ratio of two medians, and the least and greatest ratio within one round of runs."""

    value: float
    least: float
    greatest: float

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
        rounds = [our / their for our, their in zip(ours, theirs, strict=False)]
        value = statistics.median(ours) / statistics.median(theirs)
        return cls(value, min(value, *rounds), max(value, *rounds))

    def __str__(self) -> str:
        digits = 2 if self.value < 10 else 0
        return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(*self, d=digits)

    def at_least(self, target: float) -> list[str]:
        """Two cells of a table: this ratio, and the target with its verdict."""
        return [str(self), f"{target:g}: {verdict(self.value >= target)}"]


def verdict(met: bool) -> str:
    return "met" if met else "missed"
