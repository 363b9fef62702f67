"""What feedline must reach, as ratios to figures from the same race."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from bench.consumer import Result

EQUAL = 0.05  # Closer than this is noise.
RIVALS = ("torch", "paddle", "grain", "spdl")
THREADS = "feedline-threads"  # feedline, once the dataset says that it is thread-safe
UNJUDGED = ("", "not run")

Row = Mapping[str, Result]


def verdict(met: bool) -> str:
    return "met" if met else "missed"


def _best_peer(row: Row) -> str | None:
    return max((name for name in RIVALS if name in row), key=lambda n: row[n].rate, default=None)


@dataclass(frozen=True)
class OverPeers:
    ratio: float
    of: str = "feedline"

    def __str__(self) -> str:
        return f"{self.ratio:g} times the best peer" + (self.of == THREADS) * ", if thread-safe"

    def judge(self, row: Row) -> tuple[str, str]:
        if self.of not in row or not (peer := _best_peer(row)):
            return UNJUDGED
        ratio = row[self.of].rate / row[peer].rate
        return f"{ratio:.2f} times {peer}", verdict(ratio >= self.ratio * (1 - EQUAL))


@dataclass(frozen=True)
class OfCeiling:
    """The share is itself the allowance, so none is added."""

    share: float

    def __str__(self) -> str:
        return f"{self.share:.0%} of the ceiling"

    def judge(self, row: Row) -> tuple[str, str]:
        if "feedline" not in row or "ceiling" not in row:
            return UNJUDGED
        share = row["feedline"].rate / row["ceiling"].rate
        return f"{share:.1%}", verdict(share >= self.share)


@dataclass(frozen=True)
class OfPeerMemory:
    share: float

    def __str__(self) -> str:
        return f"{self.share:.0%} of the best peer's memory, if thread-safe"

    def judge(self, row: Row) -> tuple[str, str]:
        if THREADS not in row or not (peer := _best_peer(row)):
            return UNJUDGED
        ours, theirs = row[THREADS], row[peer]
        share = ours.memory / theirs.memory
        added = (ours.memory - ours.memory_before) / (theirs.memory - theirs.memory_before)
        measured = f"{share:.0%} of {peer}'s ({added:.0%} without the imports and the dataset)"
        return measured, verdict(share <= self.share * (1 + EQUAL))


@dataclass(frozen=True)
class MostWorkers:
    count: int

    def __str__(self) -> str:
        return f"at most {self.count} workers"

    def judge(self, row: Row) -> tuple[str, str]:
        if "feedline" not in row:
            return UNJUDGED
        return str(row["feedline"].workers), verdict(row["feedline"].workers <= self.count)


TARGETS: dict[str, list[OverPeers | OfCeiling | OfPeerMemory | MostWorkers]] = {
    "tiny": [OverPeers(3)],
    "large": [OverPeers(1.8), OfCeiling(0.8)],
    "jpeg": [OverPeers(1), OfCeiling(0.9)],
    "text": [OverPeers(1), OfCeiling(0.9)],
    "remote": [OverPeers(1), OverPeers(3, THREADS), OfPeerMemory(0.2)],
    "stragglers": [OfCeiling(0.95), MostWorkers(12)],
    "short": [OverPeers(1.5)],
}
