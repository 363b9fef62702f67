"""One version of one file, wherever it lives."""

from __future__ import annotations

import io
import os
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar

Range = tuple[int, int]  # offset, length

_LONGEST_GAP = 1 << 13  # between ranges that are fetched as one: room for a tar's headers
_LONGEST_JOINED = 1 << 23  # beyond this, requests in parallel are faster


class File(ABC):
    """A file holds no descriptor or client, so it can be pickled and used on any thread."""

    remote: ClassVar[bool]

    def __init__(self, name: str, size: int, stamp: str, relative: str) -> None:
        self.name = name  # the whole path or URL, less anything secret
        self.size = size
        self.stamp = stamp  # changes when the file is rewritten, or copied elsewhere
        self.relative = relative  # the path below the folder, or the pattern's fixed part

    def __repr__(self) -> str:
        return f"<{self.name}, {self.size} bytes>"

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Return exactly these bytes, or raise an OSError that names the file."""

    def with_suffix(self, suffix: str) -> File | None:
        """The file beside this one whose name ends in that suffix instead, if one can be found."""
        return None

    def request(self, offset: int, length: int) -> Future[bytes]:
        """Begin a read. It runs in the background only if the file is remote."""
        done: Future[bytes] = Future()
        done.set_result(self.read(offset, length))
        return done

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes | memoryview]:
        """Each range's bytes. A store is asked for them at once, and for neighbours together."""
        if self.remote:
            return fetch([(self, offset, length) for offset, length in ranges])
        return [self.read(offset, length) for offset, length in ranges]

    def open(self, preload: Iterable[Range] = ()) -> FileReader:
        """A seekable file object. Reads inside a `preload` range cost no further request."""
        return FileReader(self, sorted(preload) if self.remote else [])

    def _check_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise OSError(
                f"{self.name} has {self.size} bytes, so {length} can't be read at offset {offset}"
            )

    def _changed(self) -> OSError:
        return OSError(
            f"{self.name} has changed since the dataset was made. Create the dataset again to read "
            "the new file."
        )


def fetch(wanted: Sequence[tuple[File, int, int]]) -> list[bytes | memoryview]:
    """The bytes of each (file, offset, length), all requested at once, and neighbours as one."""
    spans: list[tuple[File, int, int]] = []  # file, start, end
    span_of = [0] * len(wanted)
    for number in sorted(range(len(wanted)), key=lambda n: (id(wanted[n][0]), wanted[n][1])):
        file, offset, length = wanted[number]
        file._check_range(offset, length)
        last, start, end = spans[-1] if spans else (None, 0, 0)
        near = last is file and offset - end <= _LONGEST_GAP
        if near and offset + length <= max(end, start + _LONGEST_JOINED):
            spans[-1] = file, start, max(end, offset + length)
        else:
            spans.append((file, offset, offset + length))
        span_of[number] = len(spans) - 1
    requests = [file.request(start, end - start) for file, start, end in spans]
    try:
        data = [memoryview(request.result()) for request in requests]
    finally:
        for request in requests:
            request.cancel()
    return [
        data[span][offset - spans[span][1] :][:length]
        for span, (_, offset, length) in zip(span_of, wanted, strict=True)
    ]


class FileReader(io.RawIOBase):
    """A `File` as a seekable file object. It fetches the sorted `preload` ranges at once."""

    def __init__(self, file: File, preload: Sequence[Range] = ()) -> None:
        self.name = file.name
        self._file = file
        self._at = 0
        self._starts = [offset for offset, _ in preload]
        self._held = file.read_ranges(preload)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        at = offset + (0, self._at, self._file.size)[whence]
        if at < 0:
            raise OSError(f"can't seek to {at} in {self.name}")
        self._at = at
        return at

    def read(self, size: int | None = -1) -> bytes:
        left = self._file.size - self._at
        size = left if size is None or size < 0 else min(size, left)
        if size <= 0:
            return b""
        data = self.read_at(self._at, size)
        self._at += size
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def read_at(self, offset: int, length: int) -> bytes:
        if after := bisect_right(self._starts, offset):
            held, start = self._held[after - 1], offset - self._starts[after - 1]
            if start + length <= len(held):
                return bytes(held[start : start + length])
        return self._file.read(offset, length)
