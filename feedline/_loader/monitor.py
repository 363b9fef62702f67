"""Connects a loader to its tuner and its report."""

from __future__ import annotations

from dataclasses import replace
from time import perf_counter
from typing import Any

from feedline._autotune.measures import LoopTiming, PoolState, Settings
from feedline._autotune.policy import pool_of
from feedline._autotune.tuner import Tuner
from feedline._batches.collate import is_plain
from feedline._loader.choices import choices_for, may_force_inline
from feedline._loader.data_warnings import Findings
from feedline._loader.options import Options
from feedline._report import Recorder
from feedline._sources.job import StreamShape
from feedline._workers.tasks import Result
from feedline.datasets._traits import traits

_MOST_UNPACKED = 16
_CEILING_SECONDS = 300.0  # The failure may have had another cause, which has passed by then.


class Monitor:
    def __init__(self, dataset: Any, options: Options, stream: StreamShape | None) -> None:
        self._dataset, self._options, self._stream = dataset, options, stream
        self._connected, self._ceiling_ends = False, 0.0
        self._known = traits(dataset), is_plain(options.collate_fn)
        self.chooses_workers = options.fixed_workers is None
        self.findings = Findings()
        self.choices, reason = choices_for(dataset, options, stream)
        self.recorder = Recorder(self.choices)
        self.recorder.quiet = options.is_trial
        self.tuner = Tuner(self.choices, self.recorder.decided)
        if reason:
            self.tuner.restrict(self.choices, reason)

    @property
    def burst(self) -> int:
        """How many of a task's batches to unpack in one go, while the code for it is in cache."""
        return min(self.tuner.settings.group, _MOST_UNPACKED) if self.tuner.small_batches else 1

    def begin_epoch(self, now: float, epoch: int, steps: int | None) -> None:
        # Asking connects to the cluster, so it waits until now. From then on, the pool says.
        executor, room = self._options.executor, None
        if executor is not None and not self._connected:
            room, self._connected = executor._room(), True
        self.recorder.begin_epoch(now, epoch)
        if (known := (traits(self._dataset), is_plain(self._options.collate_fn))) != self._known:
            self._known = known
            self._choose_again("the dataset has changed")
        self.tuner.begin_epoch(now, steps, room)

    def task_done(self, worker: int, result: Result) -> None:
        if result.data_warnings and not self._options.is_trial:
            self.findings.add(result.data_warnings)
        if result.timing is None:  # It was brief, and will be part of a later one.
            return
        self.tuner.task_done(result.timing)
        self.recorder.task_done(result.finished, worker, result.timing)

    def delivered(self, now: float, timing: LoopTiming) -> None:
        self.tuner.delivered(timing)
        self.recorder.delivered(now, timing)

    def review(self, now: float, pool: PoolState) -> None:
        if self.choices.ceiling is not None and now > self._ceiling_ends:
            self.restrict("allowing more workers again", ceiling=None)
        self.tuner.review(now, pool)
        self.recorder.reviewed(now, pool, self.tuner.worker_bytes, self.tuner.limit)

    def restrict(self, reason: str, **changes: Any) -> None:
        self.choices = replace(self.choices, **changes)
        self.tuner.restrict(self.choices, reason)

    def fix_workers(self, workers: int, reason: str) -> None:
        self._options, self.chooses_workers = replace(self._options, num_workers=workers), True
        self._choose_again(reason)

    def fewest_workers(self) -> Settings:
        kind = "inline" if "inline" in self.choices.kinds else self.tuner.settings.kind
        return Settings(kind, int(kind != "inline"), 1, 1)

    def back_off(self, why: str) -> bool:
        """Halve a count of our choosing. False if the user chose it, or it is as low as it goes."""
        (kind, workers), fewest = self.tuner.settings[:2], self.fewest_workers()
        if not self.chooses_workers or (kind, workers) == fewest[:2]:
            return False
        reason = f"going back from {pool_of(kind, workers)} to {workers // 2}: {why}"
        self.recorder.fault(reason[0].upper() + reason[1:])
        self._ceiling_ends = perf_counter() + _CEILING_SECONDS
        if workers == 1:
            self.restrict(reason, kinds=tuple(k for k in self.choices.kinds if k != kind))
        else:
            self.restrict(
                reason, ceiling=workers // 2, workers=self.choices.workers and workers // 2
            )
        return True

    def do_without_processes(self, why: str) -> bool:
        """The dataset can't run in one. False if the user asked for what needs them."""
        kinds = tuple(kind for kind in self.choices.kinds if kind in ("inline", "thread"))
        if not kinds and may_force_inline(self._options):
            kinds = ("inline",)
        if kinds:
            self.restrict(f"loading without worker processes. {why}", kinds=kinds)
        return bool(kinds)

    def _choose_again(self, reason: str) -> None:
        self.choices = choices_for(self._dataset, self._options, self._stream)[0]
        self.tuner.restrict(self.choices, reason)
