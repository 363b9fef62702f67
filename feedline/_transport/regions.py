"""Who owns a batch's memory.

A `Region` is a range of addresses, and a `Lease` lends it to a batch. The lease is the base of
every array over the region, so it outlives slices, tensors and DLPack capsules. Only when it dies
is the region used again: a batch that the user keeps is never overwritten.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._transport import libc

ALIGNMENT = 64

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

_regions: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()


def aligned(size: int, to: int = ALIGNMENT) -> int:
    return -(-size // to) * to


def aligned_bytes(size: int) -> Bytes:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % ALIGNMENT
    return raw[start : start + size]


class Region:
    """Addresses that stay valid for as long as this object lives."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        # Called once, before the pages behind the addresses go. A device unpins them here.
        self.before_release: list[Callable[[], None]] = []
        self._pid = os.getpid()
        _regions[address] = self

    def _notify(self, getpid: Callable[[], int] = os.getpid) -> None:
        while self.before_release and getpid() == self._pid:
            self.before_release.pop()()


class HeapRegion(Region):
    """Private memory, for batches that are loaded in the trainer's own process."""

    def __init__(self, size: int) -> None:
        # Whole pages, since that is how memory is pinned.
        self._memory = np.empty(aligned(size, mmap.PAGESIZE) + mmap.PAGESIZE, np.uint8)
        address = aligned(self._memory.__array_interface__["data"][0], mmap.PAGESIZE)
        super().__init__(address, aligned(size, mmap.PAGESIZE))

    def __del__(self) -> None:
        if hasattr(self, "before_release"):
            self._notify()


class MappedRegion(Region):
    """Part of a file. While it is shared, forked children don't inherit it."""

    shared = False
    size = 0

    def __init__(self, fd: int, offset: int, size: int, flags: int = 0) -> None:
        flags = flags or mmap.MAP_SHARED
        super().__init__(libc.map_file(fd, offset, size, flags), size)
        if flags & mmap.MAP_SHARED:
            self.shared = True
            libc.advise(self.address, size, mmap.MADV_DONTFORK)

    def make_private(self, used: int) -> None:
        """Swap the shared pages for a private copy at the same addresses."""
        self._notify()
        copy = libc.map_file(-1, 0, self.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        libc.advise(copy, self.size, mmap.MADV_HUGEPAGE)
        ctypes.memmove(copy, self.address, used)
        libc.move(copy, self.size, self.address)
        self.shared = False

    def discard_pages(self) -> None:
        self._notify()
        libc.advise(self.address, self.size, mmap.MADV_REMOVE)

    def __del__(
        self, getpid: Callable[[], int] = os.getpid, unmap: Callable[[int, int], None] = libc.unmap
    ) -> None:
        # In a forked child, the addresses of a shared region belong to something else by now.
        if self.size and (getpid() == self._pid or not self.shared):
            self._notify()
            unmap(self.address, self.size)


class Lease:
    """The base of the arrays over a region's first `size` bytes. Its death calls `on_return`."""

    __slots__ = ("__array_interface__", "__weakref__", "on_return", "region")

    def __init__(
        self, region: Region, size: int, on_return: Callable[[], None] | None = None
    ) -> None:
        self.region, self.on_return = region, on_return
        data = (region.address, False)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}

    def __del__(self) -> None:
        if self.on_return is not None:
            self.on_return()


def region_at(address: int) -> Region | None:
    """The region that holds this address, if one does."""
    for reference in _regions.valuerefs():
        if (region := reference()) is not None and 0 <= address - region.address < region.size:
            return region
    return None


def region_of(array: np.ndarray[Any, Any]) -> Region | None:
    return region_at(array.ctypes.data)
