"""The trainer's pool of slots.

All slots are ranges of one sparse memfd, far enough apart that each can grow in place. So a slot
is just a number, a worker enlarges one without asking, and any number of them cost one
descriptor. The file has no name: nothing depends on /dev/shm, and a kill leaves nothing behind.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from dataclasses import dataclass

import numpy as np

from feedline import _forks
from feedline._transport import libc
from feedline._transport.regions import Bytes, Lease, MappedRegion

SLOT_SPAN = 1 << 38  # 256 GiB, the limit on one batch
_OVERSIZED = 64 << 20


@dataclass(eq=False)
class Slot:
    number: int
    capacity: int = 0  # bytes that the file has reserved for it
    used: int = 0
    region: MappedRegion | None = None


# The slots that batches are looking at, in all arenas.
_leases: weakref.WeakKeyDictionary[Lease, Slot] = weakref.WeakKeyDictionary()


class Arena:
    def __init__(self) -> None:
        with _forks.lock:
            self.file = _forks.private(open(os.memfd_create("feedline"), "r+b", buffering=0))  # noqa: SIM115
        self.leased: set[Slot] = set()
        self._slots: list[Slot] = []
        self._free: list[Slot] = []  # A stack: the most recently used pages are the warmest.
        self._pid = os.getpid()

    @staticmethod
    def supported() -> bool:
        if sys.platform != "linux" or not hasattr(os, "memfd_create") or sys.maxsize < 2**32:
            return False
        import resource

        # `ulimit -f` applies to the offsets of a sparse file too.
        return resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY

    @property
    def nbytes(self) -> int:
        return sum(slot.capacity for slot in self._slots)

    def acquire(self) -> Slot:
        if self._free:
            return self._free.pop()
        self._slots.append(Slot(len(self._slots)))
        return self._slots[-1]

    def release(self, slot: Slot) -> None:
        """Take back a slot that no worker is writing and no batch is looking at."""
        if slot.capacity > max(_OVERSIZED, 8 * slot.used):
            self.empty(slot)  # One outsize batch shouldn't cost memory for ever.
        self._free.append(slot)

    def lease(self, slot: Slot) -> Bytes:
        """The slot's contents. It returns to the pool when the last view of them dies."""
        if slot.region is None or slot.region.size < slot.used:
            slot.region = MappedRegion(self.file.fileno(), slot.number * SLOT_SPAN, slot.capacity)
        lease = Lease(slot.region, slot.used, functools.partial(self._end_lease, slot))
        with _forks.lock:
            self.leased.add(slot)
            _leases[lease] = slot
        return np.asarray(lease)

    def trim(self, keep: int) -> None:
        """Give the system back the memory of all but `keep` free slots."""
        for slot in self._free[: max(0, len(self._free) - keep)]:
            if slot.capacity:
                self.empty(slot)

    def empty(self, slot: Slot) -> None:
        slot.region, slot.capacity = None, 0
        if not self.file.closed:
            libc.punch_hole(self.file.fileno(), slot.number * SLOT_SPAN, SLOT_SPAN)

    def close(self) -> None:
        """Free everything but what kept batches use. That goes when they do."""
        for slot in self._slots:
            if slot not in self.leased:
                self.empty(slot)
        self.file.close()

    def _end_lease(self, slot: Slot) -> None:
        if os.getpid() != self._pid:
            return
        self.leased.discard(slot)
        if not self.file.closed:
            self.release(slot)
        elif slot.region is not None:
            slot.region.discard_pages()
            slot.region = None


def _make_kept_batches_private() -> None:
    """Before a fork: neither process may see the other's writes, nor a recycled slot."""
    with _forks.lock:
        for lease, slot in list(_leases.items()):
            del _leases[lease]
            assert slot.region is not None
            assert lease.on_return is not None
            slot.region.make_private(slot.used)
            slot.region = None
            give_back, lease.on_return = lease.on_return, None
            give_back()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_make_kept_batches_private)
