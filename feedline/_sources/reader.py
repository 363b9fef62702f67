"""Runs tasks. Every kind of worker does it with this same code, so all give the same batches."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import itemgetter
from time import perf_counter
from typing import Any

import numpy as np

from feedline._autotune.measures import Kind, TaskTiming
from feedline._batches.collate import Collator, is_plain
from feedline._batches.digest import digest
from feedline._batches.padding import PadCollate
from feedline._random import seeding
from feedline._random.context import WorkerInfo, current
from feedline._random.generators import HeldGenerators, get_state, set_states
from feedline._sources.job import DatasetJob
from feedline._system.errors import located, name_samples, user_errors
from feedline._transport.writers import BatchWriter
from feedline._workers.clock import TaskClock
from feedline._workers.tasks import BatchMetadata, DataWarning, Item, Result, Task
from feedline._workers.worker_status import IDLE, NO_ROW, POSITION, ROW, TASK, StatusTable
from feedline.datasets._traits import traits

_samples = itemgetter(1)

_REPEATED = (
    "{} is a random generator that starts from the same state in each worker, so its numbers "
    'repeat. Seed it in worker_init_fn, or pass num_workers="auto" to have it seeded for you.'
)
_MADE_LATE = (
    "{} is a random generator that was created while loading, so its numbers may repeat or depend "
    "on the workers. Create it in __init__, or draw from feedline.rng()."
)


class BatchFailed(Exception):
    """`final` if the batches after it can't be trusted either, so that the pass has to end."""

    def __init__(self, error: BaseException, where: str, final: bool = False) -> None:
        self.error, self.final = located(error, where), final


