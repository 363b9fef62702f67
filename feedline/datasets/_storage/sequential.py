"""Reading a file from front to back, with read-ahead."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future

from feedline.datasets._storage.file import File, FileReader

_FIRST_CHUNK = 1 << 14
_LARGEST_CHUNK = 1 << 22  # also the longest gap that is cheaper to read than to skip
_CHUNKS_AHEAD = 3
_STREAK = 1 << 16  # bytes passed before reading ahead: a look at a header or two is no scan


class SequentialReader(FileReader):
    """Reads a file on one thread. It can read at any offset, but is fast only when going forward.

    It asks a store for ever larger chunks, several at a time. A disk reads ahead by itself.
    """

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._start, self._chunk = 0, b""
        self._coming: deque[tuple[int, int, Future[bytes]]] = deque()  # start, end, data
        self._began = 0  # where the last jump landed

    def read_at(self, offset: int, length: int) -> bytes:
        """Return fewer than `length` bytes only at the end of the file."""
        end, pieces = min(offset + length, self._file.size), []
        while offset < end:
            if not self._start <= offset < self._start + len(self._chunk):
                self._start, self._chunk = self._chunk_at(offset, end - offset)
            pieces.append(self._chunk[offset - self._start : end - self._start])
            offset += len(pieces[-1])
        return b"".join(pieces)

    def _chunk_at(self, offset: int, length: int) -> tuple[int, bytes]:
        file, coming = self._file, self._coming
        if not file.remote:
            return offset, file.read(offset, min(max(length, _FIRST_CHUNK), file.size - offset))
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
