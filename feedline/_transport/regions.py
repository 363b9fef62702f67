"""Who owns a batch's memory.

A `Region` is a range of addresses, and a `Lease` lends it to a batch. The lease is the base of
every array over the region, so it outlives slices, tensors and DLPack capsules. Only when it dies
is the region used again: a batch that the user keeps is never overwritten.
"""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np

from feedline._system.finalizers import Claim, WeakBag, finalizer
from feedline._transport import libc

ALIGNMENT = 64

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

_regions: WeakBag[Region] = WeakBag()


def aligned(size: int, to: int = ALIGNMENT) -> int:
    return -(-size // to) * to


def aligned_bytes(size: int) -> Bytes:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % ALIGNMENT
    return raw[start : start + size]


class Region:
    """Addresses that stay valid for as long as this object lives."""

    shared = False  # with other processes

    def __init__(self, address: int, size: int, free: Callable[[], None]) -> None:
        self.address, self.size = address, size
        # Called once, before the pages behind the addresses go. A device unpins them here.
        self.before_release: list[Callable[[], None]] = []
        self._undo = [free]
        self._finalizer = finalizer(partial(_unwind, os.getpid(), self.before_release, self._undo))
        _regions.add(self)


def _unwind(
    pid: int, *stacks: list[Callable[[], None]], getpid: Callable[[], int] = os.getpid
) -> None:
    for stack in stacks:
        while (
            stack and getpid() == pid
        ):  # In a forked child, the addresses may be something else's.
            stack.pop()()


class HeapRegion(Region):
    """Private memory, for batches that are loaded in the trainer's own process."""

    def __init__(self, size: int) -> None:
        size = aligned(size, mmap.PAGESIZE)  # Whole pages, since that is how memory is pinned.
        memory = [np.empty(size + mmap.PAGESIZE, np.uint8)]
        address = aligned(memory[0].__array_interface__["data"][0], mmap.PAGESIZE)
        super().__init__(address, size, memory.clear)


class MappedRegion(Region):
    """Part of a file. If it is shared, forked children don't inherit it."""

    def __init__(self, fd: int, offset: int, size: int, flags: int) -> None:
        address = libc.map_file(fd, offset, size, flags)
        super().__init__(address, size, partial(libc.unmap, address, size))
        if flags & mmap.MAP_SHARED:
            self.shared = True
            set_inheritable(address, size, False)


class PrivateRegion(MappedRegion):
    """Part of a file, copy-on-write. It remembers which part, so that it can be mapped again."""

    def __init__(self, file: IO[bytes], offset: int, size: int) -> None:
        super().__init__(file.fileno(), offset, size, mmap.MAP_PRIVATE)
        self.file, self.offset = file, offset

    @classmethod
    def map(cls, file: IO[bytes], offset: int, size: int) -> Bytes:
        before = offset % mmap.PAGESIZE
        return np.asarray(Lease(cls(file, offset - before, before + size), before + size))[before:]


class SlotRegion(MappedRegion):
    """The trainer's view of a slot, which can turn private while other threads write to it."""

    def __init__(self, fd: int, offset: int, size: int) -> None:
        super().__init__(fd, offset, size, mmap.MAP_SHARED)
        self._recycled = True
        # A copy-on-write view, mapped now since the file may be closed by the time it is needed.
        self._twin = libc.map_file(fd, offset, size, mmap.MAP_PRIVATE)
        self._unmap_twin = partial(libc.unmap, self._twin, size)
        self._undo.append(self._unmap_twin)
        set_inheritable(self._twin, size, False)

    def make_private(self, used: int) -> None:
        """Earlier writes are in the file and later ones go to a copy, so none falls in between."""
        _unwind(os.getpid(), self.before_release)
        if self.shared:
            self.shared = False
            self._undo.remove(self._unmap_twin)
            libc.move(self._twin, self.size, self.address)
        set_inheritable(self.address, self.size, True)
        if self._recycled:
            libc.copy_on_write_now(self.address, used)

    def keep_slot(self) -> None:
        """The slot won't be used again, and its pages are to go when this region does."""
        self._recycled = False
        self._undo.append(partial(libc.advise, self.address, self.size, mmap.MADV_REMOVE))


class Lease:
    """The base of the arrays over a region's first `size` bytes. `claim` dies with the last."""

    __slots__ = ("__array_interface__", "__weakref__", "claim", "region", "size")

    def __init__(self, region: Region, size: int, claim: Claim | None = None) -> None:
        self.region, self.size, self.claim = region, size, claim
        data = (region.address, False)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}


def write_at(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def set_inheritable(address: int, size: int, inheritable: bool) -> None:
    """Whether a forked child gets these pages."""
    if sys.platform == "linux":
        libc.advise(address, size, mmap.MADV_DOFORK if inheritable else mmap.MADV_DONTFORK)


def unpin_private_regions() -> None:
    """After a fork, a write moves a private page, but a device would go on reading the old one."""
    for region in _regions:
        if not region.shared:
            _unwind(os.getpid(), region.before_release)


def region_at(address: int) -> Region | None:
    """The region that holds this address, if one does."""
    return next((each for each in _regions if 0 <= address - each.address < each.size), None)
