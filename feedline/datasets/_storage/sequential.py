"""Reading a file from front to back, with read-ahead."""

from __future__ import annotations

import io
from collections import deque
from concurrent.futures import Future

from feedline.datasets._storage.file import File

_FIRST_CHUNK = 1 << 14
_LARGEST_CHUNK = 1 << 22  # also the longest gap that is cheaper to read than to skip
_CHUNKS_AHEAD = 3
_STREAK = 1 << 16  # bytes passed before reading ahead: a look at a header or two is no scan


class Forward(io.RawIOBase):
    """For one thread. Any offset works, but only going forward is fast.

    A store is asked for ever larger chunks, several ahead. A disk does that by itself.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        self._start, self._chunk = 0, b""
        self._coming: deque[tuple[int, int, Future[bytes]]] = deque()  # start, end, data
        self._began = 0  # where the last jump landed
        self._position = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        data = self.read_at(self._position, self._file.size if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def read_at(self, offset: int, length: int) -> bytes:
        """Short only at the end of the file."""
        end, pieces = min(offset + length, self._file.size), []
        while offset < end:
            if not self._start <= offset < self._start + len(self._chunk):
                self._start, self._chunk = self._chunk_at(offset)
            pieces.append(self._chunk[offset - self._start : end - self._start])
            offset += len(pieces[-1])
        return b"".join(pieces)

    def _chunk_at(self, offset: int) -> tuple[int, bytes]:
        file, coming = self._file, self._coming
        if not file.remote:
            return offset, file.read(offset, min(_FIRST_CHUNK, file.size - offset))
        jumped = not self._start <= offset < self._start + len(self._chunk) + _LARGEST_CHUNK
        if jumped:
            self._began = offset
        while coming and not coming[0][0] <= offset < coming[0][1]:
            coming.popleft()[2].cancel()
        passed = offset - self._began
        size = min(max(passed, _FIRST_CHUNK), _LARGEST_CHUNK)
        wanted = 1 + (_CHUNKS_AHEAD if passed >= _STREAK else 0)
        while len(coming) < wanted and (start := coming[-1][1] if coming else offset) < file.size:
            end = min(start + size, file.size)
            coming.append((start, end, file.request(start, end - start)))
        start, _, data = coming.popleft()
        return start, data.result()
