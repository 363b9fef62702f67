"""The Ray actor that a remote worker runs. It uses the same reader as a local worker process.

Messages are pickled here rather than by Ray, which would make their arrays read-only and wrap
their exceptions.
"""

from __future__ import annotations

import os
import socket
import tempfile
import time
from contextlib import ExitStack
from typing import Any

import cloudpickle
import numpy as np
import ray

from feedline._transport import dataset_pickle
from feedline._transport.failures import Failure
from feedline._transport.regions import Bytes
from feedline._transport.writers import BufferWriter
from feedline._workers import child, worker_setup
from feedline._workers.clock import runnable_clock
from feedline._workers.tasks import Job, Result, TaskRunner
from feedline._workers.worker_status import StatusTable
from feedline.remote import _crash_log

# Up to this many bytes of a dataset's arrays, each worker gets a copy that it may write to.
_PRIVATE_BYTES = 64 << 20

PickledJob = tuple[bytes, list[Bytes]]  # a pickle, and the large arrays that were left out of it
# "started", "ready", "result" or "error", then a pickle, then the bytes of a result's batches.
Answer = tuple[str, bytes, Bytes | None]


def pickle_job(job: Job) -> PickledJob:
    data, large = dataset_pickle.dumps(job, job.user_objects, share=True)
    return data, [np.frombuffer(buffer, np.uint8) for buffer in large]


class FeedlineWorker:
    def __init__(self, number: int) -> None:
        self._number, self._writer = number, BufferWriter()
        self._origin = f"worker {number} (process {os.getpid()} on {socket.gethostname()})"
        self._log_path = os.path.join(tempfile.gettempdir(), f"feedline-{os.urandom(12).hex()}")
        self._statuses: StatusTable | None = None
        self._reader: TaskRunner | None = None
        self._clock = ExitStack()  # It stays open for as long as the actor lives.
        self._runnable = self._clock.enter_context(runnable_clock())
        self._cpu_at_return = 0.0
        os.environ.update(worker_setup.ENVIRONMENT)
        worker_setup.keep_freed_memory()

    def locate(self) -> Answer:
        node = ray.get_runtime_context().get_node_id()
        return _answer("started", (node, os.getpid(), self._log_path))

    def load_job(self, pickled: PickledJob) -> Answer:
        data, arrays = pickled
        self._reader = None
        try:
            self._statuses = self._statuses or _crash_log.create(self._log_path)
            if sum(map(len, arrays)) <= _PRIVATE_BYTES:
                arrays = [array.copy() for array in arrays]
            job = dataset_pickle.loads(data, [array.data for array in arrays])
            worker_setup.cap_threads(worker_setup.thread_pools())
            self._reader = child.make_reader(job, self._number, self._statuses)
        except Exception as error:
            return _answer("error", Failure(error, self._origin))
        self._cpu_at_return = time.thread_time()
        return _answer("ready", None)

    def run_task(self, request: bytes) -> Answer:
        # Ray stores a result only after this method returns, so the next task counts that time.
        storing = time.thread_time() - self._cpu_at_return
        try:
            assert self._reader is not None
            task, self._reader.workers = cloudpickle.loads(request)
            result = self._reader.run(task, self._writer, self._runnable)
            child.wrap_errors(result, self._origin)
            return _answer("result", _add_packing_time(result, storing), self._writer.take())
        except Exception as error:
            return _answer("error", Failure(error, self._origin))
        finally:
            self._cpu_at_return = time.thread_time()

    def clean_up(self) -> None:
        worker_setup.flush_output()
        _crash_log.read_and_remove(self._log_path, self._number)


def _answer(kind: str, body: Any, contents: Bytes | None = None) -> Answer:
    return kind, cloudpickle.dumps(body), contents


def _add_packing_time(result: Result, seconds: float) -> Result:
    timing = result.timing
    assert timing is not None
    wall, cpu, pack = timing.wall + seconds, timing.cpu + seconds, timing.pack + seconds
    return result._replace(timing=timing._replace(wall=wall, cpu=cpu, pack=pack))
