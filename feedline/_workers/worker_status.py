"""Each worker records what it is loading, so that the loader can explain a crash or a stall."""

from __future__ import annotations

import mmap
import os
import sys
from contextlib import ExitStack
from typing import Any

from feedline._system import forks, libc
from feedline._transport.arena import Arena

MAX_WORKERS = 4096

# The fields of a worker's status. ROW comes first, since it is written for every sample.
ROW, POSITION, TASK = range(3)
NO_ROW = -1  # between samples, or in a call that loads them all
IDLE = 0  # in place of a task's id
READY = -1  # in place of a task's id, in a process that has started and had no task yet

_WIDTH = 8  # A status fills a cache line, so that workers don't slow each other down.
TABLE_BYTES = (MAX_WORKERS + 1) * _WIDTH * 8


class StatusTable:
    """The id of the latest cancelled task, followed by the status of each worker."""

    def __init__(self, memory: Any = None) -> None:
        self._numbers = memoryview(memory or bytearray(TABLE_BYTES)).cast("q")

    @classmethod
    def shared(cls, handle: int | str) -> StatusTable:
        """The table that all processes with this handle share."""
        if sys.platform == "win32":
            return cls(mmap.mmap(-1, TABLE_BYTES, tagname=str(handle)))
        return cls(mmap.mmap(int(handle), TABLE_BYTES))

    def of(self, worker: int) -> memoryview:
        return self._numbers[(worker + 1) * _WIDTH : (worker + 2) * _WIDTH]

    def cancel_through(self, task_id: int) -> None:
        self._numbers[0] = task_id

    def is_cancelled(self, task_id: int) -> bool:
        return task_id <= self._numbers[0]

    def close(self) -> None:
        """Drop the shared mapping, which holds a descriptor."""
        self._numbers = memoryview(bytearray(TABLE_BYTES)).cast("q")


def new_handle(cleanup: ExitStack) -> int | str:
    """A handle for a shared table: a descriptor that `cleanup` closes, or on Windows a name."""
    if sys.platform == "win32":
        return f"feedline-{os.urandom(12).hex()}"
    with forks.lock:
        if Arena.supported():
            file: Any = libc.memory_file("feedline-statuses")
        else:
            import tempfile

            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        cleanup.enter_context(forks.private(file)).truncate(TABLE_BYTES)
    return int(file.fileno())
