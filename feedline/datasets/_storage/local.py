"""Files on a disk, opened on demand."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from feedline.datasets._storage import descriptors
from feedline.datasets._storage.file import File

_MOST_OPEN = 64  # in a process, over all datasets


class _Descriptor:
    """Closes with its last reference, so that dropping one never disturbs a thread's read."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]
        close(self.number)


# Reads name their offset, so forked children may share these.
_open: dict[tuple[str, str], _Descriptor] = {}
descriptors.closers.append(_open.clear)
readers = descriptors.ThreadLimit(descriptors.FILES_BEING_READ)


class LocalFile(File):
    remote = False

    def __init__(self, path: str, relative: str | None = None) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{path} is not a regular file, so it can't be read by offset")
        super().__init__(path, status.st_size, _stamp(status), relative or os.path.basename(path))

    def read(self, offset: int, length: int) -> bytes:
        self._check_range(offset, length)
        with readers.semaphore:
            data = self._read_some(offset, length)
            while len(data) < length:  # one call gives 2 GB at most
                if not (more := self._read_some(offset + len(data), length - len(data))):
                    raise self._changed()
                data += more
        return data

    def with_suffix(self, suffix: str) -> File | None:
        path = os.path.splitext(self.name)[0] + suffix
        return LocalFile(path) if os.path.isfile(path) else None

    def check_unchanged(self) -> None:
        if _stamp(os.stat(self.name)) != self.stamp:
            raise self._changed()

    def descriptor(self) -> _Descriptor:
        """The open file, which is still the version that was found. Hold `readers` for it."""
        key = self.name, self.stamp
        descriptor = _open.get(key)
        if descriptor is None:
            readers.update()
            descriptor = descriptors.with_descriptor(
                lambda: _Descriptor(os.open(self.name, os.O_RDONLY)), f"open {self.name}"
            )
        if _stamp(os.fstat(descriptor.number)) != self.stamp:
            raise self._changed()
        if key not in _open:
            _open[key] = descriptor
            most = min(_MOST_OPEN, descriptors.share(descriptors.KEPT_FILES))
            while len(_open) > most:
                with suppress(KeyError, RuntimeError, StopIteration):  # Another thread changed it.
                    del _open[next(iter(_open))]
        return descriptor

    def _read_some(self, offset: int, length: int) -> bytes:
        descriptor = self.descriptor()
        try:
            if hasattr(os, "pread"):
                return os.pread(descriptor.number, length, offset)
            with open(self.name, "rb") as file:
                file.seek(offset)
                return file.read(length)
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror} at offset {offset}", self.name) from None


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"
