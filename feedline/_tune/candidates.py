"""Times one worker count after another within a time budget, and explains the choice."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from feedline._autotune.budget import Budget
from feedline._autotune.host import Host
from feedline._autotune.measures import Choices, Kind
from feedline._system.units import count, duration, number, percent
from feedline._tune import search
from feedline._tune.measure import Counters, OpenLoader, Reading, measure
from feedline._tune.result import Candidate, Tuning

SHARES = 15  # The budget is divided by this for each timing, unless batches are too slow for that.
REPEATS = 2
RELIABLE = 2.0  # seconds of timing after which a repeat adds little


def time_candidates(
    open_loader: OpenLoader,
    *,
    steps: int,
    seconds: float,
    step_time: float = 0.0,
    current: int | None = None,
    length: int | None = None,
    max_workers: int | None = None,
    memory_limit: int | None = None,
    allow_inline: bool = False,
    announce: Callable[[int], None] | None = None,
) -> Tuning:
    """Time worker counts on up to `steps` batches each, for about `seconds` in all.

    `current` is the count in use. It is timed first, so it is kept if there is no time to try
    others. `length` is the number of batches in an epoch, which caps the number of workers.
    `announce` is called with each count before that count is timed.
    """
    start, host = time.perf_counter(), Host()
    choices = Choices(kinds=(), max_workers=max_workers, memory_limit=memory_limit)
    budget = Budget(choices, host.cores(), min(steps, length or steps), host.spare_memory())
    timings = _Timings(budget, step_time)
    first = 1 if current is None else current
    if max_workers is not None:
        first = min(first, max_workers)

    if length == 0:
        return Tuning(first, "there are no batches to time", (), step_time, 0.0)

    def left() -> float:
        return seconds - (time.perf_counter() - start)

    finished = False
    for workers in _plan(timings, first, allow_inline, lambda: left() / timings.cost):
        if timings.readings and left() < timings.cost:
            break
        if announce:
            announce(workers)
        reading = measure(open_loader, workers, steps, seconds / SHARES, left())
        if reading is None:
            break
        timings.add(workers, reading)
    else:
        finished = True

    table, took = timings.table(), time.perf_counter() - start
    if not table:
        return Tuning(first, f"no batch came in {duration(took)} of timing", (), step_time, took)
    chosen = search.choose(table, step_time)
    reason = _explain(chosen, table, step_time) + ", before time ran out" * (not finished)
    return Tuning(chosen.num_workers, reason, table, step_time, took)


def _plan(
    timings: _Timings, first: int, allow_inline: bool, timings_left: Callable[[], float]
) -> Iterator[int]:
    """The counts to time, the most useful first. Each is timed before the next is asked for."""
    yield first
    if timings.budget.choices.max_workers == 0:
        return
    if not first:
        yield 1
    while workers := search.more(timings.table(), timings.budget, timings.kind, timings_left()):
        yield workers
    if allow_inline and first:
        yield 0
    while workers := search.fewer(timings.table()):
        yield workers
    for _ in range(REPEATS):
        for workers in search.contenders(timings.table()):
            # A repeat is optional. The search counts as finished if there is no time for it.
            if timings_left() > 1.5 and timings.total(workers).seconds < RELIABLE:
                yield workers


class _Timings:
    """The readings so far, and what they imply."""

    def __init__(self, budget: Budget, step_time: float) -> None:
        self.budget, self.step_time = budget, step_time
        self.readings: dict[int, list[Reading]] = {}
        self.kind: Kind = "thread"
        self.cost = 1e-9  # the least that another timing is likely to take, in seconds

    def add(self, workers: int, reading: Reading) -> None:
        self.readings.setdefault(workers, []).append(reading)
        budget = self.budget
        budget.worker_bytes = max(budget.worker_bytes or 0, reading.worker_bytes or 0) or None
        budget.batch_bytes = max(budget.batch_bytes, reading.batch_bytes)
        if reading.processes:
            self.kind = "process"
        self.cost = max(reading.least, 1e-9)

    def total(self, workers: int) -> Counters:
        each = (reading.timed for reading in self.readings[workers])
        return Counters._make(map(sum, zip(*each, strict=True)))

    def table(self) -> tuple[Candidate, ...]:
        return tuple(map(self._row, sorted(self.readings)))

    def _row(self, workers: int) -> Candidate:
        total, latest = self.total(workers), self.readings[workers][-1]
        # The step is allowed for rather than slept through, so a slow one costs no budget.
        # Workers load during it; only the training process's share of a batch is added to it.
        stepping = total.batches * self.step_time
        looping = (
            max(total.seconds, stepping + total.trainer) if workers else stepping + total.seconds
        )
        return Candidate(
            num_workers=workers,
            samples_per_second=total.samples / total.seconds,
            loop_samples_per_second=total.samples / looping,
            wait_fraction=1 - stepping / looping,
            cores=latest.cores,
            memory=latest.worker_bytes and latest.worker_bytes * workers,
            batches=total.batches,
        )


def _explain(chosen: Candidate, table: tuple[Candidate, ...], step_time: float) -> str:
    rate = f"{number(chosen.loop_samples_per_second)} samples/s"
    if step_time:
        rate += f" with a step of {duration(step_time)}, waiting {percent(chosen.wait_fraction)}"
    if len(table) == 1:
        return f"{rate}. No other count was timed"
    best = all(chosen.loop_samples_per_second >= row.loop_samples_per_second for row in table)
    rank = "the fastest" if best else "the lowest count that comes close to the fastest"
    return f"{rate}. That is {rank} of the {count(len(table), 'count')} timed on a subset"