class Reader(ABC):
    """Seeds, collates and times a task's batches. A subclass reads one kind of dataset."""

    def __init__(self, job: DatasetJob, kind: Kind, worker: int, statuses: StatusTable) -> None:
        self._job, self._kind, self._worker = job, kind, worker
        self._statuses, self._status = statuses, statuses.of(worker)
        self._dataset = job.dataset
        self._inspect_dataset()
        self._pass: tuple[Any, ...] = ()
        self._held: HeldGenerators | None = None
        self._findings: list[DataWarning] = []
        self._bits = np.random.MT19937(0) if self._seeds_globals else None
        self._frameworks = seeding.framework_generators()
        self._modules = len(sys.modules)
        self._keyed: tuple[tuple[int | str, ...], int] = (), 0
        self._clock, self._first = TaskClock(merges=kind == "inline"), True
        self._read = self._collated = self._packed = 0.0
        self._slowest: tuple[float, Any] | None = None
        self.workers = 1  # How many there are at present.

    @abstractmethod
    def _load(self, task: Task, position: int, writer: BatchWriter) -> Item | None:
        """One batch, or None at the end of a stream. Raises BatchFailed."""

    def run(self, task: Task, writer: BatchWriter, runnable: Any = float) -> Result:
        """`runnable()` counts the seconds that this thread has spent waiting for a core."""
        clock, used = self._clock, writer.used
        load = self._load_beside_the_trainer if self._kind == "inline" else self._load_all
        clock.start(runnable)
        items = load(task, writer)
        figures = clock.stop(runnable, len(items), sum(map(_samples, items)), writer.used - used)
        findings, self._findings = self._findings, []
        if figures is None:
            return Result(items, data_warnings=findings)
        stages = self._read, self._collated, self._packed
        timing = TaskTiming(*figures, *stages, self._slowest, self._first)
        self._read = self._collated = self._packed = 0.0
        self._slowest, self._first = None, False
        return Result(items, timing, clock.stopped, findings)

    def _load_all(self, task: Task, writer: BatchWriter) -> list[Item]:
        status = self._status
        items: list[Item] = []
        status[POSITION], status[ROW], status[TASK] = task.start, NO_ROW, task.id
        for position in range(task.start, task.start + task.size):
            if self._statuses.is_cancelled(task.id):
                break
            status[POSITION] = position
            try:
                item = self._load(task, position, writer)
            except BatchFailed as failure:
                # A stream that has raised may have lost its place, or be over.
                final = failure.final or self._job.stream is not None
                item = None, 0, BatchMetadata(error=failure.error, last=final)
                if final:
                    items.append(item)
                    break
            status[ROW] = NO_ROW
            if item is None:
                break
            items.append(item)
        status[TASK] = IDLE
        return items

    def _load_beside_the_trainer(self, task: Task, writer: BatchWriter) -> list[Item]:
        context, trainers = (current.info, current.entropy, current.generator), None
        if self._bits is not None:
            trainers, held = seeding.GlobalState(), self._held_generators().states()
            seeding.use_bits(self._bits)
        try:
            return self._load_all(task, writer)
        finally:
            current.info, current.entropy, current.generator = context
            if trainers is not None:
                trainers.restore()
                set_states(held)

    def _inspect_dataset(self) -> None:
        """Decide which shortcuts apply. This is done again whenever they may have changed."""
        job = self._job
        self._traits, is_ours = traits(self._dataset), is_plain(job.collate)
        self._draws = self._traits.draws or not is_ours
        # Threads share the global generators with the training process, and must leave them alone.
        self._seeds_globals = self._draws and self._kind != "thread" and job.seed_worker is None
        # A subclass that overrides `__call__` has to be called.
        call = type(job.collate).__call__
        self._collates_in_place = call in (Collator.__call__, PadCollate.__call__)
        # Unless we made a batch, the user's code may write to its memory again.
        self._may_be_reused = not (job.batched and (is_ours or type(job.collate) is PadCollate))

    def _follow_epoch(self, task: Task) -> bool:
        """Give this copy of the dataset the calls of `set_epoch` that it has missed, if any."""
        setter = self._job.epoch_setter
        # Threads share a dataset that is up to date.
        is_behind = (setter.calls != task.calls or setter.overruled) and self._kind != "thread"
        if is_behind:
            if self._held is not None and self._kind == "process":  # as the training process's are
                set_states([(held.generator, held.first_state) for held in self._held.found])
            self._held = None
            try:
                setter.catch_up(task.calls)
            except user_errors() as error:
                where = f"in the dataset's set_epoch({task.epoch})"
                raise BatchFailed(error, where, final=True) from None
        if self._pass != (task.seed, task.epoch, task.calls):
            if self._pass or is_behind:
                self._inspect_dataset()
            self._pass = task.seed, task.epoch, task.calls
        return is_behind

    def _held_generators(self) -> HeldGenerators:
        """Those that are seeded for each batch. A stream's own are seeded for each pass."""
        if self._held is None:
            job, states = self._job, self._job.epoch_setter.used_generators
            dataset = None if job.stream else self._dataset
            self._held = HeldGenerators(states, dataset=dataset, collate_fn=job.collate)
            self._is_first_batch = True
        return self._held

    def _found_new_generators(self) -> bool:
        """Whether the batch just loaded drew from a generator that came too late to be seeded."""
        if self._held is None or not self._draws:
            return False
        new, was_first, self._is_first_batch = self._held.look_again(), self._is_first_batch, False
        if not self._seeds_globals:
            for path, generator, first_state, _ in () if new is None else self._held.found:
                start = digest(first_state)
                if digest(get_state(generator)) != start or any(h.path == path for h in new or ()):
                    self._findings.append(DataWarning(_REPEATED.format(path), start, os.getpid()))
            return False
        if new and (self._job.stream or not was_first):
            self._findings.append(DataWarning(_MADE_LATE.format(new[0].path)))
        return self._found_new_framework() or bool(new)

    def _key(self, *parts: int | str) -> int:
        if parts != self._keyed[0]:
            self._keyed = parts, seeding.derive(*parts)
        return self._keyed[1]

    def _seed(self, entropy: int) -> None:
        current.entropy, current.generator = entropy, None
        if self._seeds_globals:
            self._found_new_framework()
            seeding.seed_globals(entropy, self._frameworks)
            self._held_generators().seed(entropy)
        elif self._draws and self._kind == "process":
            self._held_generators()  # A framework's rules leave them unseeded, so they are watched.

    def _found_new_framework(self) -> bool:
        if len(sys.modules) == self._modules:
            return False
        known, self._modules = len(self._frameworks), len(sys.modules)
        self._frameworks = seeding.framework_generators()
        return len(self._frameworks) > known

    def _initialise(self, info: WorkerInfo) -> None:
        if self._job.worker_init_fn is not None:
            self._seed(info.seed)
            # A crash in here is no sample's fault.
            task_id, self._status[TASK] = self._status[TASK], IDLE
            try:
                self._job.worker_init_fn(info.id)
            except user_errors() as error:
                raise BatchFailed(error, f"in worker_init_fn({info.id})", final=True) from None
            self._status[TASK], self._held = task_id, None

    def _own_seed(self, task: Task, number: int) -> int:
        """The seed that a worker or lane sees as its own."""
        if self._job.seed_worker is not None and self._kind == "process":
            return self._job.seed_worker(number)
        return seeding.derive(task.seed, "worker", self._job.rank, task.epoch, number) >> 1

    def _collate(self, samples: Any, keys: Sequence[Any], writer: BatchWriter) -> Any:
        """The samples as one packed batch."""
        start, collate = perf_counter(), self._job.collate
        try:
            if not self._job.batched:
                batch = samples[0] if collate is None else collate(samples[0])
            elif self._collates_in_place:
                batch = collate._into(samples, writer.allocate, keys)  # type: ignore[union-attr]
            else:
                assert collate is not None
                batch = collate(samples)
        except user_errors() as error:
            raise BatchFailed(error, f"while collating {name_samples(keys)}") from None
        self._collated += perf_counter() - start
        return self._pack(batch, keys, writer)

    def _pack(self, batch: Any, keys: Sequence[Any], writer: BatchWriter) -> Any:
        start = perf_counter()
        try:
            packed = writer.pack(writer.detach(batch) if self._may_be_reused else batch)
        except user_errors() as error:
            where = f"while sending {name_samples(keys)} to the training process"
            raise BatchFailed(error, where) from None
        self._packed += perf_counter() - start
        return packed
