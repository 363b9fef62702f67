"""Connects a loader to its tuner and its report."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from feedline._autotune.measures import LoopTiming, PoolState
from feedline._autotune.tuner import Tuner
from feedline._loader.choices import choices_for, may_force_inline
from feedline._loader.options import Options
from feedline._report import Recorder
from feedline._workers.tasks import Result, StreamShape

_MOST_UNPACKED = 16


class Pilot:
    def __init__(self, dataset: Any, options: Options, stream: StreamShape | None) -> None:
        self._dataset, self._options, self._stream = dataset, options, stream
        self._connected = False
        self.choices, reason = choices_for(dataset, options, stream)
        self.recorder = Recorder(self.choices)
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
        self.tuner.begin_epoch(now, steps, room)

    def task_done(self, worker: int, result: Result) -> None:
        if result.timing is None:  # It was brief, and will be part of a later one.
            return
        self.tuner.task_done(result.timing)
        self.recorder.task_done(result.finished, worker, result.timing)

    def delivered(self, now: float, timing: LoopTiming) -> None:
        self.tuner.delivered(timing)
        self.recorder.delivered(now, timing)

    def review(self, now: float, pool: PoolState) -> None:
        self.tuner.review(now, pool)
        self.recorder.reviewed(now, pool, self.tuner.worker_bytes, self.tuner.limit)

    def restrict(self, reason: str, **changes: Any) -> None:
        self.choices = replace(self.choices, **changes)
        self.tuner.restrict(self.choices, reason)

    def fix_workers(self, workers: int, reason: str) -> None:
        options = replace(self._options, num_workers=workers)
        self.choices = choices_for(self._dataset, options, self._stream)[0]
        self.tuner.restrict(self.choices, reason)

    def do_without_processes(self, why: str) -> bool:
        """The dataset can't run in one. False if the user asked for what needs them."""
        kinds = tuple(kind for kind in self.choices.kinds if kind in ("inline", "thread"))
        if not kinds and may_force_inline(self._options):
            kinds = ("inline",)
        if kinds:
            self.restrict(f"loading without worker processes. {why}", kinds=kinds)
        return bool(kinds)
