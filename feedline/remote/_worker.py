"""One remote worker as the training process sees it: its actor, and its unanswered calls."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import cloudpickle
import ray
from ray.exceptions import OutOfMemoryError, RayError, RuntimeEnvSetupError

from feedline._workers.pool import PendingTask, Worker, WorkerDeath
from feedline._workers.worker_status import IDLE, NO_ROW, POSITION, ROW, TASK, StatusTable
from feedline.remote import _crash_log
from feedline.remote._actor import FeedlineWorker
from feedline.remote._cluster import Cluster

_LOG_SECONDS = 15.0  # Ray may have to start a process to read a crash log.


@dataclass(slots=True)
class Call:
    ref: Any
    pending: PendingTask | None = None
    queued: bool = True  # It had to wait behind other calls.
    sent: float = field(default_factory=perf_counter)
    answered: bool = False


class RayWorker(Worker):
    """Its tasks aren't sent until it is ready, so that another worker can take them meanwhile."""

    def __init__(self, number: int, cluster: Cluster) -> None:
        super().__init__(number)
        self._cluster = cluster
        self._actor = cluster.start_actor(FeedlineWorker, number)
        self.calls = deque([Call(self._actor.locate.remote())])
        # These are known once the cluster has found room for the actor. Until then `node` is empty.
        self.node, self.remote_pid, self.log_path = "", 0, ""
        self.asked_at = perf_counter()
        self.clock_offset = math.inf  # from its clock to ours

    def send_job(self, pickled: Any) -> None:
        self.calls.append(Call(self._actor.load_job.remote(pickled)))

    def send_task(self, pending: PendingTask, workers: int) -> None:
        ref = self._actor.run_task.remote(cloudpickle.dumps((pending.task, workers)))
        self.calls.append(Call(ref, pending, queued=bool(self.calls)))

    def cancel_through(self, task_id: int) -> None:
        if not self.ready:
            self.pending_tasks = deque(t for t in self.pending_tasks if t.task.id > task_id)
        for call in list(self.calls)[1:]:  # Ray can't stop the one that is running.
            if call.pending is not None and call.pending.task.id <= task_id:
                ray.cancel(call.ref)

    def stop(self) -> Any:
        """Make the last call. Ray ends the actor after it, once we drop our handle."""
        return self._actor.clean_up.remote()

    def kill(self, remove_log: bool) -> Any:
        """With `remove_log`, returns a reference to what its crash log held, if it had one."""
        ray.kill(self._actor)
        if not (remove_log and self.node):
            return None
        read = _crash_log.read_and_remove
        return self._cluster.run_on(self.node, read, self.log_path, self.number)

    def status_and_stack(self) -> _crash_log.Entry:
        entry, read = None, _crash_log.read_with_stack
        if self.node:
            arguments = self.log_path, self.number, self.remote_pid
            entry = _await(self._cluster.run_on(self.node, read, *arguments))
        return entry or (self._guess_status(), "")

    def death(self, error: RayError) -> WorkerDeath:
        """Make sure that the actor is gone, and find out what it was doing."""
        if isinstance(error, RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False):
            raise RuntimeError(
                "A worker could not start on the Ray cluster. Every node needs feedline and the "
                f"dataset's modules, installed or in a runtime_env. Ray says: {error}"
            ) from None
        ref = self.kill(remove_log=True)
        entry = None if ref is None else _await(ref)
        status = entry[0] if entry else self._guess_status()
        if isinstance(error, OutOfMemoryError):
            cause = "was killed by Ray for lack of memory"
        elif entry or not self.node or self._cluster.has_node(self.node):
            cause = "crashed or was killed"
        else:
            cause, status[TASK] = "was lost with its node", IDLE  # That is no sample's fault.
        return WorkerDeath(self.number, cause, list(self.pending_tasks), status)

    def _guess_status(self) -> list[int]:
        status = StatusTable().of(0).tolist()
        if self.ready and self.pending_tasks:
            task = self.pending_tasks[0].task
            status[TASK], status[POSITION], status[ROW] = task.id, task.start, NO_ROW
        return status


def _await(ref: Any) -> Any:
    try:
        return ray.get(ref, timeout=_LOG_SECONDS)
    except RayError:
        return None
