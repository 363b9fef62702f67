"""The life of a worker process, forked or fresh."""

from __future__ import annotations

import _thread
import faulthandler
import functools
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import IO, Any, NamedTuple, NoReturn

from feedline._system import forks
from feedline._transport.channel import Channel, frame
from feedline._transport.failures import Failure
from feedline._transport.writers import MessageWriter, SlotWriter
from feedline._workers import worker_setup
from feedline._workers.clock import runnable_clock
from feedline._workers.identity import keep_torch_out_of_dev_shm
from feedline._workers.messages import Hello, Reply, Request
from feedline._workers.pool import GRACE
from feedline._workers.tasks import Job, TaskRunner, WorkerFailure
from feedline._workers.worker_status import READY, TASK, SharedStatusTable

STACK_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)
_TERMINATED = 128 + signal.SIGTERM


class Handles(NamedTuple):
    """What all of a pool's workers inherit."""

    arena: int | None
    statuses: int | str
    stacks: int | None  # Where a worker writes its stack on STACK_SIGNAL.


def main(
    connection: socket.socket,
    number: int,
    handles: Handles,
    job: Job | None,
    prepare: Callable[[], object],
) -> NoReturn:
    """Serve until the trainer hangs up. A fresh interpreter gets its job as a message."""
    status = 1
    try:
        try:
            _Server(forks.private(connection), number, handles).serve(job, prepare)
        finally:
            signal.signal(signal.SIGTERM, _ignore)
    except EOFError:
        status = 0
    except KeyboardInterrupt:
        status = _TERMINATED
    except BaseException:
        _exit_soon(status)
        traceback.print_exc()
    finally:
        try:
            worker_setup.finish_multiprocessing()
            worker_setup.flush_output()
        finally:
            os._exit(status)  # The exit handlers in this process are the trainer's.


def _unwind(worker: int, null: IO[str], *_: object) -> NoReturn:
    """Unwinding releases any lock that the dataset shares with other processes."""
    if os.getpid() != worker:  # A process that the dataset forked has inherited this handler.
        os._exit(_TERMINATED)
    signal.signal(signal.SIGTERM, _ignore)
    # The interrupt may land in an import or a `__del__`, whose complaints would only mislead.
    os.dup2(null.fileno(), 2)
    sys.stderr = null
    _exit_soon(_TERMINATED)
    raise KeyboardInterrupt


def _ignore(*_: object) -> None:
    """Python prints an error if a signal that has just arrived finds SIG_IGN in its place."""


def _exit_soon(status: int) -> None:
    """The dataset's clean-up may wait for ever, and the trainer is waiting for us."""

    def wait_and_exit() -> None:
        time.sleep(GRACE)
        os._exit(status)

    _thread.start_new_thread(wait_and_exit, ())


class _Server:
    def __init__(self, connection: socket.socket, number: int, handles: Handles) -> None:
        self._channel, self._number, self._handles = Channel(connection), number, handles
        self._writer = MessageWriter() if handles.arena is None else SlotWriter(handles.arena)
        self._origin = f"worker {number} (process {os.getpid()})"

    def serve(self, job: Job | None, prepare: Callable[[], object]) -> None:
        reader = None
        try:
            prepare()
            self._set_up()
            self._channel.send(frame(Hello(os.getpid(), ready=job is not None)))
            reader = None if job is None else self._adopt(job)
        except Exception as error:
            self._report(error)
        with runnable_clock() as runnable:
            while True:
                for message in self._channel.receive():
                    try:
                        if type(message) is not tuple:
                            reader = None
                            reader = self._adopt(message.open(self._handles.arena))
                            self._channel.send(frame(Hello(os.getpid(), ready=True)))
                        elif reader is not None:
                            reply = self._run(reader, Request.from_plain(message), runnable)
                            self._channel.send(frame(reply.to_plain()))
                    except Exception as error:
                        self._report(error)

    def _set_up(self) -> None:
        null = open(os.devnull, "w", errors="replace")  # noqa: SIM115
        signal.signal(signal.SIGTERM, functools.partial(_unwind, os.getpid(), null))
        if STACK_SIGNAL is not None and self._handles.stacks is not None:
            faulthandler.register(STACK_SIGNAL, self._handles.stacks, all_threads=False)
        worker_setup.keep_freed_memory()
        self._statuses = SharedStatusTable(self._handles.statuses)

    def _report(self, error: Exception) -> None:
        """The trainer raises it, and ends this worker."""
        self._channel.send(frame(WorkerFailure(Failure(error, self._origin))))

    def _adopt(self, job: Job) -> TaskRunner:
        worker_setup.keep_off_accelerators()
        reader = job.reader("process", self._number, self._statuses)
        keep_torch_out_of_dev_shm()
        self._statuses.of(self._number)[TASK] = READY
        return reader

    def _run(self, reader: TaskRunner, request: Request, runnable: Any) -> Reply:
        writer, reader.workers = self._writer, request.workers
        if isinstance(writer, SlotWriter):
            writer.open(request.slot, request.capacity)
        result = reader.run(request.task, writer, runnable)
        for _, _, metadata in result.items:
            if metadata is not None and metadata.error is not None:
                metadata.error = Failure(metadata.error, self._origin)
        if sys.stdout is sys.__stdout__:  # What the dataset printed survives a kill.
            worker_setup.flush_output()
        if isinstance(writer, SlotWriter):
            return Reply(result, writer.used, writer.capacity, None)
        return Reply(result, 0, 0, writer.take())
