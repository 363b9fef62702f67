"""Connects a loader to its tuner and its report, and decides what the tuner may choose."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from feedline._attributes import reachable
from feedline._autotune.measures import Choices, Kind, LoopTiming, PoolState
from feedline._autotune.tuner import Tuner
from feedline._collate import is_plain
from feedline._loader.options import Options
from feedline._loader.streams import is_one_shot
from feedline._report import Recorder
from feedline._tensors import on_accelerator
from feedline._workers.tasks import Result, StreamShape
from feedline.datasets._blocks import in_blocks
from feedline.datasets._traits import traits

_MOST_UNPACKED = 16
_MOST_INLINE_WINDOWS = 4


class Pilot:
    def __init__(self, dataset: Any, options: Options, stream: StreamShape | None) -> None:
        self._dataset, self._options, self._stream = dataset, options, stream
        self._connected = False
        self.choices, reason = _choices(dataset, options, stream)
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
        self.choices = _choices(self._dataset, options, self._stream)[0]
        self.tuner.restrict(self.choices, reason)

    def do_without_processes(self, why: str) -> bool:
        """The dataset can't run in one. False if the user asked for what needs them."""
        kinds = tuple(kind for kind in self.choices.kinds if kind in ("inline", "thread"))
        if not kinds and _may_force_inline(self._options):
            kinds = ("inline",)
        if kinds:
            self.restrict(f"loading without worker processes. {why}", kinds=kinds)
        return bool(kinds)


def _choices(dataset: Any, options: Options, stream: StreamShape | None) -> tuple[Choices, str]:
    """And the reason, if loading has to be inline though the user didn't ask for that."""
    known, workers = traits(dataset), options.fixed_workers
    reason = _why_only_inline(dataset) if _may_force_inline(options) else ""
    plain = is_plain(options.collate_fn)
    kinds: list[Kind] = []
    if options.executor is not None:
        kinds = ["remote"]
    elif reason or 0 in (workers, options.max_workers):
        kinds = ["inline"]
    else:
        # Without a worker there would be no timeout, and nothing for worker_init_fn to set up.
        needs_worker = options.timeout or options.worker_init_fn
        if workers is None and known.inline_safe and not (needs_worker or _stalls(dataset)):
            kinds.append("inline")
        # A collate_fn may draw from the global generators, and lanes show through a global.
        suits_threads = known.thread_safe and plain and not (stream and stream.lanes > 1)
        if options.worker_mode == "thread" or (options.worker_mode == "auto" and suits_threads):
            kinds.append("thread")
        only_copies = known.views and kinds == ["inline", "thread"]
        if options.worker_mode != "thread" and not only_copies:
            kinds.append("process")
    # Loading inline is expected to be lazy, wherever anyone could tell.
    lazy = known.draws or not plain
    singly = lazy if kinds == ["inline"] else options.in_turn or not options.in_order
    choices = Choices(
        kinds=tuple(kinds),
        workers=workers,
        prefetch_factor=options.prefetch_factor,
        max_workers=options.max_workers,
        memory_limit=options.memory_limit,
        max_group=1 if singly else None,
        lanes=stream.lanes if stream else None,
        own_groups=in_blocks(dataset),
        may_alias=not plain or (known.draws and not options.batched),
    )
    return choices, reason and f"loading inline: {reason}"


def _stalls(dataset: Any) -> bool:
    """Whether the loop would have to stop again and again, to decode another large window."""
    return in_blocks(dataset) and len(dataset) > _MOST_INLINE_WINDOWS * dataset._window_rows()


def _may_force_inline(options: Options) -> bool:
    free = options.fixed_workers is None and options.worker_mode == "auto"
    return free and not options.timeout and options.executor is None


def _why_only_inline(dataset: Any) -> str:
    if is_one_shot(dataset):
        return "the dataset is an iterator, and a worker would only advance its own copy"
    for path, value in reachable(dataset):
        if on_accelerator(value):
            return f"{path} is on an accelerator, which workers stay off"
    return ""
