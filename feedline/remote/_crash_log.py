"""A worker's cell, in a file on its node, so that it can be read after a crash or in a stall.

The worker itself can't be asked: it is dead, or stuck and perhaps holding the GIL. A Ray task on
the same node reads the file instead.
"""

from __future__ import annotations

import faulthandler
import mmap
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from feedline._workers.child import STACK_SIGNAL
from feedline._workers.worker_status import StatusTable

_CELL_BYTES = StatusTable().of(0).nbytes  # Stacks are appended after these.


class Findings(NamedTuple):
    status: list[int]
    stack: str = ""


class CrashLog(StatusTable):
    """The cells as one remote worker sees them: there is only its own."""

    def __init__(self, path: str) -> None:
        super().__init__()
        fd = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_APPEND, 0o600)
        os.write(fd, bytes(_CELL_BYTES))
        self._status = memoryview(mmap.mmap(fd, _CELL_BYTES)).cast("q")
        if STACK_SIGNAL is not None:
            faulthandler.register(STACK_SIGNAL, fd, all_threads=True)

    def of(self, worker: int) -> memoryview:
        return self._status


def examine(path: str, pid: int) -> Findings | None:
    """What a live worker is doing."""
    if (findings := _read(path)) is None or STACK_SIGNAL is None:
        return findings
    with suppress(OSError):
        os.truncate(path, _CELL_BYTES)
        os.kill(pid, STACK_SIGNAL)
        size = _CELL_BYTES
        for _ in range(20):  # It comes in many small writes.
            time.sleep(0.05)
            before, size = size, os.path.getsize(path)
            if size == before > _CELL_BYTES:
                break
    return _read(path)


def salvage(path: str) -> Findings | None:
    """What a dead worker was doing. Removes the file."""
    findings = _read(path)
    with suppress(OSError):
        os.unlink(path)
    return findings


def _read(path: str) -> Findings | None:
    try:
        data = Path(path).read_bytes()
    except OSError:
        return None
    status = memoryview(data[:_CELL_BYTES].ljust(_CELL_BYTES, b"\0")).cast("q").tolist()
    return Findings(status, data[_CELL_BYTES:].decode(errors="replace"))
