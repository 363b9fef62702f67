"""One epoch's work: which task comes next, and which batch is delivered next."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from feedline._sources.epoch_setter import Calls
from feedline._workers.pool import PendingTask
from feedline._workers.tasks import Item

task_ids = itertools.count(1)


class EpochKey(NamedTuple):
    """Which pass over the data."""

    seed: int
    epoch: int
    calls: Calls = ()  # of the dataset's `set_epoch`, up to the one for this pass


class TaskQueue(ABC):
    """Batches are first taken, and later committed, when the loop really has them."""

    steps: int | None  # how many batches there are, if known
    ahead = 0  # tickets issued and not yet started on
    starved = True  # The next batch to deliver is in no ticket yet.
    finished = False  # Every batch has been taken.
    replayable = True  # A lost ticket can be run again.

    def __init__(self, which: EpochKey) -> None:
        self.which = which

    @abstractmethod
    def issue(self, group: int, workers: int) -> PendingTask | None:
        """A ticket for up to `group` batches, or None if there is nothing to ask for."""

    @abstractmethod
    def ready(self) -> PendingTask | None:
        """The ticket that holds the next batch, if it has come back."""

    @abstractmethod
    def awaited(self) -> PendingTask | None:
        """The ticket that holds the next batch, if there is one."""

    @abstractmethod
    def take(self, pending: PendingTask) -> tuple[Item, int, Any]:
        """The ready ticket's next item, its rows of padding, and a mark to commit."""

    @abstractmethod
    def commit(self, mark: Any) -> None: ...

    @abstractmethod
    def cursor(self) -> Any:
        """Where a later run goes on from, after what has been committed."""

    @abstractmethod
    def pending_tasks(self) -> list[PendingTask]:
        """Those with batches still to take."""

    @abstractmethod
    def drop_pending(self) -> None: ...

    def abandon(self) -> None:  # noqa: B027
        """The loop has left this pass before its end."""

    def rehost(self, worker: int, workers: int) -> None:  # noqa: B027
        """This worker has been replaced by one that knows nothing of earlier tasks."""
