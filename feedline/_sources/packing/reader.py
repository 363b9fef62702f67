"""The worker's side of a packed dataset: it reads blocks of documents, and joins their tokens.

To these readers a block is a batch, and a lap over the documents is an epoch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from feedline._autotune.measures import Kind
from feedline._sources.epoch_setter import Calls, EpochSetter
from feedline._sources.indexed.reader import IndexReader
from feedline._sources.job import DatasetJob
from feedline._sources.reader import BatchFailed, Reader
from feedline._sources.streams.lane import Lane
from feedline._sources.streams.reader import LaneReader
from feedline._system.errors import name_samples, user_errors
from feedline._transport.writers import BatchWriter
from feedline._workers.tasks import BatchMetadata, Result, Task
from feedline._workers.worker_status import StatusTable
from feedline.datasets._packing.tokens import join
from feedline.datasets._traits import length_of


class BlockReader(Reader):
    """What the readers of indexed documents and of streams have in common."""

    def __init__(
        self,
        job: DatasetJob,
        kind: Kind,
        worker: int,
        statuses: StatusTable,
        *,
        batch_size: int,
        shuffle_buffer: int | None,
    ) -> None:
        packed, stream = job.dataset, job.stream
        documents = packed._checked_documents(shuffle_buffer)
        seeds_held = stream is None or stream.seed_held
        setter = EpochSetter(documents, False, stream is not None, seeds_held)
        self._first_setter = setter  # Copies of the documents are made from this one's.
        job = replace(job, epoch_setter=setter, collate=None, batched=True, keep_step=False)
        super().__init__(job, kind, worker, statuses)
        self._takes_epochs = bool(setter.targets())
        self._has_users_set_epoch = bool(setter.affected_users_objects())
        self._lap: int | None = None
        self._eos, self._batch_tokens = packed.eos, batch_size * packed.seq_len
        self._untimed_tokens = 0

    def run(self, task: Task, writer: BatchWriter, runnable: Any = float) -> Result:
        result = super().run(task._replace(calls=self._calls(task)), writer, runnable)
        if result.timing is None:
            return result
        # The tuner compares the cost of a batch with the loop's pace, so it has to count the same.
        batches = max(1, round(self._untimed_tokens / self._batch_tokens))
        self._untimed_tokens = 0
        return result._replace(timing=result.timing._replace(batches=batches))

    def _calls(self, task: Task) -> Calls:
        """The calls of `set_epoch` for the task's lap. The user's may each build on the last."""
        if self._has_users_set_epoch:
            return ((task.seed, 0, task.epoch + 1),)
        return ((task.seed, task.epoch, 1),) if self._takes_epochs else ()

    def _follow_epoch(self, task: Task) -> bool:
        is_behind = self._job.epoch_setter.calls != task.calls
        if is_behind:
            try:
                self._start_lap(task)
            except user_errors() as error:
                raise BatchFailed(error, f"in the documents' set_epoch({task.epoch})") from None
        return super()._follow_epoch(task) or is_behind

    def _start_lap(self, task: Task) -> None:
        # Threads may be on different laps, and a call of the user's can't be taken back.
        needs_copy = self._kind == "thread" or self._has_users_set_epoch
        if needs_copy and (self._lap is None or task.epoch <= self._lap):
            self._job = replace(self._job, epoch_setter=self._first_setter.with_copy())
            self._dataset = self._job.dataset
        self._lap, self._held, length = task.epoch, None, length_of(self._dataset)
        self._job.epoch_setter.catch_up(task.calls)
        if self._job.stream is None and len(self._dataset) != length:
            raise ValueError("The number of documents in a PackedDataset can't change")
        self._inspect_dataset()

    def _collate(self, samples: Any, keys: Sequence[Any], writer: BatchWriter) -> Any:
        start = perf_counter()
        try:
            tokens = join(samples, self._eos, writer.allocate)
        except MemoryError as error:
            raise BatchFailed(error, f"while joining {name_samples(keys)}") from None
        self._untimed_tokens += tokens.shape[1]
        self._collated += perf_counter() - start
        return self._pack(tokens, keys, writer)


class IndexedBlockReader(BlockReader, IndexReader):
    pass


class StreamBlockReader(BlockReader, LaneReader):
    def _read_batch(
        self, lane: Lane, task: Task, position: int, stride: int | None = None
    ) -> tuple[Any, Any, BatchMetadata]:
        samples, keys, metadata = super()._read_batch(lane, task, position, stride)
        real = len(samples) - metadata.padding  # Ranks keep in step by rows, so none is repeated.
        return samples[:real], keys[:real], metadata

    def _replay(self, lane: Lane, task: Task, batches: int, strides: Any = ()) -> int:
        tokenise, lane.map_samples = lane.map_samples, None
        try:
            return super()._replay(lane, task, batches, strides)
        finally:
            lane.map_samples = tokenise
