"""Who owns a batch's memory.

A `Region` is a range of addresses, and a `Lease` lends it to a batch. The lease is the base of
every array over the region, so it outlives slices, tensors and DLPack capsules. Only when it dies
is the region used again: a batch that the user keeps is never overwritten.
"""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np

from feedline._system import forks, libc
from feedline._system.finalizers import Claim, WeakBag, finalizer

ALIGNMENT = 64

Array = np.ndarray[Any, Any]
Bytes = np.ndarray[Any, np.dtype[np.uint8]]

_regions: WeakBag[Region] = WeakBag()


def aligned(size: int, to: int = ALIGNMENT) -> int:
    return -(-size // to) * to


def aligned_bytes(size: int) -> Bytes:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % ALIGNMENT
    return raw[start : start + size]


def aligned_copy(array: Array) -> Array:
    copy: Array = np.ndarray(array.shape, array.dtype, aligned_bytes(array.nbytes))
    copy[...] = array
    return copy


class Region:
    """A range of addresses that stays valid until this object dies and calls `free`."""

    shared = False  # Whether other processes see these pages.
    source: tuple[IO[bytes], int] | None = None  # The file and offset that `map_private` mapped.

    def __init__(self, address: int, size: int, free: Callable[[], None]) -> None:
        self.address, self.size = address, size
        # Each of these is called once, before the pages are freed or replaced, to unpin them.
        self.before_release: list[Callable[[], None]] = []
        self._undo = [free]
        self._finalizer = finalizer(partial(_unwind, os.getpid(), self.before_release, self._undo))
        _regions.add(self)


class SlotRegion(Region):
    """The loop's view of a slot, which can turn private while other threads write to it."""

    shared = True
    lease: weakref.ref[Lease] | None = None  # The latest lease on the shared pages.

    def __init__(self, fd: int, offset: int, size: int) -> None:
        address = libc.map_file(fd, offset, size, mmap.MAP_SHARED)
        super().__init__(address, size, partial(libc.unmap, address, size))
        set_inheritable(address, size, False)
        self._recycled = True
        # The copy-on-write view is mapped now, since the file may be closed when it is needed.
        self._private = libc.map_file(fd, offset, size, mmap.MAP_PRIVATE)
        self._unmap_private = partial(libc.unmap, self._private, size)
        self._undo.append(self._unmap_private)
        set_inheritable(self._private, size, False)

    def make_private(self) -> None:
        """If a batch lies here, give it pages of its own and return the slot to the arena."""
        if self.lease is None or (lease := self.lease()) is None:
            return
        _unwind(os.getpid(), self.before_release)
        if self.shared:
            self.shared = False
            self._undo.remove(self._unmap_private)
            # The swap is atomic: earlier writes are in the file, and later ones go to the copy.
            libc.move(self._private, self.size, self.address)
        set_inheritable(self.address, self.size, True)
        if self._recycled:
            libc.copy_on_write_now(self.address, lease.size)
        lease.claim = self.lease = None

    def keep_slot(self) -> None:
        """Note that the slot won't be used again, and free its pages when this region dies."""
        self._recycled = False
        self._undo.append(partial(libc.advise, self.address, self.size, mmap.MADV_REMOVE))


class Lease:
    """The base of writable arrays over some memory. It keeps `owner` and `claim` alive."""

    __slots__ = ("__array_interface__", "__weakref__", "claim", "owner", "size")

    def __init__(self, owner: object, address: int, size: int, claim: Claim | None = None) -> None:
        self.owner, self.size, self.claim = owner, size, claim
        data = (address, False)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}


def heap_region(size: int) -> Region:
    """Private memory, for batches that are loaded in the training process."""
    size = aligned(size, mmap.PAGESIZE)  # Memory is pinned in whole pages.
    memory = [np.empty(size + mmap.PAGESIZE, np.uint8)]
    return Region(aligned(memory[0].ctypes.data, mmap.PAGESIZE), size, memory.clear)


def map_shared(fd: int, offset: int, size: int) -> Bytes:
    """Map part of a file, for a worker to write to. Forked children don't inherit the mapping."""
    address = libc.map_file(fd, offset, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    region = Region(address, size, partial(libc.unmap, address, size))
    region.shared = True
    set_inheritable(address, size, False)
    return np.asarray(Lease(region, address, size))


def map_private(file: IO[bytes], offset: int, size: int) -> Bytes:
    """Map part of a file copy-on-write."""
    before = offset % mmap.PAGESIZE
    offset, size = offset - before, size + before
    address = libc.map_file(file.fileno(), offset, size, mmap.MAP_PRIVATE)
    region = Region(address, size, partial(libc.unmap, address, size))
    region.source = file, offset
    return np.asarray(Lease(region, address, size))[before:]


def write_at(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def set_inheritable(address: int, size: int, inheritable: bool) -> None:
    """Choose whether a forked child gets these pages."""
    if sys.platform == "linux":
        libc.advise(address, size, mmap.MADV_DOFORK if inheritable else mmap.MADV_DONTFORK)


def region_at(address: int) -> Region | None:
    """The region that holds this address, if one does."""
    return next((each for each in _regions if 0 <= address - each.address < each.size), None)


def _unwind(
    pid: int, *stacks: list[Callable[[], None]], getpid: Callable[[], int] = os.getpid
) -> None:
    """Pop and call each function, but not in a forked child, which may reuse the addresses."""
    for stack in stacks:
        while stack and getpid() == pid:
            stack.pop()()


def make_kept_batches_private() -> None:
    """Prepare for a fork, so that neither process sees the other's writes or a recycled slot."""
    with forks.lock:
        for region in _regions:
            # After a fork, a write moves a private page, but a device would still read the old one.
            if not region.shared:
                _unwind(os.getpid(), region.before_release)
            if isinstance(region, SlotRegion):
                region.make_private()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=make_kept_batches_private)
    # The lock is taken first, so that no other thread leases a slot between that call and the fork.
    os.register_at_fork(before=forks.lock.acquire, after_in_parent=forks.lock.release)
