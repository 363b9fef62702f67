"""No workers: the trainer runs each task as it submits it."""

from __future__ import annotations

import threading
from contextlib import ExitStack

from feedline._transport.sinks import LocalSink
from feedline._workers.cells import Cells
from feedline._workers.clock import runnable_clock
from feedline._workers.pool import Death, Pool, Ticket, Worker, make_reader
from feedline._workers.tasks import Job


class InlinePool(Pool[Worker]):
    kind = "inline"
    reusable = True  # for the sink's memory

    def __init__(self, job: Job) -> None:
        super().__init__(job, Cells())
        self._reader = make_reader(job, "inline", 0, self.cells)
        self._sink = LocalSink()
        self._finished: list[Ticket | Death] = []
        self._clocks, self._thread = ExitStack(), 0

    def resize(self, size: int) -> None:
        super().resize(1)

    def collect(self, timeout: float) -> list[Ticket | Death]:
        finished, self._finished = self._finished, []
        return finished

    def renew(self, job: Job) -> None:
        self.job, self._reader = job, make_reader(job, "inline", 0, self.cells)

    def close(self) -> None:
        self._sink, self._thread = LocalSink(), 0
        self._clocks.close()

    def _start(self, number: int) -> Worker:
        worker = Worker(number)
        worker.ready = True
        return worker

    def _send(self, worker: Worker, ticket: Ticket) -> None:
        # A clock is one thread's. Unlike `get_ident()`, this id doesn't pass straight to the next.
        if self._thread != (thread := threading.get_native_id()):
            self._clocks.close()
            self._runnable, self._thread = self._clocks.enter_context(runnable_clock()), thread
        result = self._reader.run(ticket.task, self._sink, self._runnable)
        self._finished.append(self._finish(worker, result))

    def _stop(self, worker: Worker) -> None:
        pass
