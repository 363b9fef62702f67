"""A run's measurements, kept in bounded memory however long it lasts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from feedline._autotune.measures import Choices, LoopTiming, Settings, TaskTiming

MAX_PERIODS = 400
FIRST_PERIOD = 0.05  # seconds; periods lengthen as the run does


def ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


class Totals(NamedTuple):
    """Counts and seconds over a stretch of the run."""

    # In the training loop, as in LoopTiming.
    batches: int = 0
    samples: int = 0
    step: float = 0.0
    wait: float = 0.0
    blocked: float = 0.0
    handover: float = 0.0
    device: float = 0.0
    startup: float = 0.0  # the part of `wait` spent on each epoch's first batches
    staffed: float = 0.0  # worker-seconds that were on offer
    # In the workers, as in TaskTiming.
    loaded: int = 0  # batches
    nbytes: int = 0
    wall: float = 0.0
    cpu: float = 0.0
    runnable: float = 0.0
    read: float = 0.0
    collate: float = 0.0
    pack: float = 0.0

    @property
    def seconds(self) -> float:
        """Time in the loop, which leaves out whatever happens between epochs."""
        return self.step + self.wait

    @property
    def wait_fraction(self) -> float:
        return ratio(self.wait, self.seconds)

    @property
    def throughput(self) -> float:
        return ratio(self.samples, self.seconds)

    @property
    def asleep(self) -> float:
        """Time in which workers had a task but needed no core: storage, the network, locks."""
        return max(0.0, self.wall - self.cpu - self.runnable)


def total(parts: Iterable[Totals]) -> Totals:
    return Totals(*map(sum, zip(*parts, strict=True)))


class Period(NamedTuple):
    """One point on the plots."""

    start: float
    end: float
    totals: Totals
    worker_bytes: int  # the most seen


class Timeline:
    """The whole run as at most MAX_PERIODS periods: neighbours merge when it fills."""

    def __init__(self) -> None:
        self.periods: list[Period] = []
        self.length = FIRST_PERIOD

    def add(self, period: Period) -> None:
        """Extend the last period, or start another once that has run its length."""
        periods = self.periods
        if periods and periods[-1].totals.seconds < self.length:
            # A pause between epochs stays a gap, if it is long enough to see.
            visible = 4 * (period.end - periods[0].start) / MAX_PERIODS
            if period.start - periods[-1].end <= visible:
                periods[-1] = merge(periods[-1], period)
                return
        if len(periods) == MAX_PERIODS:
            periods[:] = map(merge, periods[::2], periods[1::2])
            self.length = sum(each.totals.seconds for each in periods) / len(periods)
        periods.append(period)


def merge(a: Period, b: Period) -> Period:
    totals = total((a.totals, b.totals))
    return Period(a.start, max(a.end, b.end), totals, max(a.worker_bytes, b.worker_bytes))


Index = int | str  # a sample's index as JSON can hold it


class Decision(NamedTuple):
    time: float
    settings: Settings
    reason: str


class SlowSample(NamedTuple):
    seconds: float
    sample: Index
    warming_up: bool  # in its worker's first task, so the sample may not be to blame


class Memory(NamedTuple):
    """In bytes. A worker's is its private memory, and 0 until it has been measured."""

    worker: int = 0
    worker_first: int = 0
    worker_peak: int = 0
    rises: int = 0  # how many readings set a clearly higher peak
    slots: int = 0
    slots_peak: int = 0


class Run(NamedTuple):
    """Everything recorded, at one moment. Times are on the clock of `origin`."""

    choices: Choices
    settings: Settings | None
    limit: str | None
    no_shared_memory: str  # the reason, if worker processes can't use any
    origin: float
    periods: Sequence[Period]
    memory: Memory
    slowest: Sequence[SlowSample]
    # Each of these is counted in full, and listed up to a bound.
    epoch_count: int
    epochs: Sequence[tuple[float, int]]
    decision_count: int
    decisions: Sequence[Decision]
    fault_count: int
    faults: Sequence[tuple[float, str]]
    skipped_count: int
    skipped: Sequence[tuple[Index, str]]
    # The latest few thousand, for the trace.
    tasks: Sequence[tuple[float, int, TaskTiming]]
    deliveries: Sequence[tuple[float, LoopTiming]]

    def since(self, time: float) -> float:
        """Seconds from the first epoch's start; 0 for what was decided before it."""
        return max(0.0, time - self.origin)

    @property
    def workers(self) -> int:
        return self.settings.workers if self.settings else self.choices.workers or 0

    @property
    def transport(self) -> str | None:
        """How batches get from the workers to the loop. None if they are loaded in its process."""
        local = "sockets" if self.no_shared_memory else "shared memory"
        transports = {"process": local, "remote": "Ray's object store"}
        return transports.get(self.settings.kind) if self.settings else None

    @property
    def totals(self) -> Totals:
        return total(period.totals for period in self.periods)

    @property
    def lately(self) -> Totals:
        """The later half of the run, when start-up and the tuner's search are behind it."""
        left = self.totals.seconds / 2
        parts = []
        for period in reversed(self.periods):
            parts.append(period.totals)
            left -= period.totals.seconds
            if left <= 0:
                break
        return total(parts)
