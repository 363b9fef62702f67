"""The worker's side: a Ray actor around the same reader as every other worker's.

Messages are pickled here rather than by Ray, which would make their arrays read-only and wrap
their exceptions.
"""

from __future__ import annotations

import os
import socket
import tempfile
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import ray

from feedline._transport import dataset_pickle
from feedline._transport.failures import Failure
from feedline._transport.regions import Bytes
from feedline._workers import worker_setup
from feedline._workers.clock import runnable_clock
from feedline._workers.identity import keep_torch_out_of_dev_shm
from feedline._workers.tasks import Job, Result, TaskRunner, WorkerFailure
from feedline._workers.worker_status import READY, TASK
from feedline.remote import _crash_log
from feedline.remote._objects import ObjectWriter

# Up to this many bytes of a dataset's arrays, each worker gets a copy that it may write to.
_PRIVATE_BYTES = 64 << 20

Shipped = tuple[bytes, list[Bytes]]
Answer = tuple[bytes, Bytes | None]  # a pickled message, and the bytes of its batches


class Home(NamedTuple):
    """Where a worker has been placed."""

    node: str
    pid: int
    blackbox: str


def ship(job: Job) -> Shipped:
    data, large = dataset_pickle.dumps(job, job.user_objects, share=True)
    return data, [np.frombuffer(buffer, np.uint8) for buffer in large]


class FeedlineWorker:
    def __init__(self, number: int) -> None:
        self._number, self._writer = number, ObjectWriter()
        self._origin = f"worker {number} (process {os.getpid()} on {socket.gethostname()})"
        self._path = os.path.join(tempfile.gettempdir(), f"feedline-{os.urandom(12).hex()}")
        self._statuses: _crash_log.CrashLog | None = None
        self._reader: TaskRunner | None = None
        self._for_life = ExitStack()
        self._runnable = self._for_life.enter_context(runnable_clock())
        self._cpu_at_return = 0.0
        os.environ.update(worker_setup.ENVIRONMENT)
        worker_setup.keep_freed_memory()

    def hello(self) -> Answer:
        return _answer(Home(ray.get_runtime_context().get_node_id(), os.getpid(), self._path))

    def adopt(self, shipped: Shipped) -> Answer:
        data, arrays = shipped
        self._reader = None
        try:
            self._statuses = self._statuses or _crash_log.CrashLog(self._path)
            if sum(map(len, arrays)) <= _PRIVATE_BYTES:
                arrays = [array.copy() for array in arrays]
            job = dataset_pickle.loads(data, [array.data for array in arrays])
            worker_setup.cap_threads(worker_setup.thread_pools())
            worker_setup.keep_off_accelerators()
            self._reader = job.reader("process", self._number, self._statuses)
            keep_torch_out_of_dev_shm()
            self._statuses.of(self._number)[TASK] = READY
        except Exception as error:
            return _answer(WorkerFailure(Failure(error, self._origin)))
        self._cpu_at_return = time.thread_time()
        return _answer(None)

    def load(self, request: bytes) -> Answer:
        sending = time.thread_time() - self._cpu_at_return
        try:
            assert self._reader is not None
            task, self._reader.workers = cloudpickle.loads(request)
            result = self._reader.run(task, self._writer, self._runnable)
            for _, _, metadata in result.items:
                if metadata is not None and metadata.error is not None:
                    metadata.error = Failure(metadata.error, self._origin)
            return _answer(_charged(result, sending), self._writer.take())
        except Exception as error:
            return _answer(WorkerFailure(Failure(error, self._origin)))
        finally:
            self._cpu_at_return = time.thread_time()

    def leave(self) -> None:
        worker_setup.flush_output()
        _crash_log.salvage(self._path)


def _answer(message: Any, contents: Bytes | None = None) -> Answer:
    return cloudpickle.dumps(message), contents


def _charged(result: Result, sending: float) -> Result:
    """Ray stores a result once `load` has returned, so each task bears the cost of the last."""
    timing = result.timing
    assert timing is not None
    wall, cpu, pack = timing.wall + sending, timing.cpu + sending, timing.pack + sending
    return result._replace(timing=timing._replace(wall=wall, cpu=cpu, pack=pack))
