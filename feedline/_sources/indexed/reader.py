"""The worker's side of an indexed dataset: it reads the samples that a task's keys name."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from time import perf_counter
from typing import Any

import numpy as np

from feedline._autotune.measures import Kind
from feedline._random.context import WorkerInfo, current
from feedline._random.seeding import batch_entropy
from feedline._sources.indexed import states
from feedline._sources.job import DatasetJob
from feedline._sources.reader import BatchFailed, Reader
from feedline._system.errors import is_out_of_descriptors, name_samples, summary, user_errors
from feedline._transport.writers import BatchWriter
from feedline._workers.identity import FrameworkIdentity
from feedline._workers.tasks import BatchMetadata, Item, Task
from feedline._workers.worker_status import NO_ROW, ROW, StatusTable
from feedline.datasets._gather import Gather

_WORTH_TIMING = 20e-6  # A sample this slow makes the 0.1 µs of timing it negligible.
_TIMED_BATCHES = 256  # Long enough to catch the next of some rare stragglers.
_MOST_STAND_INS = 100

_Read = tuple[Any, BatchMetadata | None]  # The samples, and any that were skipped.


class IndexReader(Reader):
    def __init__(self, job: DatasetJob, kind: Kind, worker: int, statuses: StatusTable) -> None:
        super().__init__(job, kind, worker, statuses)
        self._gather: Gather | None = None
        self._info: WorkerInfo | None = None
        self._timed_batches = 1

    def _inspect_dataset(self) -> None:
        super()._inspect_dataset()
        job = self._job
        self._get_many = self._traits.read_many if job.batched else None
        self._may_gather = job.batched and job.collate is not None and not self._draws

    def _load_all(self, task: Task, writer: BatchWriter) -> list[Item]:
        # Batches that stay in this process need no packing, so one gather can make them all.
        whole = self._kind == "inline" and task.size > 1 and not task.calls and self._may_gather
        if whole and isinstance(keys := task.keys, np.ndarray):
            start, gather = perf_counter(), self._traits.gather()
            with suppress(IndexError, MemoryError):  # It is raised again at its own batch.
                if gather is not None:
                    batches = gather.several(keys, writer.allocate)
                    self._read += perf_counter() - start
                    return list(zip(batches, repeat(keys.shape[1]), repeat(None)))
        return super()._load_all(task, writer)

    def _load(self, task: Task, position: int, writer: BatchWriter) -> Item:
        number = position - task.start
        if number == 0:
            self._begin_task(task)
            if task.resume is not None and task.resume.state is not None:
                self._load_state(task.resume.state)
            # The loop may have replaced the dataset's arrays since the last task.
            self._gather = self._traits.gather() if self._may_gather else None
        keys = task.keys[number]
        if self._gather is not None and isinstance(keys, np.ndarray) and not task.fatal:
            try:
                return self._load_in_one_gather(keys, writer)
            except IndexError:  # Reading one by one will name the index, if one is wrong.
                self._gather, self._may_gather = None, False

        keys = keys.tolist() if isinstance(keys, np.ndarray) else keys
        key = self._key(task.seed, "batch", self._job.rank)
        entropy = batch_entropy(key, task.epoch, task.serials[number])
        if position == task.suspect and self._get_many is not None and not task.fatal:
            self._try_each(keys)  # If it crashes again, the status will say in which sample.
        fatal = {row: why for at, row, why in task.fatal if at == position} if task.fatal else {}
        item = self._load_samples(keys, entropy, fatal, writer)
        if self._found_new_generators():
            item = self._load_samples(keys, entropy, fatal, writer)
        return item if task.resume is None else self._with_state(item)

    def _with_state(self, item: Item) -> Item:
        metadata = item[2] or BatchMetadata()
        with suppress(*user_errors()):  # The training process meets the same error when it saves.
            saved = states.save(self._dataset)
            metadata.state = pickle.dumps(saved, 5) if saved else None
        return *item[:2], metadata

    def _load_state(self, state: bytes) -> None:
        try:
            states.load(self._dataset, pickle.loads(state))
        except user_errors() as error:
            raise BatchFailed(error, "in the dataset's load_state_dict()", final=True) from None

    def _load_samples(
        self, keys: Any, entropy: int, fatal: dict[int, str], writer: BatchWriter
    ) -> Item:
        self._seed(entropy)
        start = perf_counter()
        samples, metadata = self._read_batch(keys, fatal)
        self._count_reading(perf_counter() - start, len(keys))
        if metadata is not None:
            bad = {row for row, _, _ in metadata.skipped}
            keys = [key for row, key in enumerate(keys) if row not in bad]
            if not keys and not self._job.keep_step:
                return None, 0, metadata
            if not keys:
                keys, samples = self._stand_in(metadata.skipped[-1][1])
                metadata.padding = 1
        return self._collate(samples, keys, writer), len(keys), metadata

    def _begin_task(self, task: Task) -> None:
        """Tell the dataset which worker and which epoch it is in."""
        before, job = self._info, self._job
        if self._kind != "inline" and (before is None or before.num_workers != self.workers):
            seed = self._own_seed(task, self._worker) if before is None else before.seed
            current.info = info = WorkerInfo(self._worker, self.workers, seed, job.dataset)
            if self._kind == "process":
                FrameworkIdentity(info).show()
            if before is None and job.worker_init_fn is not None:
                self._initialise(info)
                self._inspect_dataset()
            self._info = info
        self._follow_epoch(task)

    def _load_in_one_gather(self, keys: np.ndarray[Any, Any], writer: BatchWriter) -> Item:
        assert self._gather is not None
        start = perf_counter()
        try:
            batch = self._gather(keys, writer.allocate)
        except MemoryError as error:
            raise BatchFailed(error, f"while loading {name_samples(keys.tolist())}") from None
        self._read += perf_counter() - start
        return self._pack(batch, keys, writer), len(keys), None  # type: ignore[arg-type]

    def _read_batch(self, keys: Sequence[Any], fatal: dict[int, str]) -> _Read:
        if fatal and (NO_ROW in fatal or not self._job.skip_errors):
            row, why = min(fatal.items())
            culprits = keys if row == NO_ROW else [keys[row]]
            raise BatchFailed(RuntimeError(why), f"while loading {name_samples(culprits)}")
        if self._get_many is not None and not fatal:
            try:
                return self._get_many(keys), None
            except user_errors() as error:
                if not self._job.skip_errors:
                    culprits = self._try_each(keys) or keys
                    raise BatchFailed(error, f"while loading {name_samples(culprits)}") from None
        elif not (self._job.skip_errors or self._timed_batches):
            return self._read_quickly(keys), None
        return self._read_closely(keys, fatal)

    def _read_quickly(self, keys: Sequence[Any]) -> list[Any]:
        dataset, status = self._dataset, self._status
        try:
            # Using the shared status as the loop variable is the cheapest way to record each row.
            samples = [dataset[key] for status[0], key in enumerate(keys)]
        except user_errors() as error:
            raise BatchFailed(error, f"while loading sample {keys[status[ROW]]!r}") from None
        status[ROW] = NO_ROW
        return samples

    def _read_closely(self, keys: Sequence[Any], fatal: dict[int, str]) -> _Read:
        """Read one sample at a time, timing each, and skipping bad ones if that was asked for."""
        samples: list[Any] = []
        skipped, status = [], self._status
        read = self._dataset.__getitem__ if self._get_many is None else self._read_one
        slowest, before = self._slowest or (0.0, None), perf_counter()
        for row, key in enumerate(keys):
            status[ROW] = row
            try:
                if row in fatal:
                    raise RuntimeError(fatal[row])
                samples.append(read(key))
            except user_errors() as error:
                if not self._job.skip_errors or is_out_of_descriptors(error):
                    raise BatchFailed(error, f"while loading sample {key!r}") from None
                skipped.append((row, key, summary(error)))
            now = perf_counter()
            if now - before > slowest[0]:
                self._slowest = slowest = now - before, key
            before = now
        status[ROW] = NO_ROW
        return samples, BatchMetadata(skipped=skipped) if skipped else None

    def _read_one(self, key: Any) -> Any:
        return self._dataset[key] if self._get_many is None else self._get_many([key])[0]

    def _try_each(self, keys: Sequence[Any]) -> list[Any]:
        """The first key that fails by itself, if any does."""
        try:
            for self._status[ROW], key in enumerate(keys):
                self._read_one(key)
        except user_errors():
            return [key]
        finally:
            self._status[ROW] = NO_ROW
        return []

    def _stand_in(self, bad: Any) -> tuple[list[Any], list[Any]]:
        """The next sample that loads, as padding for a batch that has none left."""
        for offset in range(1, _MOST_STAND_INS + 1):
            with suppress(*user_errors()):
                key = (bad + offset) % len(self._dataset)
                return [key], [self._read_one(key)]
        error = RuntimeError(
            "Every sample of this batch was skipped. The ranks must all get a batch, but none of "
            f"the next {_MOST_STAND_INS} samples could be loaded in its place."
        )
        raise BatchFailed(error, f"after sample {bad!r}")

    def _count_reading(self, seconds: float, samples: int) -> None:
        self._read += seconds
        if seconds > samples * _WORTH_TIMING:
            earned = int(seconds / (max(1, samples) * _WORTH_TIMING))
            self._timed_batches = min(_TIMED_BATCHES, self._timed_batches + earned)
        elif self._timed_batches:
            self._timed_batches -= 1
