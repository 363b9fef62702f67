"""Holds a run's measurements in bounded memory, however long the run lasts."""

from __future__ import annotations

import copy
import math
from collections import deque
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from feedline._autotune.measures import Choices, LoopTiming, Settings, TaskTiming
from feedline._report.schema import CacheFigures, Index, SlowSample, Transport

MAX_PERIODS = 400
MAX_LISTED = 1000
MAX_TRACED = 4096
FIRST_PERIOD = 0.05  # Periods last this many seconds at first, and lengthen as the run does.


def ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


class Period(NamedTuple):
    """The counts and seconds of one part of the run."""

    start: float = 0.0
    end: float = 0.0
    worker_bytes: int = 0  # the highest reading
    slowest: tuple[float, Any] = (0.0, None)  # a sample's seconds and index, after the warm-up
    # All the fields below are sums.
    epochs: int = 0  # that began
    # These come from the training loop, as in LoopTiming.
    batches: int = 0
    samples: int = 0
    step: float = 0.0
    wait: float = 0.0
    blocked: float = 0.0
    handover: float = 0.0
    device: float = 0.0
    overlapped: float = 0.0
    startup: float = 0.0  # the part of `wait` spent on each epoch's first batches
    worker_seconds: float = 0.0  # the loop's time, multiplied by the number of workers
    # These come from the workers, as in TaskTiming.
    loaded: int = 0  # batches
    nbytes: int = 0
    wall: float = 0.0
    inline: float = 0.0  # the part of `wall` that was spent in the training process
    cpu: float = 0.0
    runnable: float = 0.0
    read: float = 0.0
    collate: float = 0.0
    pack: float = 0.0

    @property
    def seconds(self) -> float:
        """The time in the loop, which leaves out whatever happens between epochs."""
        return self.step + self.wait

    @property
    def wait_fraction(self) -> float:
        return ratio(self.wait, self.seconds)

    @property
    def throughput(self) -> float:
        return ratio(self.samples, self.seconds)

    @property
    def loading(self) -> float:
        """The loop's time that went on loading: waiting for workers, or doing their job."""
        return self.blocked + self.inline

    @property
    def asleep(self) -> float:
        """The time in which workers waited for storage, the network or a lock."""
        return max(0.0, self.wall - self.cpu - self.runnable)


def merge(*periods: Period) -> Period:
    starts, ends, worker_bytes, slowest, *columns = zip(*periods or [Period()], strict=True)
    extremes = min(starts), max(ends), max(worker_bytes), max(slowest, key=itemgetter(0))
    return Period(*extremes, *map(sum, columns))


@dataclass
class Context:
    """What the advice depends on, besides the timings and the tuner's choices."""

    cores: float = math.inf  # that this rank may use
    has_sampler: bool = False  # of the user's
    has_collate_fn: bool = False  # of the user's
    could_overlap_epochs: bool = False  # `overlap_epochs` is off, and would have an effect
    ignores_persistence: bool = False  # `persistent_workers=True` would have no effect
    thread_replaces_inline: bool = False  # This is Paddle's loader with `num_workers=0`.
    rules_out_workers: bool = False  # The dataset is an iterator, or is on an accelerator.
    copies_to: str = "the device"  # or "pinned memory"
    workers_are_forked: bool = False
    no_shared_memory: str = ""  # the reason, if worker processes can't use any
    unreadable_device: str = ""  # a device that can't be asked whether it is busy
    core_wait: float = 0.0  # When the loop could run, it lacked a core for this share of the time.
    is_gil_busy: bool = False  # Worker threads have lately had to queue for the GIL.


class Run:
    """Everything recorded about one loader. Times come from ``time.perf_counter()``."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.limit: str | None = None  # what stops the pool from growing
        self.context = Context()
        self.origin = math.inf  # the start of the first epoch
        self.periods: list[Period] = []
        self._period_length = FIRST_PERIOD
        # A worker's size is its private memory. It is 0 until it has been measured.
        self.worker_bytes = self.peak_worker_bytes = 0
        self.memory_growth = (0, 0)  # a worker's size before and after its largest steady rise
        self.slot_bytes = self.peak_slot_bytes = 0
        self.caches: list[CacheFigures] = []
        self.bytes_to_cache = 0  # the dataset's size, if a cache would fit in memory and help
        self.slowest: list[SlowSample] = []
        # These four are counted in full, but listed only up to MAX_LISTED.
        self.epoch_count = self.decision_count = self.fault_count = self.skipped_count = 0
        self.epochs: deque[tuple[float, int]] = deque(maxlen=MAX_LISTED)
        self.decisions: deque[tuple[float, Settings, str]] = deque(maxlen=MAX_LISTED)
        self.faults: deque[tuple[float, str]] = deque(maxlen=MAX_LISTED)
        self.skipped: dict[Index, str] = {}
        # The trace shows the latest timings one by one.
        self.tasks: deque[tuple[float, int, TaskTiming]] = deque(maxlen=MAX_TRACED)
        self.deliveries: deque[tuple[float, LoopTiming]] = deque(maxlen=MAX_TRACED)

    def snapshot(self) -> Run:
        """Return a copy that later measurements won't change."""
        run = copy.copy(self)
        vars(run).update({name: copy.copy(value) for name, value in vars(self).items()})
        return run

    def add(self, period: Period) -> None:
        """Extend the last period, or start another. At MAX_PERIODS, neighbours are merged."""
        periods = self.periods
        if periods and periods[-1].seconds < self._period_length:
            # A pause between epochs stays a gap, if it is long enough to see.
            visible = 4 * (period.end - periods[0].start) / MAX_PERIODS
            if period.start - periods[-1].end <= visible:
                periods[-1] = merge(periods[-1], period)
                return
        if len(periods) == MAX_PERIODS:
            periods[:] = map(merge, periods[::2], periods[1::2])
            self._period_length = self.totals.seconds / len(periods)
        periods.append(period)

    def since(self, time: float) -> float:
        """Return the seconds from the first epoch's start, or 0 for an earlier time."""
        return max(0.0, time - self.origin)

    @property
    def settings(self) -> Settings | None:
        return self.decisions[-1][1] if self.decisions else None

    @property
    def workers(self) -> int:
        return self.settings.workers if self.settings else self.choices.workers or 0

    @property
    def is_short_of_memory(self) -> bool:
        return self.limit in ("memory", "memory_limit")

    @property
    def transport(self) -> Transport | None:
        """How batches get from the workers to the loop. None if they are loaded in its process."""
        kind = self.settings.kind if self.settings else None
        if kind == "process":
            return "sockets" if self.context.no_shared_memory else "shared memory"
        return "Ray's object store" if kind == "remote" else None

    @property
    def totals(self) -> Period:
        return merge(*self.periods)

    @property
    def later_half(self) -> Period:
        """The later half of the run, which leaves out start-up and the tuner's search."""
        left, parts = self.totals.seconds / 2, []
        for period in reversed(self.periods):
            parts.append(period)
            left -= period.seconds
            if left <= 0:
                break
        return merge(*parts)
