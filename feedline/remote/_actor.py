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

from feedline._transport import shipment
from feedline._transport.failures import Failure
from feedline._transport.regions import Bytes
from feedline._workers import hygiene
from feedline._workers.cells import READY, TASK
from feedline._workers.clock import runnable_clock
from feedline._workers.identity import keep_torch_out_of_dev_shm
from feedline._workers.pool import make_reader
from feedline._workers.reader import Reader
from feedline._workers.tasks import Broken, Job, Result
from feedline.remote import _blackbox
from feedline.remote._objects import ObjectSink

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
    parts = {"dataset": job.dataset, "collate_fn": job.collate}
    data, large = shipment.dumps(job, {**parts, "worker_init_fn": job.worker_init_fn}, share=True)
    return data, [np.frombuffer(buffer, np.uint8) for buffer in large]


class FeedlineWorker:
    def __init__(self, number: int) -> None:
        self._number, self._sink = number, ObjectSink()
        self._origin = f"worker {number} (process {os.getpid()} on {socket.gethostname()})"
        self._path = os.path.join(tempfile.gettempdir(), f"feedline-{os.urandom(12).hex()}")
        self._cells: _blackbox.BlackBox | None = None
        self._reader: Reader | None = None
        self._for_life = ExitStack()
        self._runnable = self._for_life.enter_context(runnable_clock())
        self._cpu_at_return = 0.0
        os.environ.update(hygiene.ENVIRONMENT)
        hygiene.keep_freed_memory()

    def hello(self) -> Answer:
        return _answer(Home(ray.get_runtime_context().get_node_id(), os.getpid(), self._path))

    def adopt(self, shipped: Shipped) -> Answer:
        data, arrays = shipped
        self._reader = None
        try:
            self._cells = self._cells or _blackbox.BlackBox(self._path)
            if sum(map(len, arrays)) <= _PRIVATE_BYTES:
                arrays = [array.copy() for array in arrays]
            job = shipment.loads(data, [array.data for array in arrays])
            hygiene.cap_threads(hygiene.thread_pools())
            hygiene.keep_off_accelerators()
            self._reader = make_reader(job, "process", self._number, self._cells)
            keep_torch_out_of_dev_shm()
            self._cells.of(self._number)[TASK] = READY
        except Exception as error:
            return _answer(Broken(Failure(error, self._origin)))
        self._cpu_at_return = time.thread_time()
        return _answer(None)

    def load(self, request: bytes) -> Answer:
        sending = time.thread_time() - self._cpu_at_return
        try:
            assert self._reader is not None
            task, self._reader.workers = cloudpickle.loads(request)
            result = self._reader.run(task, self._sink, self._runnable)
            for _, _, note in result.items:
                if note is not None and note.error is not None:
                    note.error = Failure(note.error, self._origin)
            return _answer(_charged(result, sending), self._sink.take())
        except Exception as error:
            return _answer(Broken(Failure(error, self._origin)))
        finally:
            self._cpu_at_return = time.thread_time()

    def leave(self) -> None:
        hygiene.flush_output()
        _blackbox.salvage(self._path)


def _answer(message: Any, contents: Bytes | None = None) -> Answer:
    return cloudpickle.dumps(message), contents


def _charged(result: Result, sending: float) -> Result:
    """Ray stores a result once `load` has returned, so each task bears the cost of the last."""
    timing = result.timing
    assert timing is not None
    wall, cpu, pack = timing.wall + sending, timing.cpu + sending, timing.pack + sending
    return result._replace(timing=timing._replace(wall=wall, cpu=cpu, pack=pack))
