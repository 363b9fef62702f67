"""Counts what happens to a cache's reads, over all the processes and threads of one run."""

from __future__ import annotations

import mmap
import threading
from enum import IntEnum
from typing import Any

from feedline.datasets._cache import shared_file


class Event(IntEnum):
    HIT = 0
    MISS = 1
    DAMAGED = 2
    # These say why a sample that was missed hasn't been kept.
    FULL = 3
    WRITE_FAILED = 4
    DREW = 5
    UNSUPPORTED = 6
    OTHER_KEY = 7
    DISABLED = 8


_ROWS = 512
_COUNT_BYTES = _ROWS * len(Event) * 8
_REASON_BYTES = 1024
_FILE_BYTES = _COUNT_BYTES + len(Event) * _REASON_BYTES


class Counters:
    """Each thread adds to the row that its id picks, so none needs a lock.

    Two threads that pick one row, and add to it at the same instant, lose a count.
    """

    def __init__(self, file: shared_file.SharedFile | None = None) -> None:
        self._file = file or shared_file.in_memory()
        if not self._file.size():
            self._file.resize(_FILE_BYTES)
        self._memory = mmap.mmap(self._file.descriptor, _FILE_BYTES)
        self._counts = memoryview(self._memory)[:_COUNT_BYTES].cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return Counters, (self._file,)

    def add(self, event: Event, count: int = 1) -> None:
        self._counts[threading.get_native_id() % _ROWS * len(Event) + event] += count

    def total(self, event: Event) -> int:
        return sum(self._counts[event :: len(Event)])

    def reason(self, event: Event) -> str:
        return self._memory[_reason_span(event)].rstrip(b"\0").decode(errors="ignore")

    def set_reason(self, event: Event, reason: str) -> None:
        data = reason.encode(errors="backslashreplace")
        self._memory[_reason_span(event)] = data[:_REASON_BYTES].ljust(_REASON_BYTES, b"\0")


def _reason_span(event: Event) -> slice:
    start = _COUNT_BYTES + event * _REASON_BYTES
    return slice(start, start + _REASON_BYTES)
