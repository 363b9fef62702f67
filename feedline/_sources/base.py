"""What each kind of dataset provides in the training process: a source and a task queue."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline._autotune.measures import Kind
from feedline._sources.epoch_setter import Calls
from feedline._sources.job import DatasetJob, StreamShape
from feedline._system.ranks import resolve
from feedline._workers.pool import PendingTask
from feedline._workers.tasks import Item, TaskRunner
from feedline._workers.worker_status import StatusTable
from feedline.datasets._traits import length_of, traits

task_ids = itertools.count(1)


@dataclass(frozen=True)
class SourceOptions:
    """Those of the loader's arguments that decide which samples make which batch."""

    batch_size: int | None = 1
    shuffle: bool = False
    sampler: Any = None
    batch_sampler: Any = None
    collate_fn: Callable[[Any], Any] | None = None
    drop_last: bool = False
    lanes: int | None = None
    shuffle_buffer: int | None = None
    steps_per_epoch: int | None = None
    persistent_workers: bool = False
    shard: Any = None
    in_order: bool = True  # False delivers each batch as soon as it is ready.

    @property
    def batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def fixed_workers(self) -> int | None:
        """The number of workers, unless it is tuned."""
        return None


class EpochKey(NamedTuple):
    """With the dataset and the options, this decides all the batches of an epoch."""

    seed: int
    epoch: int
    calls: Calls = ()  # of the dataset's `set_epoch`, up to the one for this epoch


class SavedCursor(NamedTuple):
    """What one rank's checkpoint says about the source."""

    cursor: Any
    epoch: int
    fingerprint: Mapping[str, Any]
    seed: int
    is_own: bool = True  # Of a list of checkpoints, this is the one that suits this rank best.
    is_begun: bool = False  # Its epoch had begun.
    is_skipped: bool = False  # The next pass will leave out the rest of its epoch.


def own_of(states: list[SavedCursor]) -> SavedCursor:
    return next(state for state in states if state.is_own)


class Source(ABC):
    """One loader's way of reading its dataset. It lasts across epochs."""

    reader_class: Callable[[DatasetJob, Kind, int, StatusTable], TaskRunner]  # its worker's side
    seed: int | None = None  # a sampler's own seed
    stream: StreamShape | None = None
    rank = 0  # It goes into the seeds, where the order alone doesn't tell the ranks apart.
    predictable = False  # Opening an epoch early has no side effects.
    stacks_samples = True  # A batch is read as a list of samples, which has to be collated.
    # The keys of the fingerprint that may differ from a checkpoint's. `resume` deals with them.
    shape_keys: tuple[str, ...] = ()

    def __init__(self, dataset: Any, options: SourceOptions) -> None:
        self.dataset, self.options = dataset, options
        self.shard = resolve(options.shard)

    @abstractmethod
    def open(self, key: EpochKey, cursor: Any) -> TaskQueue:
        """Start an epoch. A cursor says where in the epoch to start, and None is its beginning."""

    @abstractmethod
    def length(self) -> int | None:
        """The number of batches in an epoch, if it can be known."""

    @abstractmethod
    def describe_order(self) -> dict[str, Any]:
        """The source's own part of the fingerprint."""

    def fingerprint(self) -> dict[str, Any]:
        """All that must be equal in two loaders for a cursor to mean the same in both."""
        known = traits(self.dataset)
        fingerprint = {"dataset_length": length_of(self.dataset), **known.fingerprint()}
        if known.hidden_samples:
            fingerprint["samples_left_out_for_being_in_hidden_folders"] = known.hidden_samples
        return {**fingerprint, **self.describe_order()}

    def rewind(self, fingerprint: Mapping[str, Any]) -> bool:
        """Go back to the data that a checkpoint saw. True if workers' copies are now stale."""
        return bool(traits(self.dataset).rewind(fingerprint))

    def resume(self, states: list[SavedCursor]) -> Any:
        """Take over from a checkpoint, or from one for each rank, and return the cursor to open.

        If the source can't go on exactly, it raises ValueError and changes nothing. Nothing fails
        after this call, so the source may keep what carries over from one epoch to the next.
        """
        return own_of(states).cursor

    def leave(self, cursor: Any, finish: bool) -> None:  # noqa: B027
        """The cursor that `resume` returned won't be opened, as a later epoch has been asked for.

        `finish` says that the loop which saved it would have asked for one more batch.
        """

    def reset(self) -> None:  # noqa: B027
        """Forget what carries over between epochs only while the same workers are kept."""

    def dataset_states(self) -> list[Any] | None:
        """The states of this process's copy of the dataset, if a checkpoint has to hold them."""
        return None

    def refresh(self) -> None:  # noqa: B027
        """Look at the dataset again, as it may have changed since the last epoch."""

    def check_epoch(self, is_resumed: bool, in_new_processes: bool) -> None:  # noqa: B027
        """Raise or warn if the dataset can't give another epoch after its first."""

    def may_divide_ranks(self) -> bool:
        """Whether the ranks of a job may get different samples, as far as can be seen."""
        return self.shard.world > 1

    def steps_left(self, queue: TaskQueue) -> int | None:
        """How many batches a resumed epoch has, for a trainer that ends epochs by counting."""
        return queue.steps

    def cursor_at(self, step: int) -> Any:
        """The cursor after this many batches of an epoch, or None if only reading them can tell."""
        return None

    def initial_cursor(self) -> Any:
        """The cursor of an epoch that has yet to begin, which holds what a sampler carries over."""
        return None

    def requested_epoch(self) -> int | None:
        """The epoch that the user has set on the sampler rather than on the loader."""
        return None


class TaskQueue(ABC):
    """One epoch's tasks. It hands them out in order, and gives their batches back in order.

    A batch is first taken, and committed only when the loop has it. A checkpoint holds the cursor
    after the last batch committed.
    """

    steps: int | None  # the number of batches, if it is known
    ahead = 0  # tasks that have been issued, and from which no batch has been taken
    starved = True  # No task holds the next batch yet.
    finished = False  # Every batch has been taken.
    replayable = True  # A task that is lost with its worker can be run again.
    pinned = False  # Each task names the worker that has to run it.

    def __init__(self, key: EpochKey) -> None:
        self.key = key
        self._pending: deque[PendingTask] = deque()

    @abstractmethod
    def issue(self, group: int, workers: int) -> PendingTask | None:
        """Make a task of up to `group` batches, or return None if there is nothing to ask for."""

    @abstractmethod
    def take(self, pending: PendingTask) -> tuple[Item, int, Any]:
        """Return the ready task's next item, its rows of padding, and the mark to commit."""

    @abstractmethod
    def commit(self, mark: Any) -> None:
        """Record that the loop has the batch that came with this mark."""

    @abstractmethod
    def cursor(self) -> Any:
        """Where a later run has to start, in order to go on after the committed batches."""

    def ready(self) -> PendingTask | None:
        """The task that holds the next batch, if its result has come back."""
        tasks = self._pending
        return tasks[0] if tasks and tasks[0].result is not None else None

    def awaited(self) -> PendingTask | None:
        """The task that holds the next batch, if there is one."""
        return self._pending[0] if self._pending else None

    def pending_tasks(self) -> list[PendingTask]:
        """The tasks that still have batches to take."""
        return list(self._pending)

    def drop_pending(self) -> None:
        self._pending.clear()

    def abandon(self) -> None:  # noqa: B027
        """The loop has left this epoch before its end."""

    def worker_replaced(self, worker: int, workers: int) -> None:  # noqa: B027
        """This worker has been replaced by one that knows nothing of earlier tasks."""
