"""What feedline must reach, as ratios to figures from the same race."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bench.consumer import Result
from bench.ratios import Ratio, verdict

RIVALS = ("torch", "paddle", "grain", "spdl")
THREADS = "feedline-threads"  # feedline, once the dataset says that it is thread-safe
UNJUDGED = ("", "not run")

Row = Mapping[str, Sequence[Result]]  # each contender's runs, in the order of the rounds


def rates(runs: Sequence[Result]) -> list[float]:
    return [run.rate for run in runs]


def _best_peer(row: Row) -> str | None:
    peers = (name for name in RIVALS if name in row)
    return max(peers, key=lambda name: statistics.median(rates(row[name])), default=None)


@dataclass(frozen=True)
class OverPeers:
    ratio: float
    of: str = "feedline"

    def __str__(self) -> str:
        return f"{self.ratio:g} times the best peer" + (self.of == THREADS) * ", if thread-safe"

    def judge(self, row: Row) -> tuple[str, str]:
        if self.of not in row or not (peer := _best_peer(row)):
            return UNJUDGED
        ratio = Ratio.of(rates(row[self.of]), rates(row[peer]))
        return f"{ratio} times {peer}", verdict(ratio.value >= self.ratio)


@dataclass(frozen=True)
class OfCeiling:
    share: float

    def __str__(self) -> str:
        return f"{self.share:g} of the ceiling"

    def judge(self, row: Row) -> tuple[str, str]:
        if "feedline" not in row or "ceiling" not in row:
            return UNJUDGED
        share = Ratio.of(rates(row["feedline"]), rates(row["ceiling"]))
        return str(share), verdict(share.value >= self.share)


class LessMemory:
    def __str__(self) -> str:
        return "no more memory than the best peer, if thread-safe"

    def judge(self, row: Row) -> tuple[str, str]:
        if THREADS not in row or not (peer := _best_peer(row)):
            return UNJUDGED
        share = Ratio.of(*([run.memory for run in row[name]] for name in (THREADS, peer)))
        return f"{share} times {peer}", verdict(share.value <= 1)


@dataclass(frozen=True)
class MostWorkers:
    count: int

    def __str__(self) -> str:
        return f"at most {self.count} workers"

    def judge(self, row: Row) -> tuple[str, str]:
        if "feedline" not in row:
            return UNJUDGED
        workers = statistics.median_high(run.workers for run in row["feedline"])
        return str(workers), verdict(workers <= self.count)


TARGETS: dict[str, list[OverPeers | OfCeiling | LessMemory | MostWorkers]] = {
    "tiny": [OverPeers(1), OfCeiling(0.6)],
    "large": [OverPeers(1.8), OfCeiling(0.8)],
    "jpeg": [OverPeers(1), OfCeiling(0.9)],
    "text": [OverPeers(1), OfCeiling(0.9)],
    "remote": [OverPeers(1), OverPeers(1, THREADS), LessMemory()],
    "stragglers": [OfCeiling(0.95), MostWorkers(12)],
    "short": [OverPeers(1)],
}
