"""Keeps a worker's status in a file on its node, to be read after a crash or during a stall.

The worker itself can't be asked: it is dead, or stuck and perhaps holding the GIL. A Ray task on
the same node reads the file instead. The file holds a status table, and then any stack trace.
"""

from __future__ import annotations

import faulthandler
import mmap
import os
import time
from contextlib import suppress
from pathlib import Path

from feedline._workers.child import STACK_SIGNAL
from feedline._workers.worker_status import TABLE_BYTES, StatusTable

Entry = tuple[list[int], str]  # a worker's status, and its Python stack if that could be had


def create(path: str) -> StatusTable:
    """Create the file in the worker, and return the table that it writes its status to."""
    fd = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_APPEND, 0o600)
    os.write(fd, bytes(TABLE_BYTES))
    if STACK_SIGNAL is not None:
        faulthandler.register(STACK_SIGNAL, fd, all_threads=True)
    return StatusTable(mmap.mmap(fd, TABLE_BYTES))


def read_with_stack(path: str, worker: int, pid: int) -> Entry | None:
    """What a live worker is doing."""
    if (entry := _read(path, worker)) is None or STACK_SIGNAL is None:
        return entry
    with suppress(OSError):
        os.truncate(path, TABLE_BYTES)
        os.kill(pid, STACK_SIGNAL)
        size = TABLE_BYTES
        for _ in range(20):  # The stack comes in many small writes.
            time.sleep(0.05)
            before, size = size, os.path.getsize(path)
            if size == before > TABLE_BYTES:
                break
    return _read(path, worker)


def read_and_remove(path: str, worker: int) -> Entry | None:
    """What a dead worker was doing."""
    entry = _read(path, worker)
    with suppress(OSError):
        os.unlink(path)
    return entry


def _read(path: str, worker: int) -> Entry | None:
    try:
        data = Path(path).read_bytes()
    except OSError:
        return None
    status = StatusTable(data[:TABLE_BYTES].ljust(TABLE_BYTES, b"\0")).of(worker).tolist()
    return status, data[TABLE_BYTES:].decode(errors="replace")
