"""Workers that are Ray actors."""

from __future__ import annotations

import math
import sys
import warnings
from collections import deque
from time import perf_counter

import cloudpickle
import ray
from ray.exceptions import RayError, TaskCancelledError

from feedline._workers.pool import GRACE, PendingTask, Pool, WorkerDeath
from feedline._workers.tasks import Job, Result
from feedline._workers.worker_status import StatusTable
from feedline.remote._actor import pickle_job
from feedline.remote._cluster import Cluster
from feedline.remote._objects import batches_in
from feedline.remote._worker import Call, RayWorker

_LONGEST_QUEUE = 8
_ROOM_SECONDS = 2.0  # We ask the head node for free resources this seldom, since all ranks do.
_CROWDED_SECONDS = 300.0  # After finding the cluster full, the pool doesn't grow for this long.


class RayPool(Pool[RayWorker]):
    kind = "remote"
    reusable = True

    def __init__(self, job: Job, cluster: Cluster, start_timeout: float) -> None:
        super().__init__(job, StatusTable())
        self._cluster, self._start_timeout = cluster, start_timeout
        self._trips: deque[float] = deque(maxlen=8)
        self._task_seconds = math.inf
        self._room, self._room_expires = 1, -math.inf
        self._warned = False
        self.renew(job)

    def renew(self, job: Job) -> None:
        self._cluster.check()
        self.job, self._pickled_job = job, ray.put(pickle_job(job))
        for worker in self.workers.values():
            if worker.node:
                worker.send_job(self._pickled_job)

    def room(self) -> int:
        if not all(worker.node for worker in self.workers.values()):
            # Starting workers may hold resources already, so the cluster's figures would mislead.
            return self._room if self._warned else max(self._room, self.size)
        if (now := perf_counter()) >= self._room_expires:
            self._room = self._cluster.room(held=len(self.workers))
            self._room_expires, self._warned = now + _ROOM_SECONDS, False
        return self._room

    def least_loaded(self, limit: int) -> int | None:
        return super().least_loaded(max(limit, self._queue))

    def collect(self, timeout: float) -> list[PendingTask | WorkerDeath]:
        self._cluster.check()
        events: list[PendingTask | WorkerDeath] = []
        on_time = self._wait(timeout)
        for worker in list(self.workers.values()):
            while worker.calls and worker.calls[0].answered:
                if self.workers.get(worker.number) is not worker:  # It was stopped or replaced.
                    break
                call = worker.calls.popleft()
                if (event := self._read_answer(worker, call, call is on_time)) is not None:
                    events.append(event)
        if starting := [worker for worker in self.workers.values() if not worker.ready]:
            self._reassign_tasks(starting)
            self._check_start_timeout(starting)
        return events

    def cancel_through(self, task_id: int) -> None:
        super().cancel_through(task_id)
        if self._cluster.connected:
            for worker in self.workers.values():
                worker.cancel_through(task_id)

    def status_and_stack(self, number: int) -> tuple[list[int], str]:
        return self.workers[number].status_and_stack()

    def close(self) -> None:
        self.cancel_through(sys.maxsize)
        workers, self._pickled_job = list(self.workers.values()), None
        self.workers.clear()
        if not (workers and self._cluster.connected):
            return
        leaving = {worker: worker.stop() for worker in workers if worker.node}
        left, _ = ray.wait(list(leaving.values()), num_returns=len(leaving) or 1, timeout=GRACE)
        for worker in workers:
            worker.kill(remove_log=leaving.get(worker) not in left)

    @property
    def _round_trip(self) -> float:
        return min(self._trips, default=0.0)

    @property
    def _queue(self) -> int:
        """How many tasks a worker needs to stay busy during a round trip over the network."""
        return min(max(2, 1 + math.ceil(self._round_trip / self._task_seconds)), _LONGEST_QUEUE)

    def _start(self, number: int) -> RayWorker:
        return RayWorker(number, self._cluster)

    def _send(self, worker: RayWorker, pending: PendingTask) -> None:
        if worker.ready:
            self._cluster.check()
            worker.send_task(pending, self.size)

    def _stop(self, worker: RayWorker) -> None:
        if worker.ready:
            worker.stop()
        else:
            worker.kill(remove_log=True)

    def _wait(self, timeout: float) -> Call | None:
        """Mark the calls whose answers have arrived. Return the one that woke us, if any."""
        calls = {c.ref: c for w in self.workers.values() for c in w.calls if not c.answered}
        if not calls:
            return None
        # If we ask for all the answers, Ray fetches them during the training step.
        refs, woke = list(calls), None
        here = ray.wait(refs, num_returns=len(refs), timeout=0)[0]
        if not here and timeout > 0 and (here := ray.wait(refs, timeout=timeout)[0]):
            woke = calls[here[0]]
        for ref in here:
            calls[ref].answered = True
        return woke

    def _read_answer(
        self, worker: RayWorker, call: Call, on_time: bool
    ) -> PendingTask | WorkerDeath | None:
        try:
            kind, pickled, contents = ray.get(call.ref)
        except TaskCancelledError:
            return self._finish(worker, Result([]))
        except RayError as error:  # Batches that were lost with their node count as a death too.
            death = worker.death(error)
            self._add(worker.number)
            return death
        body = cloudpickle.loads(pickled)
        if kind == "error":
            raise body
        if kind == "result":
            pending = self._finish(worker, self._timed(worker, call, body, on_time))
            pending.encoded = batches_in(contents, self.job.lanes)
            return pending
        if kind == "started":
            worker.node, worker.remote_pid, worker.log_path = body
            # The job creates the crash log. We send it only now that we know the path to remove.
            worker.send_job(self._pickled_job)
        elif not worker.ready:
            self._set_ready(worker, True)
            for pending in worker.pending_tasks:
                self._send(worker, pending)
        return None

    def _timed(self, worker: RayWorker, call: Call, result: Result, on_time: bool) -> Result:
        """Convert the result's time to our clock, and add our estimate of the round trip."""
        now, timing = perf_counter(), result.timing
        assert timing is not None
        if on_time and not (call.queued or timing.first):
            self._trips.append(max(0.0, now - call.sent - timing.wall))
        self._task_seconds = max(timing.wall, 1e-6)
        worker.clock_offset = min(worker.clock_offset, now - result.finished)
        timing = timing._replace(round_trip=self._round_trip)
        return result._replace(timing=timing, finished=result.finished + worker.clock_offset)

    def _reassign_tasks(self, starting: list[RayWorker]) -> None:
        """Move tasks to ready workers. Starting takes seconds, or for ever in a full cluster."""
        held = [(t, worker) for worker in starting for t in worker.pending_tasks if t.pin is None]
        for pending, worker in sorted(held, key=lambda pair: pair[0].task.id):
            number = self.least_loaded(0)
            if number is None or not self.workers[number].ready:
                return
            worker.pending_tasks.remove(pending)
            self.submit(pending, number)
            self._retire_if_done(worker)

    def _check_start_timeout(self, starting: list[RayWorker]) -> None:
        now = perf_counter()
        late = [w for w in starting if not w.node and now > w.asked_at + self._start_timeout]
        if not late:
            return
        placed = sum(bool(w.node) for w in self.workers.values() if w.number < self.size)
        needed = any(
            t.pin is not None or not placed for worker in late for t in worker.pending_tasks
        )
        if self._warned and not needed:
            return
        problem = (
            f"{len(late)} of {self.size} workers found no room in the Ray cluster within "
            f"start_timeout={self._start_timeout:g} seconds: {self._cluster.describe_room()}"
        )
        if needed:
            raise RuntimeError(
                f"{problem}. Lower num_workers or num_cpus, or close other loaders. If the cluster "
                "is still growing or is installing a runtime_env, raise start_timeout."
            )
        self._warned, self._room, self._room_expires = True, max(1, placed), now + _CROWDED_SECONDS
        message = f"{problem}. The loader continues with the workers that have started."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
