"""What a worker is given to do, and what it sends back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from feedline._autotune.measures import Kind, TaskTiming
from feedline._transport.writers import BatchWriter
from feedline._workers.worker_status import StatusTable


class Task(NamedTuple):
    """Some consecutive batches to load. A pool looks only at `id`, and passes the rest on."""

    id: int
    seed: int
    epoch: int
    calls: Any  # the calls of `set_epoch` that the dataset must have had
    start: int  # the first batch's position in the epoch, or in its lane
    size: int  # the number of batches
    keys: Sequence[Sequence[Any]] = ()  # for an indexed dataset, the keys of each batch
    serials: range = range(0)  # each batch's number among the batches of all ranks
    lane: int = 0
    lap: int = 0  # how often the stream has been restarted to fill this epoch
    resume: Any = None  # how to open a lane, or what to do about an indexed dataset's state
    suspect: int = -1  # the position of a batch that a worker died in
    fatal: tuple[tuple[int, int, str], ...] = ()  # (position, row, why) of samples that kill
    window: Any = None  # for a table, the rows that the batches come from


@dataclass
class BatchMetadata:
    """Travels with a batch that has anything unusual about it."""

    error: Any = None
    skipped: list[tuple[int, Any, str]] = field(default_factory=list)  # (row, key, error)
    loaded: int = 0  # samples that loaded and that no batch counts, such as documents to be packed
    padding: int = 0
    state: bytes | None = None  # the dataset's pickled state after this batch
    generators: bytes | None = None  # a lane's random states, as its pass began or as it ended
    last: bool = False  # The lane ends with this batch. With an error, the whole epoch ends.


# An encoded batch, its number of samples (0 if there is no batch), and its metadata.
Item = tuple[Any, int, BatchMetadata | None]


class DataWarning(NamedTuple):
    """A reason to warn the user, once two different origins have reported the same evidence."""

    message: str
    evidence: bytes = b""
    origin: int | None = None  # a worker, lane or epoch; None needs no second report


class Result(NamedTuple):
    items: list[Item]  # There are fewer than the task's size once a lane has ended.
    timing: TaskTiming | None = None  # None if the task is timed together with a later one
    finished: float = 0.0
    data_warnings: Sequence[DataWarning] = ()


class TaskRunner(Protocol):
    workers: int  # The worker sets this to the pool's size before each task.

    def run(self, task: Task, writer: BatchWriter, runnable: Callable[[], float]) -> Result: ...


class Job(Protocol):
    """What all the tasks of a pool have in common. Each worker gets it once."""

    @property
    def user_objects(self) -> dict[str, Any]:
        """The user's objects that workers need, by the names of the loader's arguments."""

    @property
    def lanes(self) -> int:
        """The number of a stream's lanes, each of which may hold on to a result. Otherwise 0."""

    @property
    def threads_share_files(self) -> bool:
        """Whether worker threads would read the same open files without taking care."""

    def reader(self, kind: Kind, worker: int, statuses: StatusTable) -> TaskRunner:
        """Make the object that runs this worker's tasks."""
