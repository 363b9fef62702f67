"""The trainer's side of one actor: the calls that it has yet to answer."""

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
from feedline.remote._actor import FeedlineWorker, Home
from feedline.remote._cluster import Cluster

_INQUIRY_SECONDS = 15.0  # Ray may have to start a process to read a black box.


@dataclass(slots=True)
class Call:
    ref: Any
    pending: PendingTask | None = None
    queued: bool = True  # It had to wait behind other calls.
    sent: float = field(default_factory=perf_counter)
    answered: bool = False


class Link(Worker):
    """Its tickets stay in the trainer until it is ready, so that another may still take them."""

    def __init__(self, number: int, cluster: Cluster) -> None:
        super().__init__(number)
        self._cluster = cluster
        self._actor = cluster.start_actor(FeedlineWorker, number)
        self.calls = deque([Call(self._actor.hello.remote())])
        self.home: Home | None = None  # until the cluster has found it room
        self.asked_at = perf_counter()
        self.clock_offset = math.inf  # from its clock to ours

    def adopt(self, shipped: Any) -> None:
        self.calls.append(Call(self._actor.adopt.remote(shipped)))

    def load(self, pending: PendingTask, workers: int) -> None:
        ref = self._actor.load.remote(cloudpickle.dumps((pending.task, workers)))
        self.calls.append(Call(ref, pending, queued=bool(self.calls)))

    def cancel_through(self, task_id: int) -> None:
        if not self.ready:
            self.pending_tasks = deque(t for t in self.pending_tasks if t.task.id > task_id)
        for call in list(self.calls)[1:]:  # Ray can't stop the one that is running.
            if call.pending is not None and call.pending.task.id <= task_id:
                ray.cancel(call.ref)

    def leave(self) -> Any:
        """Ray ends the actor after this call, once we have let go of it."""
        return self._actor.leave.remote()

    def kill(self, sweep: bool) -> Any:
        """With `sweep`, returns a reference to what its black box held, if it had one."""
        ray.kill(self._actor)
        if sweep and self.home is not None:
            return self._cluster.run_on(self.home.node, _crash_log.salvage, self.home.blackbox)
        return None

    def examine(self) -> _crash_log.Findings:
        findings = None
        if (home := self.home) is not None:
            ref = self._cluster.run_on(home.node, _crash_log.examine, home.blackbox, home.pid)
            findings = _await(ref)
        return findings or _crash_log.Findings(self._guess_cell())

    def death(self, error: RayError) -> WorkerDeath:
        """Make sure that the actor is gone, and find out what it was doing."""
        if isinstance(error, RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False):
            raise RuntimeError(
                "A worker could not start on the Ray cluster. Every node needs feedline and the "
                f"dataset's modules, installed or in a runtime_env. Ray says: {error}"
            ) from None
        ref = self.kill(sweep=True)
        findings = None if ref is None else _await(ref)
        status = findings.status if findings else self._guess_cell()
        if isinstance(error, OutOfMemoryError):
            cause = "was killed by Ray for lack of memory"
        elif findings or self.home is None or self._cluster.has_node(self.home.node):
            cause = "crashed or was killed"
        else:
            cause, status[TASK] = "was lost with its node", IDLE  # That is no sample's fault.
        return WorkerDeath(self.number, cause, list(self.pending_tasks), status)

    def _guess_cell(self) -> list[int]:
        status = StatusTable().of(0).tolist()
        if self.ready and self.pending_tasks:
            task = self.pending_tasks[0].task
            status[TASK], status[POSITION], status[ROW] = task.id, task.start, NO_ROW
        return status


def _await(ref: Any) -> _crash_log.Findings | None:
    try:
        findings: _crash_log.Findings | None = ray.get(ref, timeout=_INQUIRY_SECONDS)
    except RayError:
        return None
    return findings
