"""The base class of all pools of workers, and the tasks that they are given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from feedline._autotune.measures import Kind
from feedline._transport.wire import EncodedBatches
from feedline._workers.tasks import Job, Result, Task
from feedline._workers.worker_status import MAX_WORKERS, StatusTable

GRACE = 1.0  # When its pool closes, a busy worker has this many seconds to clean up.

_GROWING = 0.003  # One call of `grow_towards` starts workers for about this many seconds.
_LOCAL = EncodedBatches()


class Attempt(NamedTuple):
    """One run of a task in which samples failed."""

    worker: int
    workers: int  # the size of the pool
    failures: frozenset[Any]
    lost_a_batch: bool


@dataclass(eq=False, slots=True)
class PendingTask:
    """A task, from when it is issued until its batches have been delivered."""

    task: Task
    pin: int | None = None  # Only the worker with this number, modulo their count, may run it.
    worker: int = -1
    slot: Any = None
    result: Result | None = None
    encoded: EncodedBatches = _LOCAL
    taken: int = 0  # how many of its batches the epoch has taken
    attempts: list[Attempt] = field(default_factory=list)  # the earlier ones, which failed

    def reset(self) -> None:
        """Forget the result, so that the task can be submitted again."""
        self.result, self.encoded, self.slot = None, _LOCAL, None
        self.task = self.task._replace(fatal=())


class WorkerDeath(NamedTuple):
    """A worker died and was replaced. The scheduler must submit its tasks again."""

    worker: int
    cause: str
    pending_tasks: list[PendingTask]
    status: list[int]


class Worker:
    def __init__(self, number: int, ready: bool = False) -> None:
        self.number, self.ready = number, ready  # It is ready once it has the dataset.
        self.pending_tasks: deque[PendingTask] = deque()
        self.pid: int | None = None


W = TypeVar("W", bound=Worker)


class Pool(ABC, Generic[W]):
    """Workers 0 to `size` - 1 take tasks. Any with a higher number is finishing its last ones."""

    kind: ClassVar[Kind]
    reusable = False  # If True, the next epoch calls `renew`. If False, it starts new workers.
    forked = False  # The workers are forks of the training process, and have its modules.

    def __init__(self, job: Job, statuses: StatusTable) -> None:
        self.job, self.statuses = job, statuses
        self.size = 0
        self.workers: dict[int, W] = {}
        # These index the workers that can take tasks, so that choosing one needs no search.
        self._loads: dict[int, int] = {}  # for each worker, its number of tasks
        self._by_load: dict[int, set[int]] = {}  # for each number of tasks, the workers

    @abstractmethod
    def _start(self, number: int) -> W: ...

    @abstractmethod
    def _send(self, worker: W, pending: PendingTask) -> None: ...

    @abstractmethod
    def _stop(self, worker: W) -> None:
        """End a worker that has no tasks left."""

    @abstractmethod
    def collect(self, timeout: float) -> list[PendingTask | WorkerDeath]:
        """Return the finished tasks and dead workers. Wait up to `timeout` for the first."""

    @abstractmethod
    def close(self) -> None: ...

    def end_workers(self) -> bool:
        """End the workers but keep the pool's copy of the dataset. Return False if it has none."""
        return False

    def cancel_through(self, task_id: int) -> None:
        """Have the workers skip every task up to this one."""
        self.statuses.cancel_through(task_id)

    def status_and_stack(self, number: int) -> tuple[list[int], str]:
        """Return a worker's status and its Python stack. The stack is empty if unavailable."""
        return self.statuses.of(number).tolist(), ""

    def room(self) -> int | None:
        """The most workers that a cluster has room for, counting these. None on this machine."""
        return None

    def renew(self, job: Job) -> None:
        """Give the workers a new job, as if they had just been started with it."""
        self.job = job

    def resize(self, size: int) -> None:
        self.size = min(size, MAX_WORKERS)
        for number in range(self.size):
            if number not in self.workers:
                self._add(number)
        self._loads, self._by_load = {}, {}
        for worker in list(self.workers.values()):
            self._index(worker)
            self._retire_if_done(worker)

    def grow_towards(self, size: int) -> None:
        """Add only as many workers as can be started without holding up the loop."""
        deadline = perf_counter() + _GROWING
        while self.size < min(size, MAX_WORKERS) and self._may_start_another():
            if self.size not in self.workers:
                self._add(self.size)
            self.size += 1
            self._index(self.workers[self.size - 1])
            if perf_counter() > deadline:
                return

    def least_loaded(self, limit: int) -> int | None:
        """Return the worker with the fewest tasks, or None if it has `limit` tasks already."""
        # Prefer ready workers. One that is still starting may delay its task by seconds.
        if self._loads:
            least = min(self._by_load)
            return next(iter(self._by_load[least])) if least < limit else None
        best = min(range(self.size), key=lambda number: len(self.workers[number].pending_tasks))
        return best if len(self.workers[best].pending_tasks) < limit else None

    def submit(self, pending: PendingTask, number: int) -> None:
        worker = self.workers[number]
        pending.worker = number
        worker.pending_tasks.append(pending)
        self._index(worker)
        self._send(worker, pending)

    @property
    def busy(self) -> bool:
        return any(worker.pending_tasks for worker in self.workers.values())

    def _may_start_another(self) -> bool:
        return True

    def _finish(self, worker: W, result: Result) -> PendingTask:
        pending = worker.pending_tasks.popleft()
        pending.result = result
        self._index(worker)
        self._retire_if_done(worker)
        return pending

    def _set_ready(self, worker: W, ready: bool) -> None:
        worker.ready = ready
        self._index(worker)

    def _add(self, number: int) -> None:
        """Start a worker, in place of any that had this number."""
        self.workers[number] = worker = self._start(number)
        self._index(worker)

    def _retire_if_done(self, worker: W) -> None:
        if worker.number >= self.size and not worker.pending_tasks:
            self._stop(self.workers.pop(worker.number))

    def _index(self, worker: W) -> None:
        """Call this whenever a worker's tasks or its readiness have changed."""
        number = worker.number
        if (old := self._loads.pop(number, None)) is not None:
            self._by_load[old].remove(number)
            if not self._by_load[old]:
                del self._by_load[old]
        if worker.ready and number < self.size:
            self._loads[number] = load = len(worker.pending_tasks)
            self._by_load.setdefault(load, set()).add(number)
