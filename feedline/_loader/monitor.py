"""Connects a loader to its tuner and its report, and says what the tuner may choose."""

from __future__ import annotations

import math
import operator
import threading
from collections import deque
from dataclasses import replace
from time import perf_counter
from typing import Any

from feedline._autotune.measures import Choices, Kind, LoopTiming, PoolState, Settings
from feedline._autotune.policy import pool_of
from feedline._autotune.tuner import Tuner
from feedline._batches.collate import is_plain
from feedline._batches.tensors import on_accelerator
from feedline._devices.activity import DeviceActivity
from feedline._loader.data_warnings import DataWarnings
from feedline._loader.options import Options
from feedline._loader.rules import Rules
from feedline._report import Recorder, Report
from feedline._sources.base import Source
from feedline._sources.tables.source import TableSource
from feedline._system.attributes import reachable
from feedline._system.ranks import cores_per_rank
from feedline._workers.clock import core_seconds, must_queue_for_gil
from feedline.datasets._traits import traits

_MOST_INLINE_WINDOWS = 4
_MOST_UNPACKED = 16
_CEILING_SECONDS = 300.0  # A failure may have had another cause, which has passed by then.


class Monitor:
    """The scheduler and the epoch only queue their timings here, which keeps `next()` short.

    The timings are passed on before the tuner or the report is asked anything.
    """

    def __init__(self, source: Source, options: Options, rules: Rules) -> None:
        self.source, self.options, self.rules = source, options, rules
        self.chooses_workers = options.fixed_workers is None
        self.could_overlap = False  # Epochs don't overlap, but nothing in the data prevents it.
        self.warnings, self.device = DataWarnings(), DeviceActivity()
        self._gil_probes: deque[bool] = deque(maxlen=5)
        self._loop_thread, self._core_seconds = 0, (0.0, 0.0)  # when that thread first iterated
        # Each is a time, the number of a worker or None for the loop, and that one's timing.
        self.timings: deque[tuple[float, int | None, Any]] = deque()
        self._lock = threading.RLock()  # A report may be asked for from any thread.
        self._is_connected, self._ceiling_ends = False, 0.0
        self._safety = self._present_safety()
        self.choices, reason = self.choices_for(options)
        self.recorder = Recorder(self.choices, source.dataset)
        self.tuner = Tuner(self.choices, self.recorder.decided)
        if reason:
            self.restrict(f"loading inline: {reason}")
        self._read_tuner()

    def begin_epoch(self, epoch: int, steps: int | None) -> None:
        # Asking how many workers fit connects to the cluster, so we ask here, and only once.
        executor, room, now = self.options.executor, None, perf_counter()
        if executor is not None and not self._is_connected:
            room, self._is_connected = executor._room(), True
        with self._lock:
            self._pass_on_timings()
            self.device.begin_epoch(now)
            if (thread := threading.get_native_id()) != self._loop_thread:
                self._loop_thread, self._core_seconds = thread, core_seconds(thread)
            self.recorder.begin_epoch(now, epoch)
            if (safety := self._present_safety()) != self._safety:
                self._safety, self.choices = safety, self.choices_for(self.options)[0]
                self.restrict("the dataset has changed")
            self.tuner.begin_epoch(now, steps, room)
            self._read_tuner()

    def review(self, now: float, pool: PoolState) -> None:
        """Let the tuner change its settings."""
        with self._lock:
            self._pass_on_timings()
            self.device.find_devices(now)
            if self.tuner.settings.kind == "thread":
                self._gil_probes.append(must_queue_for_gil())
            if self.choices.ceiling is not None and now > self._ceiling_ends:
                self.restrict("allowing more workers again", ceiling=None)
            self.tuner.review(now, pool)
            self.recorder.reviewed(pool, self.tuner.worker_bytes, self.tuner.limit)
            self._read_tuner()

    def report(self) -> Report:
        with self._lock:
            self._pass_on_timings()
            self._update_context()
            return self.recorder.report()

    def restrict(self, reason: str, **changes: Any) -> None:
        """Change what the tuner may choose, and put the reason in the report."""
        with self._lock:
            self._pass_on_timings()
            self.choices = replace(self.choices, **changes)
            self.tuner.restrict(self.choices, reason)
            self._read_tuner()

    def fix_workers(self, workers: int, reason: str) -> None:
        """Use this count in place of the user's."""
        self.options, self.chooses_workers = replace(self.options, num_workers=workers), True
        self.choices = self.choices_for(self.options)[0]
        self.restrict(reason)

    def fewest_workers(self) -> Settings:
        kind = "inline" if "inline" in self.choices.kinds else self.tuner.settings.kind
        return Settings(kind, int(kind != "inline"), 1, 1)

    def back_off(self, why: str) -> bool:
        """Halve the number of workers. False if the user chose it, or it can't go any lower."""
        (kind, workers), fewest = self.tuner.settings[:2], self.fewest_workers()
        if not self.chooses_workers or (kind, workers) == fewest[:2]:
            return False
        reason = f"going back from {pool_of(kind, workers)} to {workers // 2}: {why}"
        self.recorder.fault(reason[0].upper() + reason[1:])
        self._ceiling_ends = perf_counter() + _CEILING_SECONDS
        if workers == 1:
            self.restrict(reason, kinds=tuple(k for k in self.choices.kinds if k != kind))
        else:
            fixed = self.choices.workers and workers // 2
            self.restrict(reason, ceiling=workers // 2, workers=fixed)
        return True

    def do_without_processes(self, why: str) -> bool:
        """The dataset can't run in another process. False if the user's options need one."""
        kinds = tuple(kind for kind in self.choices.kinds if kind in ("inline", "thread"))
        if not kinds and _may_force_inline(self.options):
            kinds = ("inline",)
        if kinds:
            self.restrict(f"loading without worker processes. {why}", kinds=kinds)
        return bool(kinds)

    def choices_for(self, options: Options) -> tuple[Choices, str]:
        """What the tuner may choose, and the reason if the dataset rules out workers."""
        reason = _why_only_inline(self.source.dataset) if _may_force_inline(options) else ""
        kinds = ("inline",) if reason else self._kinds_for(options)
        # Without workers, a batch is read when it is asked for, as in a plain loop.
        singly = kinds == ("inline",) or self.rules.round_robin or not options.in_order
        choices = Choices(
            kinds=kinds,
            workers=options.fixed_workers,
            prefetch_factor=options.prefetch_factor,
            max_workers=options.max_workers,
            memory_limit=options.memory_limit,
            max_group=1 if singly else None,
            lanes=self.source.stream.lanes if self.source.stream else None,
            own_groups=traits(self.source.dataset).kind in ("table", "packed"),
            persistent=options.persistent_workers,
            drop_in=self.rules.workers_are_lanes,
        )
        return choices, reason

    def _kinds_for(self, options: Options) -> tuple[Kind, ...]:
        source, known = self.source, traits(self.source.dataset)
        if options.executor is not None:
            return ("remote",)
        if 0 in (options.fixed_workers, options.max_workers):
            return ("inline",)
        kinds: list[Kind] = []
        # Inline there is no timeout, and the loop would stop each time that a window is decoded.
        needs_workers = options.timeout or options.worker_init_fn or not known.inline_safe
        is_large = isinstance(source, TableSource) and source.window_count() > _MOST_INLINE_WINDOWS
        if options.fixed_workers is None and not (needs_workers or is_large):
            kinds.append("inline")
        # A collate_fn may draw from the global generators, and a stream finds its lane in a global.
        has_lanes = source.stream is not None and source.stream.lanes > 1
        suits_threads = known.thread_safe and is_plain(options.collate_fn) and not has_lanes
        if options.worker_mode == "thread" or (options.worker_mode == "auto" and suits_threads):
            kinds.append("thread")
        would_only_copy = known.views and kinds == ["inline", "thread"]
        if options.worker_mode != "thread" and not would_only_copy:
            kinds.append("process")
        return tuple(kinds)

    def _present_safety(self) -> tuple[bool, ...]:
        """The facts that the choices rest on, which the user may change between epochs."""
        known = traits(self.source.dataset)
        return known.thread_safe, known.inline_safe, known.views, is_plain(self.options.collate_fn)

    def _update_context(self) -> None:
        """Tell the report what it needs to know, besides timings, to give sound advice."""
        options, context = self.options, self.recorder.context
        context.cores, context.unreadable_device = cores_per_rank(), self.device.unreadable
        context.has_sampler = options.sampler is not None or options.batch_sampler is not None
        context.has_collate_fn = not is_plain(options.collate_fn)
        context.could_overlap_epochs = (
            self.could_overlap
            and self.rules.counts_epochs
            and self.tuner.settings.kind in ("process", "remote")
        )
        context.ignores_persistence = self.rules.ignores_persistence
        context.thread_replaces_inline = self.rules.thread_replaces_inline
        context.rules_out_workers = bool(_why_only_inline(self.source.dataset))
        context.is_gil_busy = 2 * sum(self._gil_probes) > len(self._gil_probes)
        running, waiting = map(operator.sub, core_seconds(self._loop_thread), self._core_seconds)
        context.core_wait = waiting / (running + waiting) if min(running, waiting) > 0 else 0.0

    def _pass_on_timings(self) -> None:
        while self.timings:
            now, worker, timing = self.timings.popleft()
            if worker is None:
                self.tuner.delivered(loop := LoopTiming(*timing))
                self.recorder.delivered(now, loop)
            else:
                self.tuner.task_done(timing)
                self.recorder.task_done(now, worker, timing)

    def _read_tuner(self) -> None:
        """Work out once what would otherwise be asked for at every batch."""
        tuner = self.tuner
        self.tasks_per_worker = tuner.queue
        # Small batches are unpacked several at a time, while the code for that is in the cache.
        group, tasks = tuner.settings.group, tuner.tasks_at_once
        self.burst = min(tasks * group, _MOST_UNPACKED) if tuner.small_batches else 1
        self.burst_spans_tasks = self.burst > group
        self.batches_per_timing = group if self.burst_spans_tasks else math.inf


def _may_force_inline(options: Options) -> bool:
    is_free = options.fixed_workers is None and options.worker_mode == "auto"
    return is_free and not options.timeout and options.executor is None


def _why_only_inline(dataset: Any) -> str:
    if traits(dataset).one_shot:
        return "the dataset is an iterator, and a worker would only advance its own copy"
    for path, value in reachable(dataset):
        if on_accelerator(value):
            return f"{path} is on an accelerator, which workers can't use"
    return ""
