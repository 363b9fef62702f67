"""Decides which worker count to time next, and which to choose. It measures nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence

from feedline._autotune.budget import Budget
from feedline._autotune.measures import Kind
from feedline._tune.result import Candidate

TOLERANCE = 0.05  # a gain smaller than this is not worth more workers
CLOSE = 0.2  # candidates this near the best are timed again
SATURATED = 0.9  # of the cores


def choose(table: Sequence[Candidate], step_time: float) -> Candidate:
    """The fewest workers within TOLERANCE of the best. `table` is in order of workers."""

    def score(row: Candidate) -> float:
        # Whatever the step turns out to be, workers overlap it and inline loading adds to it.
        # So with no step given, inline has to win clearly.
        unproven = not row.num_workers and not step_time
        return row.loop_samples_per_second * (1 - 2 * TOLERANCE * unproven)

    best = max(map(score, table))
    return next(row for row in table if score(row) >= best * (1 - TOLERANCE))


def more(table: Sequence[Candidate], budget: Budget, kind: Kind, timings_left: float) -> int | None:
    """A count above all those timed, or None if more workers are unlikely to help."""
    rows = [row for row in table if row.num_workers]
    top, cores = rows[-1], math.ceil(budget.cores)
    workers = top.num_workers
    # One count that gained nothing may be noise; two in a row are a plateau.
    if choose(rows, 0) not in rows[-2:] or _fed(top):
        return None
    if workers > cores and (top.cores or 0) > SATURATED * budget.cores:
        return None
    cpu_share = 1.0 if top.cores is None else min(1.0, max(top.cores / workers, 1e-3))
    useful = float(budget.cap(kind, cpu_share).workers)
    if top.wait_fraction < 1:  # there is a step, and only so many are needed to feed it
        useful = min(useful, 1.25 * workers / (1 - top.wait_fraction))
    # Double, or stride further when there is too little time left to get there by doubling.
    stride = max(2.0, max(1.0, useful / workers) ** (1 / max(1, int(timings_left) - 1)))
    following = round(workers * stride)
    if workers < cores < following and cpu_share > 0.5:
        following = cores  # where computing usually peaks
    following = min(following, budget.hard_cap(kind, growing=True).workers)
    return following if following > workers else None


def fewer(table: Sequence[Candidate]) -> int | None:
    """A count in the gap below the best so far, until that gap is too small to matter."""
    rows = [row for row in table if row.num_workers]
    chosen = choose(rows, 0).num_workers
    below = max((row.num_workers for row in rows if row.num_workers < chosen), default=0)
    if chosen - below <= max(1, chosen // 4):
        return None
    return max(below + 1, min(chosen - 1, round(math.sqrt(max(1, below) * chosen))))


def contenders(table: Sequence[Candidate]) -> list[int]:
    """The counts among which noise could have made the choice."""
    best = max(table, key=lambda row: row.loop_samples_per_second)
    if _fed(best):
        return []  # The step sets the speed, and it is known exactly.
    near = [
        row.num_workers
        for row in table
        if row.loop_samples_per_second >= best.loop_samples_per_second * (1 - CLOSE)
    ]
    return near if len(near) > 1 else []


def _fed(row: Candidate) -> bool:
    """Whether the loader has a tenth to spare over what the loop can take."""
    return row.samples_per_second > 1.1 * row.loop_samples_per_second and row.num_workers > 0
