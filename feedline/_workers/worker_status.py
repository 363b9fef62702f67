"""A few shared integers per worker that say what it is loading, for after a crash or a stall."""

from __future__ import annotations

import mmap
import os
import sys
from typing import IO, Any

from feedline._system import forks
from feedline._transport import libc
from feedline._transport.arena import Arena

MAX_WORKERS = 4096

# A cell's fields. ROW comes first, since it is written for every sample.
ROW, POSITION, TASK = range(3)
NO_ROW = -1  # between samples, or in a call that loads them all
IDLE = 0  # in place of a task's id
READY = -1  # likewise, in a process that has started up and had no task yet

_WIDTH = 8  # Integers in a cache line, so that workers don't contend.
_SIZE = (MAX_WORKERS + 1) * _WIDTH * 8


class StatusTable:
    def __init__(self, memory: Any = None) -> None:
        self._numbers = memoryview(memory or bytearray(_SIZE)).cast("q")

    def of(self, worker: int) -> memoryview:
        return self._numbers[(worker + 1) * _WIDTH : (worker + 2) * _WIDTH]

    def cancel_through(self, task_id: int) -> None:
        self._numbers[0] = task_id

    def is_cancelled(self, task_id: int) -> bool:
        return task_id <= self._numbers[0]


class SharedStatusTable(StatusTable):
    """`handle` opens them in a child: a descriptor to inherit, or on Windows a name."""

    def __init__(self, handle: int | str | None = None) -> None:
        self._file: IO[bytes] | None = None
        if sys.platform == "win32":
            self.handle = handle or f"feedline-{os.urandom(12).hex()}"
            super().__init__(mmap.mmap(-1, _SIZE, tagname=str(self.handle)))
            return
        if handle is None:
            self._file = _nameless_file()
            self._file.truncate(_SIZE)
            handle = self._file.fileno()
        self.handle = handle
        self._memory = mmap.mmap(int(handle), _SIZE)
        super().__init__(self._memory)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._numbers = memoryview(bytearray(_SIZE)).cast("q")
        vars(self).pop("_memory", None)  # It holds a descriptor of its own.


def _nameless_file() -> IO[bytes]:
    with forks.lock:
        if Arena.supported():
            return forks.private(libc.memory_file("feedline-cells"))
        import tempfile

        return forks.private(tempfile.TemporaryFile(buffering=0))
