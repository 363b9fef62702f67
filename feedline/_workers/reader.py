"""Runs tasks. Every kind of worker does it with this same code, so all give the same batches."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import itemgetter
from time import perf_counter
from typing import Any

import numpy as np

from feedline import _seeding
from feedline._autotune.measures import Kind, TaskTiming
from feedline._collate import collates_in_place, is_plain
from feedline._context import WorkerInfo, current
from feedline._errors import located, name_samples, user_errors
from feedline._transport.sinks import Sink
from feedline._workers.cells import IDLE, NO_ROW, POSITION, ROW, TASK, Cells
from feedline._workers.clock import TaskClock
from feedline._workers.rows import Rows
from feedline._workers.tasks import Item, Job, Note, Result, Task
from feedline.datasets._traits import traits

_samples = itemgetter(1)


class BatchFailed(Exception):
    """`final` if the batches after it can't be trusted either, so that the pass has to end."""

    def __init__(self, error: BaseException, where: str, final: bool = False) -> None:
        self.error, self.final = located(error, where), final


class Reader(ABC):
    def __init__(self, job: Job, kind: Kind, worker: int, cells: Cells) -> None:
        self._job, self._kind, self._worker = job, kind, worker
        self._cells, self._cell = cells, cells.of(worker)
        self._traits = traits(job.dataset)
        self._draws = self._traits.draws or not is_plain(job.collate)
        # Threads share the global generators with the trainer, and must leave them alone.
        self._seeds_globals = self._draws and kind != "thread" and job.seed_worker is None
        self._held: _seeding.HeldGenerators | None = None
        self._bits = np.random.MT19937(0) if self._seeds_globals else None
        self._frameworks = _seeding.framework_generators()
        self._modules = len(sys.modules)
        self._keyed: tuple[tuple[int | str, ...], int] = (), 0
        self._collates_in_place = collates_in_place(job.collate)
        self._clock, self._first = TaskClock(merges=kind == "inline"), True
        self._read = self._collated = self._packed = 0.0
        self._slowest: tuple[float, Any] | None = None
        self.workers = 1  # How many there are at present.

    @abstractmethod
    def _load(self, task: Task, position: int, sink: Sink) -> Item | None:
        """One batch, or None at the end of a stream. Raises BatchFailed."""

    def run(self, task: Task, sink: Sink, runnable: Any = float) -> Result:
        """`runnable()` counts the seconds that this thread has spent waiting for a core."""
        clock, used = self._clock, sink.used
        load = self._load_beside_the_trainer if self._kind == "inline" else self._load_all
        clock.start(runnable)
        items = load(task, sink)
        figures = clock.stop(runnable, len(items), sum(map(_samples, items)), sink.used - used)
        if figures is None:
            return Result(items)
        stages = self._read, self._collated, self._packed
        timing = TaskTiming(*figures, *stages, self._slowest, self._first)
        self._read = self._collated = self._packed = 0.0
        self._slowest, self._first = None, False
        return Result(items, timing, clock.stopped)

    def _load_all(self, task: Task, sink: Sink) -> list[Item]:
        cell = self._cell
        items: list[Item] = []
        cell[POSITION], cell[ROW], cell[TASK] = task.start, NO_ROW, task.id
        for position in range(task.start, task.start + task.size):
            if self._cells.is_cancelled(task.id):
                break
            cell[POSITION] = position
            try:
                item = self._load(task, position, sink)
            except BatchFailed as failure:
                # A stream that has raised may have lost its place, or be over.
                final = failure.final or self._job.stream is not None
                item = None, 0, Note(error=failure.error, last=final)
                if final:
                    items.append(item)
                    break
            cell[ROW] = NO_ROW
            if item is None:
                break
            items.append(item)
        cell[TASK] = IDLE
        return items

    def _load_beside_the_trainer(self, task: Task, sink: Sink) -> list[Item]:
        context = current.info, current.entropy, current.generator
        restores = []
        if self._bits is not None:
            restores = [_seeding.GlobalState().restore, *self._held_generators().snapshot()]
            _seeding.use_bits(self._bits)
        try:
            return self._load_all(task, sink)
        finally:
            current.info, current.entropy, current.generator = context
            for restore in restores:
                restore()

    def _held_generators(self) -> _seeding.HeldGenerators:
        """Those that are seeded for each batch."""
        if self._held is None:
            dataset = None if self._job.stream else self._job.dataset
            self._held = _seeding.HeldGenerators(dataset, self._job.collate)
        return self._held

    def _key(self, *parts: int | str) -> int:
        if parts != self._keyed[0]:
            self._keyed = parts, _seeding.derive(*parts)
        return self._keyed[1]

    def _seed(self, entropy: int) -> None:
        current.entropy, current.generator = entropy, None
        if self._seeds_globals:
            self._found_new_framework()
            _seeding.seed_globals(entropy, self._frameworks)
            self._held_generators().seed(entropy)

    def _found_new_framework(self) -> bool:
        if len(sys.modules) == self._modules:
            return False
        known, self._modules = len(self._frameworks), len(sys.modules)
        self._frameworks = _seeding.framework_generators()
        return len(self._frameworks) > known

    def _initialise(self, info: WorkerInfo) -> None:
        if self._job.worker_init_fn is not None:
            self._seed(info.seed)
            task_id, self._cell[TASK] = self._cell[TASK], IDLE  # A crash here is no sample's fault.
            try:
                self._job.worker_init_fn(info.id)
            except user_errors() as error:
                raise BatchFailed(error, f"in worker_init_fn({info.id})", final=True) from None
            self._cell[TASK], self._held = task_id, None

    def _own_seed(self, task: Task, number: int) -> int:
        """The seed that a worker or lane sees as its own."""
        if self._job.seed_worker is not None and self._kind == "process":
            return self._job.seed_worker(number)
        return _seeding.derive(task.seed, "worker", self._job.rank, task.epoch, number) >> 1

    def _collate(self, samples: Any, keys: Sequence[Any], sink: Sink) -> Any:
        """The samples as one packed batch."""
        start, collate = perf_counter(), self._job.collate
        try:
            if not self._job.batched:
                batch = samples[0] if collate is None else collate(samples[0])
            elif type(samples) is Rows:
                batch = samples.collate(collate, keys)
            elif self._collates_in_place:
                batch = collate._into(samples, sink.allocate, keys)  # type: ignore[union-attr]
            else:
                assert collate is not None
                batch = collate(samples)
        except user_errors() as error:
            raise BatchFailed(error, f"while collating {name_samples(keys)}") from None
        self._collated += perf_counter() - start
        return self._pack(batch, keys, sink)

    def _pack(self, batch: Any, keys: Sequence[Any], sink: Sink) -> Any:
        start = perf_counter()
        try:
            packed = sink.pack(batch)
        except user_errors() as error:
            raise BatchFailed(error, f"while sending {name_samples(keys)} to the trainer") from None
        self._packed += perf_counter() - start
        return packed
