"""Collects the loader's measurements, cheaply enough to be always on."""

from __future__ import annotations

import logging
import operator
import threading
import time
from collections import deque
from typing import Any, TypeVar

from feedline._autotune.measures import Choices, LoopTiming, PoolState, Settings, TaskTiming
from feedline._report.history import (
    FIRST_PERIOD,
    Decision,
    Index,
    Memory,
    Period,
    Run,
    SlowSample,
    Timeline,
    Totals,
)
from feedline._report.report import Report
from feedline._report.text import describe

T = TypeVar("T")

MAX_LISTED = 1000  # epochs, decisions, faults and skipped samples, each
MAX_TRACED = 4096
MIN_PENDING, MAX_PENDING = 8, 512
MOST_DELAY = 0.4  # seconds
MAX_TEXT = 500
MAX_SLOWEST = 10
MAX_WARMING_UP = 3  # or every worker's first sample would crowd out the slow ones
RISE = 1 << 20

_logger = logging.getLogger("feedline")


class Recorder:
    """One loader's record, across epochs. Times come from ``time.perf_counter()``.

    The two calls made per task only append to a queue. The queues are summed a column at a time,
    a few times a second, which is far cheaper than adding up each task's fields as it comes.
    """

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.quiet = False  # a throwaway loader's decisions are not worth logging
        self.no_shared_memory = ""  # the reason, if worker processes can't use any
        self._lock = threading.RLock()  # a report may be asked for from any thread
        self._new_tasks: deque[tuple[float, int, TaskTiming]] = deque()
        self._new_deliveries: deque[tuple[float, LoopTiming]] = deque()
        self._due = 0.0
        self._origin: float | None = None
        self._folded = 0.0  # the time up to which the timeline reaches
        self._starting = False  # the epoch's first batch is still to come
        self._timeline = Timeline()
        self._settings: Settings | None = None
        self._limit: str | None = None
        self._memory = Memory()
        self._slowest: list[SlowSample] = []
        self._tasks: deque[tuple[float, int, TaskTiming]] = deque(maxlen=MAX_TRACED)
        self._deliveries: deque[tuple[float, LoopTiming]] = deque(maxlen=MAX_TRACED)
        self._epochs: deque[tuple[float, int]] = deque(maxlen=MAX_LISTED)
        self._decisions: deque[Decision] = deque(maxlen=MAX_LISTED)
        self._faults: deque[tuple[float, str]] = deque(maxlen=MAX_LISTED)
        self._skipped: dict[Index, str] = {}
        self._epoch_count = self._decision_count = self._fault_count = self._skipped_count = 0

    def begin_epoch(self, now: float, epoch: int) -> None:
        with self._lock:
            self._fold()
            if self._origin is None:
                self._origin = now
                for number, decision in enumerate(self._decisions):
                    as_asked = number == 0 and self.choices.workers is not None
                    self._log(decision, logging.DEBUG if as_asked else logging.INFO)
            self._folded = now
            self._starting = True
            self._epoch_count += 1
            self._epochs.append((now, epoch))

    def task_done(self, now: float, worker: int, timing: TaskTiming) -> None:
        """`now` is when the worker finished the task."""
        self._new_tasks.append((now, worker, timing))
        if len(self._new_tasks) >= MAX_PENDING:
            self._fold()

    def delivered(self, now: float, timing: LoopTiming) -> None:
        self._new_deliveries.append((now, timing))
        # After a long step the caches are cold, and folding costs as much as handing over a batch.
        pending = len(self._new_deliveries)
        worth_it = pending >= MIN_PENDING or now >= self._due + MOST_DELAY
        if (now >= self._due and worth_it) or pending >= MAX_PENDING:
            self._due = now + FIRST_PERIOD
            self._fold()

    def reviewed(
        self, now: float, pool: PoolState, worker_bytes: int | None, limit: str | None
    ) -> None:
        """`worker_bytes` is one worker's private memory; `limit` is what stops the pool growing."""
        with self._lock:
            self._limit = limit
            old = self._memory
            new = old._replace(
                slots=pool.slot_bytes, slots_peak=max(old.slots_peak, pool.slot_bytes)
            )
            if worker_bytes:
                new = new._replace(
                    worker=worker_bytes,
                    worker_first=old.worker_first or worker_bytes,
                    worker_peak=max(old.worker_peak, worker_bytes),
                    rises=old.rises + (0 < old.worker_peak < worker_bytes - RISE),
                )
            self._memory = new

    def decided(self, settings: Settings, reason: str) -> None:
        """Also logs it, though not before the loader is first iterated."""
        decision = Decision(time.perf_counter(), settings, _printable(reason))
        with self._lock:
            self._fold()  # what came before ran under the old settings
            before, self._settings = self._settings, settings
            self._decision_count += 1
            self._decisions.append(decision)
        if self._origin is not None:
            # Prefetching is adjusted too often to be news.
            same_pool = before is not None and before[:2] == settings[:2]
            self._log(decision, logging.DEBUG if same_pool else logging.INFO)

    def fault(self, message: str) -> None:
        with self._lock:
            self._fault_count += 1
            self._faults.append((time.perf_counter(), _shorten(message)))

    def skipped(self, index: Any, error: str) -> None:
        """Every skip is counted; a sample that fails in each epoch is listed once."""
        with self._lock:
            self._skipped_count += 1
            if len(self._skipped) < MAX_LISTED:
                self._skipped[_plain(index)] = _shorten(error)

    def report(self) -> Report:
        with self._lock:
            self._fold()
            run = Run(
                choices=self.choices,
                settings=self._settings,
                limit=self._limit,
                no_shared_memory=self.no_shared_memory,
                origin=time.perf_counter() if self._origin is None else self._origin,
                periods=tuple(self._timeline.periods),
                memory=self._memory,
                slowest=tuple(self._slowest),
                epoch_count=self._epoch_count,
                epochs=tuple(self._epochs),
                decision_count=self._decision_count,
                decisions=tuple(self._decisions),
                fault_count=self._fault_count,
                faults=tuple(self._faults),
                skipped_count=self._skipped_count,
                skipped=tuple(self._skipped.items()),
                tasks=tuple(self._tasks),
                deliveries=tuple(self._deliveries),
            )
        return Report(run)

    def _log(self, decision: Decision, level: int) -> None:
        if not self.quiet:
            _logger.log(level, "%s: %s", describe(decision.settings), decision.reason)

    def _fold(self) -> None:
        """Move the queued measurements into the timeline."""
        with self._lock:
            tasks, deliveries = _drain(self._new_tasks), _drain(self._new_deliveries)
            if not tasks and not deliveries:
                return
            start = self._folded
            sums: dict[str, Any] = {}
            if tasks:
                sums |= self._fold_tasks([timing for _, _, timing in tasks])
                self._tasks += tasks
            if deliveries:
                sums |= self._fold_deliveries([timing for _, timing in deliveries])
                self._deliveries += deliveries
                self._folded = max(start, deliveries[-1][0])
            worker_bytes = self._memory.worker
            self._timeline.add(Period(start, self._folded, Totals(**sums), worker_bytes))

    def _fold_tasks(self, timings: list[TaskTiming]) -> dict[str, Any]:
        columns = dict(zip(TaskTiming._fields, zip(*timings, strict=True), strict=True))
        for slowest, first in zip(columns["slowest"], columns["first"], strict=True):
            kept = self._slowest
            if slowest and (len(kept) < MAX_SLOWEST or slowest[0] > kept[-1].seconds):
                self._rank(SlowSample(slowest[0], _plain(slowest[1]), first))
        names = ("nbytes", "wall", "cpu", "runnable", "read", "collate", "pack")
        return {"loaded": sum(columns["batches"])} | {name: sum(columns[name]) for name in names}

    def _fold_deliveries(self, timings: list[LoopTiming]) -> dict[str, Any]:
        columns = dict(zip(LoopTiming._fields, zip(*timings, strict=True), strict=True))
        sums = {name: sum(columns[name]) for name in columns if name in Totals._fields}
        workers = self._settings.workers if self._settings else self.choices.workers or 0
        workers = min(workers, self.choices.lanes or workers)  # the others can't be given work
        sums["staffed"] = workers * (sums["step"] + sums["wait"])
        if self._starting:
            self._starting = False
            sums["startup"] = timings[0].wait
        return sums

    def _rank(self, sample: SlowSample) -> None:
        kept: dict[Index, SlowSample] = {}
        warming_up = 0
        for each in sorted([*self._slowest, sample], key=lambda each: -each.seconds):
            warming_up += each.warming_up
            if not each.warming_up or warming_up <= MAX_WARMING_UP:
                kept.setdefault(each.sample, each)
        self._slowest = list(kept.values())[:MAX_SLOWEST]


def _drain(queue: deque[T]) -> list[T]:
    """Empty a queue that another thread may be appending to."""
    return [queue.popleft() for _ in range(len(queue))]


def _plain(index: Any) -> Index:
    try:
        return operator.index(index)
    except TypeError:
        return _shorten(str(index))


def _shorten(text: str) -> str:
    return _printable(text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 3] + "...")


def _printable(text: str) -> str:
    """A file's name that isn't valid Unicode may turn up as an index or in an error."""
    return text.encode(errors="backslashreplace").decode()
