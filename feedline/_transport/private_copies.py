"""Copies of large arrays that take memory only where they are written to."""

from __future__ import annotations

import mmap
import os
from typing import IO

from feedline._transport.arena import Arena
from feedline._transport.regions import Bytes, PrivateRegion, aligned, region_at, write_at
from feedline._transport.sinks import check_room


class PrivateCopies:
    """Writes memory to a file in RAM once. A copy, or a copy of a copy, is a mapping of that file.

    With `changed`, a copy may have been written to, and is compared before its file is used again.
    """

    LARGE = 1 << 20  # bytes

    def __init__(self, changed: bool) -> None:
        self._changed, self._size = changed, 0
        self._file: IO[bytes] | None = None

    def of(self, original: Bytes) -> Bytes:
        start, size = original.ctypes.data, len(original)
        if size >= self.LARGE and isinstance(region := region_at(start), PrivateRegion):
            again = PrivateRegion.map(region.file, region.offset + start - region.address, size)
            if not self._changed or again.data == original.data:
                return again
        check_room(size)
        if size < self.LARGE or not Arena.supported():
            return original.copy()
        self._file = self._file or open(os.memfd_create("feedline-copy"), "r+b", buffering=0)  # noqa: SIM115
        offset, self._size = self._size, aligned(self._size + size, mmap.PAGESIZE)
        write_at(self._file.fileno(), original.data, offset)
        return PrivateRegion.map(self._file, offset, size)
