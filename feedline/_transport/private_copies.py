"""Copies of large arrays that take memory only where they are written to."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import IO

from feedline._system import libc
from feedline._transport.arena import Arena
from feedline._transport.regions import Bytes, aligned, map_private, region_at, write_at
from feedline._transport.writers import check_room


class PrivateCopies:
    """Writes memory to a file in RAM once. A copy, or a copy of a copy, is a mapping of that file.

    Args:
        changed: A copy may have been written to, so it is compared before its file is used again.
        deep: Copy even the user's own copy-on-write mappings of files, which may be very large.
    """

    LARGE = 1 << 20  # bytes

    def __init__(self, changed: bool, deep: bool) -> None:
        self._changed, self._deep, self._size = changed, deep, 0
        self._file: IO[bytes] | None = None

    def of(self, original: Bytes) -> Bytes | None:
        """A copy, or None if the original can be shared: it is read-only, or it maps a file."""
        start, size = original.ctypes.data, len(original)
        if not original.flags.writeable:
            return None
        if size >= self.LARGE and (region := region_at(start)) and region.source:
            file, offset = region.source
            again = map_private(file, offset + start - region.address, size)
            if not self._changed or again.data == original.data:
                return again
        elif size >= self.LARGE and Arena.supported():
            mode = _mode_of_file_at(start)
            if mode.endswith("s") or (mode and not self._deep):
                return None
        check_room(size)
        if size < self.LARGE or not Arena.supported():
            return original.copy()
        self._file = self._file or libc.memory_file("feedline-copy")
        offset, self._size = self._size, aligned(self._size + size, mmap.PAGESIZE)
        write_at(self._file.fileno(), original.data, offset)
        return map_private(self._file, offset, size)


def _mode_of_file_at(address: int) -> str:
    """Such as "r--s" for a shared mapping or "rw-p" for a private one. Empty if it maps no file."""
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for span, mode, _, _, inode, *_ in map(bytes.split, maps):
            start, stop = (int(end, 16) for end in span.split(b"-"))
            if start <= address < stop:
                return "" if inode == b"0" else mode.decode()
    return ""
