"""Workers that are threads of the training process."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from feedline._transport.writers import LocalWriter
from feedline._workers.clock import runnable_clock
from feedline._workers.inherited_files import file_locks
from feedline._workers.pool import GRACE, PendingTask, Pool, Worker, WorkerDeath
from feedline._workers.tasks import Job, Result, Task
from feedline._workers.worker_status import StatusTable


class ThreadWorker(Worker):
    def __init__(self, number: int, serve: Callable[[ThreadWorker], None]) -> None:
        super().__init__(number, ready=True)
        self.inbox: SimpleQueue[tuple[Task, int] | None] = SimpleQueue()
        # It is a daemon, so that one stuck in a sample can't keep the interpreter from exiting.
        self.thread = threading.Thread(None, serve, f"feedline-{number}", [self], daemon=True)
        self.thread.start()


class ThreadPool(Pool[ThreadWorker]):
    kind = "thread"

    def __init__(self, job: Job) -> None:
        super().__init__(job, StatusTable())
        self._outbox: SimpleQueue[tuple[ThreadWorker, Result | BaseException]] = SimpleQueue()
        self._writer, self._locks = LocalWriter(), file_locks(job)
        self._leaving: list[threading.Thread] = []

    def collect(self, timeout: float) -> list[PendingTask | WorkerDeath]:
        finished: list[PendingTask | WorkerDeath] = []
        with suppress(Empty):
            while True:
                worker, result = self._outbox.get(timeout > 0 and not finished, timeout)
                if isinstance(result, BaseException):
                    raise result
                finished.append(self._finish(worker, result))
        return finished

    def status_and_stack(self, number: int) -> tuple[list[int], str]:
        status = self.statuses.of(number).tolist()
        frame = sys._current_frames().get(self.workers[number].thread.ident or 0)
        return status, "".join(traceback.format_stack(frame)) if frame else ""

    def close(self) -> None:
        self.cancel_through(sys.maxsize)
        while self.workers:
            self._stop(self.workers.popitem()[1])
        deadline = time.monotonic() + GRACE
        for thread in self._leaving:
            # The garbage collector may be closing this pool from one of its own threads.
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _start(self, number: int) -> ThreadWorker:
        return ThreadWorker(number, self._serve)

    def _send(self, worker: ThreadWorker, pending: PendingTask) -> None:
        worker.inbox.put((pending.task, self.size))

    def _stop(self, worker: ThreadWorker) -> None:
        worker.inbox.put(None)
        self._leaving = [*filter(threading.Thread.is_alive, self._leaving), worker.thread]

    def _serve(self, worker: ThreadWorker) -> None:
        """The main loop of a worker's thread."""
        try:
            reader = self.job.reader("thread", worker.number, self.statuses)
            writer = LocalWriter(sibling=self._writer)
            with runnable_clock() as runnable:
                while (message := worker.inbox.get()) is not None:
                    task, reader.workers = message
                    with ExitStack() as held:
                        for lock in self._locks:
                            held.enter_context(lock)
                        self._outbox.put((worker, reader.run(task, writer, runnable)))
        except BaseException as error:
            self._outbox.put((worker, error))
