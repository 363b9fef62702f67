"""No workers: the training process runs each task as it submits it."""

from __future__ import annotations

import threading
from contextlib import ExitStack

from feedline._transport.writers import LocalWriter
from feedline._workers.clock import runnable_clock
from feedline._workers.pool import PendingTask, Pool, Worker, WorkerDeath
from feedline._workers.tasks import Job
from feedline._workers.worker_status import StatusTable


class InlinePool(Pool[Worker]):
    kind = "inline"
    reusable = True  # The next epoch can use the memory that the writer recycles.

    def __init__(self, job: Job) -> None:
        super().__init__(job, StatusTable())
        self._reader = job.reader("inline", 0, self.statuses)
        self._writer = LocalWriter()
        self._finished: list[PendingTask | WorkerDeath] = []
        self._clocks, self._thread = ExitStack(), 0

    def resize(self, size: int) -> None:
        super().resize(1)

    def collect(self, timeout: float) -> list[PendingTask | WorkerDeath]:
        finished, self._finished = self._finished, []
        return finished

    def renew(self, job: Job) -> None:
        self.job, self._reader = job, job.reader("inline", 0, self.statuses)

    def close(self) -> None:
        self._writer, self._thread = LocalWriter(), 0
        self._clocks.close()

    def _start(self, number: int) -> Worker:
        return Worker(number, ready=True)

    def _send(self, worker: Worker, pending: PendingTask) -> None:
        # Each thread needs its own clock. `get_ident()` won't do, as a new thread often reuses it.
        if self._thread != (thread := threading.get_native_id()):
            self._clocks.close()
            self._runnable, self._thread = self._clocks.enter_context(runnable_clock()), thread
        result = self._reader.run(pending.task, self._writer, self._runnable)
        self._finished.append(self._finish(worker, result))

    def _stop(self, worker: Worker) -> None:
        pass
