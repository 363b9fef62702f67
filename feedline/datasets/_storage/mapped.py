"""Read-only mappings of local files. Unlike `mmap.mmap`'s, these hold no descriptor."""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.datasets._storage.local import LocalFile, readers

_MOST_MAPPED = 20_000  # Linux allows a process 65,530 mappings of all kinds.
_MADV_POPULATE_READ, _PROT_NONE, _MREMAP_MAYMOVE_AND_FIXED = 22, 0, 3
_PAGE = mmap.PAGESIZE
_QUIET_BATCHES, _PROBE_EVERY = 4, 32


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [address, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mremap.argtypes = [address, size, size, number, address]
    libc.mremap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [address, size]
    libc.madvise.argtypes = [address, size, number]
    return libc


class _Pages:
    """The base of every view, so the file is unmapped only when the last one has gone."""

    count = 0

    def __init__(self, address: int, size: int, mappings: int = 1) -> None:
        self._mappings = mappings
        self._unmap = functools.partial(_libc().munmap, address, size)
        data = (address, True)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}
        type(self).count += mappings

    def __del__(self) -> None:
        type(self).count -= self._mappings
        self._unmap()


class Mapped:
    def __init__(self, file: LocalFile, address: int) -> None:
        self._file, self._address = file, address
        self.view = np.asarray(_Pages(address, file.size)).data
        self._advise = _libc().madvise

    def read(self, offset: int, length: int) -> memoryview:
        """A view of the range, loaded now, when a failure is an error and not a signal."""
        start = offset - offset % _PAGE
        failed = self._advise(self._address + start, offset + length - start, _MADV_POPULATE_READ)
        if failed and ctypes.get_errno() != errno.EINVAL:  # Linux before 5.14 loads on first use
            return memoryview(self._file.read(offset, length))
        return self.view[offset : offset + length]


class PageFaults:
    """Tells whether to skip `Mapped.read`, which is costly even for pages that are in memory."""

    def __init__(self) -> None:
        self._faults, self._quiet = -1, 0

    def have_stopped(self) -> bool:
        """Call this once a batch. It sees every major fault, even when the loop touches a view."""
        if sys.platform != "linux":
            return False
        import resource

        faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
        self._quiet = self._quiet + 1 if faults == self._faults else 0
        self._faults = faults
        return self._quiet >= _QUIET_BATCHES and self._quiet % _PROBE_EVERY != 0


def map_file(file: LocalFile) -> Mapped | None:
    """Return None if the system, the file system or the number of mappings rules a mapping out."""
    if sys.platform != "linux" or _Pages.count >= _MOST_MAPPED:
        return None
    address = _map(file)
    return None if address == -1 else Mapped(file, address)


def map_together(files: Sequence[LocalFile]) -> tuple[NDArray[np.uint8], list[int]] | None:
    """One array that holds all the files, and where each starts in it. None is as for `map_file`.

    Each file starts at a new page, so there may be zeros between them.
    """
    if sys.platform != "linux" or _Pages.count + len(files) > _MOST_MAPPED:
        return None
    *starts, size = 0, *accumulate(file.size + -file.size % _PAGE for file in files)
    # This only reserves the addresses. The files' own mappings then replace it, piece by piece.
    address = _libc().mmap(None, size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if address == -1:
        return None
    pages = _Pages(address, size, len(files))
    for file, start in zip(files, starts, strict=True):
        if file.size and not _map_at(file, address + start):
            return None
    return np.asarray(pages), starts


def _map_at(file: LocalFile, at: int) -> bool:
    """Maps the file anywhere and then moves it, as a failed MAP_FIXED can free the reserved range.

    Another thread could then take those addresses, and we would later unmap its memory.
    """
    if (address := _map(file)) == -1:
        return False
    if _libc().mremap(address, file.size, file.size, _MREMAP_MAYMOVE_AND_FIXED, at) == -1:
        _libc().munmap(address, file.size)
        return False
    return True


def _map(file: LocalFile) -> int:
    """The address of a new mapping of the file, or -1."""
    protection, flags = mmap.PROT_READ, mmap.MAP_SHARED
    with readers.semaphore:
        opened = file.descriptor()
        address: int = _libc().mmap(None, file.size, protection, flags, opened.number, 0)
        del opened  # It may close only now, and must before another thread takes our place.
    return address
