"""Workers that are threads of the trainer's process."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from feedline._transport.sinks import LocalSink
from feedline._workers.cells import Cells
from feedline._workers.clock import runnable_clock
from feedline._workers.inheritance import file_locks
from feedline._workers.pool import GRACE, Death, Pool, Ticket, Worker, make_reader
from feedline._workers.tasks import Job, Result, Task


class ThreadWorker(Worker):
    def __init__(self, number: int, pool: ThreadPool) -> None:
        super().__init__(number)
        self.ready = True
        self.inbox: SimpleQueue[tuple[Task, int] | None] = SimpleQueue()
        arguments = pool.job, pool.cells, pool.outbox, pool.sink, pool.locks
        # A daemon, so that one stuck in a sample can't keep the interpreter from exiting.
        self.thread = threading.Thread(
            target=self._serve, args=arguments, name=f"feedline-{number}", daemon=True
        )
        self.thread.start()

    def _serve(
        self, job: Job, cells: Cells, outbox: Outbox, sink: LocalSink, locks: list[threading.Lock]
    ) -> None:
        try:
            reader, sink = make_reader(job, "thread", self.number, cells), sink.sibling()
            with runnable_clock() as runnable:
                while (message := self.inbox.get()) is not None:
                    task, reader.workers = message
                    with ExitStack() as held:
                        for lock in locks:
                            held.enter_context(lock)
                        outbox.put((self, reader.run(task, sink, runnable)))
        except BaseException as error:
            outbox.put((self, error))


Outbox = SimpleQueue[tuple[ThreadWorker, Result | BaseException]]


class ThreadPool(Pool[ThreadWorker]):
    kind = "thread"

    def __init__(self, job: Job) -> None:
        super().__init__(job, Cells())
        self.outbox: Outbox = SimpleQueue()
        self.sink = LocalSink()
        self.locks = file_locks(job)
        self._leaving: list[threading.Thread] = []

    def collect(self, timeout: float) -> list[Ticket | Death]:
        finished: list[Ticket | Death] = []
        with suppress(Empty):
            while True:
                worker, result = self.outbox.get(timeout > 0 and not finished, timeout)
                if isinstance(result, BaseException):
                    raise result
                finished.append(self._finish(worker, result))
        return finished

    def stack_of(self, number: int) -> str:
        frame = sys._current_frames().get(self.workers[number].thread.ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def close(self) -> None:
        self.cells.cancel_through(sys.maxsize)
        while self.workers:
            self._stop(self.workers.popitem()[1])
        deadline = time.monotonic() + GRACE
        for thread in self._leaving:
            if thread is not threading.current_thread():  # The collector may run on any of them.
                thread.join(max(0.0, deadline - time.monotonic()))

    def _start(self, number: int) -> ThreadWorker:
        return ThreadWorker(number, self)

    def _send(self, worker: ThreadWorker, ticket: Ticket) -> None:
        worker.inbox.put((ticket.task, self.size))

    def _stop(self, worker: ThreadWorker) -> None:
        worker.inbox.put(None)
        self._leaving = [*filter(threading.Thread.is_alive, self._leaving), worker.thread]
