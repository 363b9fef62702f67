"""The main loop of a worker process, whether it was forked or is a fresh interpreter.

The pool sends a "job" or a "task". The worker sends "started", "ready", a "result" or an
"error". Each message is a tuple of that word and plain values, because pickle looks up every class
that it meets, and after a training step has emptied the CPU's caches that is slow.
"""

from __future__ import annotations

import _thread
import faulthandler
import functools
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np

from feedline._system import forks, worker_warnings
from feedline._system.libraries.torch import keep_torch_out_of_dev_shm
from feedline._transport.channel import Channel
from feedline._transport.dataset_pickle import load_from_arena
from feedline._transport.failures import Failure
from feedline._transport.writers import BufferWriter, SlotWriter
from feedline._workers import worker_setup
from feedline._workers.clock import runnable_clock
from feedline._workers.pool import GRACE
from feedline._workers.tasks import DataWarning, Job, Result, Task, TaskRunner
from feedline._workers.worker_status import READY, TASK, StatusTable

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
    """Serve until the training process hangs up. A fresh interpreter gets its job as a message."""
    status = 1
    try:
        try:
            _serve(Channel(forks.private(connection)), number, handles, job, prepare)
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
            os._exit(status)  # The exit handlers in this process are the training process's.


def make_reader(job: Job, number: int, statuses: StatusTable) -> TaskRunner:
    """Make the reader of a worker that has its own process, on this machine or on a cluster."""
    worker_setup.keep_off_accelerators()
    reader = job.reader("process", number, statuses)
    keep_torch_out_of_dev_shm()
    statuses.of(number)[TASK] = READY
    return reader


def wrap_errors(result: Result, origin: str) -> None:
    """Make the errors of a result's batches safe to pickle."""
    for _, _, metadata in result.items:
        if metadata is not None and metadata.error is not None:
            metadata.error = Failure(metadata.error, origin)


def _serve(
    channel: Channel, number: int, handles: Handles, job: Job | None, prepare: Callable[[], object]
) -> None:
    writer = BufferWriter() if handles.arena is None else SlotWriter(handles.arena)
    reader, origin = None, f"worker {number} (process {os.getpid()})"
    try:
        prepare()
        _handle_signals(handles.stacks)
        worker_setup.keep_freed_memory()
        worker_warnings.start_collecting()
        statuses = StatusTable.shared(handles.statuses)
        channel.send(("started" if job is None else "ready", os.getpid()))
        reader = None if job is None else make_reader(job, number, statuses)
    except Exception as error:  # The training process raises it, and ends this worker.
        channel.send(("error", Failure(error, origin)))
    with runnable_clock() as runnable:
        while True:
            for kind, body in channel.receive():
                try:
                    if kind == "job":
                        reader = None  # Free the old dataset before loading the new one.
                        reader = make_reader(load_from_arena(body, handles.arena), number, statuses)
                        channel.send(("ready", os.getpid()))
                    elif reader is not None:
                        channel.send(("result", _run(body, reader, writer, runnable, origin)))
                except Exception as error:
                    channel.send(("error", Failure(error, origin)))


def _run(request: Any, reader: TaskRunner, writer: BufferWriter, runnable: Any, origin: str) -> Any:
    """Turn a request from `ProcessPool._send` into a reply for `ProcessPool._accept`."""
    fields, keys_shape, reader.workers, slot = request
    task: Any = Task(*fields)
    keys = task.keys if keys_shape is None else np.ndarray(keys_shape, np.int64, task.keys)
    if isinstance(writer, SlotWriter):
        writer.open(*slot)
    result = reader.run(task._replace(keys=keys, serials=range(*task.serials)), writer, runnable)
    wrap_errors(result, origin)
    if messages := worker_warnings.take():
        result = result._replace(data_warnings=[*result.data_warnings, *map(DataWarning, messages)])
    if sys.stdout is sys.__stdout__:  # Flush now, so that what the dataset printed survives a kill.
        worker_setup.flush_output()
    items, timing, *rest = result
    if isinstance(writer, SlotWriter):
        return items, timing and tuple(timing), rest, (writer.used, writer.capacity)
    return items, timing and tuple(timing), rest, pickle.PickleBuffer(writer.take().data)


def _handle_signals(stacks: int | None) -> None:
    # It stays open until the process exits. Without `closefd=False`, replacing the handler would
    # free the file, and Python would warn that it had not been closed.
    null = open(os.open(os.devnull, os.O_WRONLY), "w", errors="replace", closefd=False)  # noqa: SIM115
    signal.signal(signal.SIGTERM, functools.partial(_unwind, os.getpid(), null))
    if STACK_SIGNAL is not None and stacks is not None:
        faulthandler.register(STACK_SIGNAL, stacks, all_threads=False)


def _unwind(worker: int, null: IO[str], *_: object) -> NoReturn:
    """Handle SIGTERM by raising, which releases any lock that the dataset shares with others."""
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
    """Exit after GRACE seconds, even if the dataset's clean-up hangs."""

    def wait_and_exit() -> None:
        time.sleep(GRACE)
        os._exit(status)

    _thread.start_new_thread(wait_and_exit, ())
