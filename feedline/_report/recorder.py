"""Collects the loader's measurements, cheaply enough to be always on."""

from __future__ import annotations

import logging
import math
import operator
import threading
import time
from collections import deque
from typing import Any, TypeVar

from feedline._autotune.measures import Choices, LoopTiming, PoolState, Settings, TaskTiming
from feedline._report.caches import CacheMeter
from feedline._report.history import FIRST_PERIOD, MAX_LISTED, Period, Run
from feedline._report.report import Report
from feedline._report.schema import Index, SlowSample
from feedline._report.text import describe

T = TypeVar("T")

MIN_PENDING, MAX_PENDING = 8, 512
MOST_DELAY = 0.4  # seconds
MAX_TEXT = 500
MAX_SLOWEST = 10
MAX_WARMING_UP = 3  # Otherwise every worker's first sample would crowd out the slow ones.
RISE, STEADY = 1 << 20, 3  # A worker grows steadily once it has risen by this much, this often.

_logger = logging.getLogger("feedline")


class Recorder:
    """Fills in one loader's `Run`, across epochs. Times come from ``time.perf_counter()``.

    The two calls made per task only append to a queue. The queues are summed a column at a time,
    a few times a second, which is far cheaper than adding up each task's fields as it comes.
    """

    def __init__(self, choices: Choices, dataset: Any = None) -> None:
        self.quiet = False  # If this is set, decisions are not logged.
        self._run, self._caches = Run(choices), CacheMeter(dataset)
        self.context = self._run.context  # The loader keeps this up to date.
        self._lock = threading.RLock()  # Any thread may ask for a report.
        self._new_tasks: deque[tuple[float, int, TaskTiming]] = deque()
        self._new_deliveries: deque[tuple[float, LoopTiming]] = deque()
        self._due = self._flushed_until = 0.0
        self._awaits_first_batch = False
        # Until a worker is past its first task, it may be growing only because it imports modules.
        self._is_warm = False
        self._first_bytes = self._highest_bytes = self._rises = 0  # of the present workers

    def begin_epoch(self, now: float, epoch: int) -> None:
        run = self._run
        with self._lock:
            self._flush()
            self._caches.begin_epoch()
            if not run.epoch_count:
                run.origin = now
                for number, (_, settings, reason) in enumerate(run.decisions):
                    as_asked = number == 0 and run.choices.workers is not None
                    self._log(settings, reason, logging.DEBUG if as_asked else logging.INFO)
            self._flushed_until, self._awaits_first_batch = now, True
            if not run.choices.persistent:
                self._is_warm = False
                self._first_bytes = self._highest_bytes = self._rises = 0
            run.epoch_count += 1
            run.epochs.append((now, epoch))

    def task_done(self, now: float, worker: int, timing: TaskTiming) -> None:
        """`now` is when the worker finished the task."""
        self._new_tasks.append((now, worker, timing))
        self._is_warm |= not timing.first
        if len(self._new_tasks) >= MAX_PENDING:
            self._flush()

    def delivered(self, now: float, timing: LoopTiming) -> None:
        self._new_deliveries.append((now, timing))
        # After a long step the caches are cold, and a flush costs as much as handing over a batch.
        pending = len(self._new_deliveries)
        worth_it = pending >= MIN_PENDING or now >= self._due + MOST_DELAY
        if (now >= self._due and worth_it) or pending >= MAX_PENDING:
            self._due = now + FIRST_PERIOD
            self._flush()

    def reviewed(self, pool: PoolState, worker_bytes: int | None, limit: str | None) -> None:
        """`worker_bytes` is one worker's private memory. `limit` is what stops the pool growing."""
        run = self._run
        with self._lock:
            run.limit, run.slot_bytes = limit, pool.slot_bytes
            run.peak_slot_bytes = max(run.peak_slot_bytes, pool.slot_bytes)
            if worker_bytes:
                run.worker_bytes = worker_bytes
                run.peak_worker_bytes = max(run.peak_worker_bytes, worker_bytes)
                if self._is_warm:
                    self._note_growth(worker_bytes)

    def decided(self, settings: Settings, reason: str) -> None:
        """Record and log a decision. The log waits until the loader is first iterated."""
        run, reason = self._run, _printable(reason)
        with self._lock:
            self._flush()  # The queued timings belong to the old settings.
            before = run.settings
            run.decision_count += 1
            run.decisions.append((time.perf_counter(), settings, reason))
        if run.epoch_count:
            # Prefetching is adjusted too often to be logged at the same level as the pool.
            same_pool = before is not None and before[:2] == settings[:2]
            self._log(settings, reason, logging.DEBUG if same_pool else logging.INFO)

    def fault(self, message: str) -> None:
        with self._lock:
            self._run.fault_count += 1
            self._run.faults.append((time.perf_counter(), _shorten(message)))

    def skipped(self, index: Any, error: str) -> None:
        """Every skip is counted, but a sample that fails in each epoch is listed once."""
        with self._lock:
            self._run.skipped_count += 1
            if len(self._run.skipped) < MAX_LISTED:
                self._run.skipped[_json_index(index)] = _shorten(error)

    def report(self) -> Report:
        with self._lock:
            self._flush()
            run = self._run.snapshot()
            self._caches.add_to(run)
        return Report(run)

    def _note_growth(self, worker_bytes: int) -> None:
        """One large allocation, such as a model, is no steady rise. That takes several readings."""
        self._rises += 0 < self._highest_bytes < worker_bytes - RISE
        self._first_bytes = self._first_bytes or worker_bytes
        self._highest_bytes = max(self._highest_bytes, worker_bytes)
        before, after = self._run.memory_growth
        if self._rises >= STEADY and self._highest_bytes - self._first_bytes > after - before:
            self._run.memory_growth = self._first_bytes, self._highest_bytes

    def _log(self, settings: Settings, reason: str, level: int) -> None:
        if not self.quiet:
            _logger.log(level, "%s: %s", describe(settings), reason)

    def _flush(self) -> None:
        """Sum the queued timings, and add them to the run."""
        run = self._run
        with self._lock:
            tasks, deliveries = _drain(self._new_tasks), _drain(self._new_deliveries)
            start = self._flushed_until
            sums = self._sum_tasks([timing for _, _, timing in tasks]) if tasks else {}
            if deliveries:
                sums |= self._sum_deliveries([timing for _, timing in deliveries])
                self._flushed_until = max(start, deliveries[-1][0])
            if sums:
                run.tasks += tasks
                run.deliveries += deliveries
                run.add(Period(start, self._flushed_until, run.worker_bytes, **sums))

    def _sum_tasks(self, timings: list[TaskTiming]) -> dict[str, Any]:
        columns = dict(zip(TaskTiming._fields, zip(*timings, strict=True), strict=True))
        longest: tuple[float, Any] = 0.0, None
        for slowest, first in zip(columns["slowest"], columns["first"], strict=True):
            if slowest and not first and slowest[0] > longest[0]:
                longest = slowest[0], _json_index(slowest[1])
            kept = self._run.slowest
            if slowest and (len(kept) < MAX_SLOWEST or slowest[0] > kept[-1]["seconds"]):
                seconds, index = slowest
                self._rank({"index": _json_index(index), "seconds": seconds, "warming_up": first})
        names = ("nbytes", "wall", "cpu", "runnable", "read", "collate", "pack")
        sums = {name: sum(columns[name]) for name in names}
        sums["inline"] = 0.0 if self._run.workers else sums["wall"]
        return {"loaded": sum(columns["batches"]), "slowest": longest, **sums}

    def _sum_deliveries(self, timings: list[LoopTiming]) -> dict[str, Any]:
        columns = dict(zip(LoopTiming._fields, zip(*timings, strict=True), strict=True))
        sums = {name: sum(columns[name]) for name in columns if name in Period._fields}
        # A stream has no work for more workers than it has lanes.
        workers = min(self._run.workers, self._run.choices.lanes or math.inf)
        sums["worker_seconds"] = workers * (sums["step"] + sums["wait"])
        if self._awaits_first_batch:
            self._awaits_first_batch = False
            sums["startup"], sums["epochs"] = timings[0].wait, 1
        return sums

    def _rank(self, sample: SlowSample) -> None:
        kept: dict[Index, SlowSample] = {}
        warming_up = 0
        for each in sorted([*self._run.slowest, sample], key=lambda each: -each["seconds"]):
            warming_up += each["warming_up"]
            if not each["warming_up"] or warming_up <= MAX_WARMING_UP:
                kept.setdefault(each["index"], each)
        self._run.slowest = list(kept.values())[:MAX_SLOWEST]


def _drain(queue: deque[T]) -> list[T]:
    """Empty a queue that another thread may be appending to."""
    return [queue.popleft() for _ in range(len(queue))]


def _json_index(index: Any) -> Index:
    try:
        return operator.index(index)
    except TypeError:
        return _shorten(str(index))


def _shorten(text: str) -> str:
    return _printable(text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 3] + "...")


def _printable(text: str) -> str:
    """A file's name that isn't valid Unicode may turn up as an index or in an error."""
    return text.encode(errors="backslashreplace").decode()
