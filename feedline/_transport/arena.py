"""The shared memory that worker processes write batches to. Each task gets a slot of it.

All slots are ranges of one sparse memfd, far enough apart that each can grow in place. So a slot
is just a number, a worker enlarges one without asking, and any number of them cost one
descriptor. The file has no name: nothing depends on /dev/shm, and a kill leaves nothing behind.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np

from feedline._system import forks, libc
from feedline._system.errors import is_out_of_descriptors
from feedline._system.finalizers import Claim
from feedline._transport.regions import Bytes, Lease, SlotRegion, aligned_bytes
from feedline._transport.wire import EncodedBatches

SLOT_SPAN = 1 << 38  # 256 GiB, the limit on one batch
_OVERSIZED = 64 << 20


@dataclass(eq=False)
class Slot:
    number: int
    capacity: int = 0  # bytes that the file has reserved for it
    used: int = 0
    region: SlotRegion | None = None


class Arena:
    def __init__(self) -> None:
        with forks.lock:
            self.file = forks.private(libc.memory_file("feedline"))
        self._leased: set[Slot] = set()
        self._slots: list[Slot] = []
        self._free: list[Slot] = []  # A stack: the most recently used pages are the warmest.
        self._returned: deque[Slot] = deque()  # Slots whose last batch has been dropped.

    @staticmethod
    def supported() -> bool:
        return not why_unsupported()

    @property
    def nbytes(self) -> int:
        return sum(slot.capacity for slot in self._slots)

    def acquire(self) -> Slot:
        self._take_returns()
        if self._free:
            return self._free.pop()
        self._slots.append(Slot(len(self._slots)))
        return self._slots[-1]

    def acquire_largest(self) -> Slot:
        """A slot for a dataset. If slots can't be emptied, each epoch thus fills the same one."""
        self._free.append(self.acquire())
        self._free.remove(slot := max(self._free, key=lambda each: each.capacity))
        return slot

    def release(self, slot: Slot) -> None:
        """Take back a slot that no worker is writing and no batch is looking at."""
        is_oversized = slot.capacity > max(_OVERSIZED, 8 * slot.used)
        # One outsize batch shouldn't cost memory for ever.
        if is_oversized and not self.empty(slot):
            self._free.insert(0, slot)
        else:
            self._free.append(slot)

    def batches_in(self, slot: Slot, most_leases: int) -> EncodedBatches:
        """The batches that a worker wrote. The slot is free again once they and their views die."""
        claim = Claim(self._returned.append, slot)
        return EncodedBatches(functools.partial(self._lease, slot, claim, most_leases))

    def trim(self, keep: int) -> None:
        """Give the system back the memory of all but `keep` free slots."""
        self._take_returns()
        for slot in self._free[: max(0, len(self._free) - keep)]:
            if slot.capacity:
                self.empty(slot)

    def empty(self, slot: Slot) -> bool:
        """Free the slot's memory. If the system refuses, the slot keeps it and is still counted."""
        file, start = self.file, slot.number * SLOT_SPAN
        if file.closed or libc.punch_hole(file.fileno(), start, SLOT_SPAN):
            slot.region, slot.capacity, slot.used = None, 0, 0
            return True
        slot.capacity, slot.used = max(slot.capacity, slot.used), 0
        return False

    def close(self) -> None:
        """Free every slot. One that holds a kept batch is freed when that batch dies."""
        with forks.lock:
            self._take_returns()
            for slot in self._slots:
                if slot in self._leased and slot.region is not None:
                    slot.region.keep_slot()
                    slot.region = None
                else:
                    self.empty(slot)
            self.file.close()

    def _lease(self, slot: Slot, claim: Claim, most_leases: int) -> tuple[Bytes, bool]:
        """The slot's contents, whose views keep `claim` alive, and whether to copy out of them."""
        if not slot.used:
            return aligned_bytes(0), False
        self._take_returns()
        # A user who keeps many batches gets copies, so that the arena doesn't keep growing.
        copy = len(self._leased) >= most_leases
        if slot.region is None or slot.region.size < slot.used:
            slot.region = SlotRegion(self.file.fileno(), slot.number * SLOT_SPAN, slot.capacity)
        lease = Lease(slot.region, slot.region.address, slot.used, claim)
        with forks.lock:
            self._leased.add(slot)
            slot.region.lease = weakref.ref(lease)
        return np.asarray(lease), copy

    def _take_returns(self) -> None:
        while self._returned:
            slot = self._returned.popleft()
            self._leased.discard(slot)
            if slot.region is not None and not slot.region.shared:
                slot.region = None
            self.release(slot)


def why_unsupported() -> str:
    """The reason that this process can't have an arena. Empty if it can."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return "feedline's shared memory needs 64-bit Linux"
    import resource

    # `ulimit -f` applies to the offsets of a sparse file too.
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        return "the size of files is limited, which `ulimit -f unlimited` would change"
    return _why_no_memory_files()


@functools.cache
def _why_no_memory_files() -> str:
    try:
        libc.memory_file("feedline-test").close()
    except OSError as error:
        if is_out_of_descriptors(error):
            raise
        return f"this system refuses the call memfd_create ({error.strerror})"
    return ""
