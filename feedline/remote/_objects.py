"""A task's batches as one object in Ray's store: how it is filled, and how it is opened."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline._system.finalizers import WeakBag
from feedline._transport.encoded import EncodedBatches
from feedline._transport.regions import ALIGNMENT, Bytes, aligned_bytes
from feedline._transport.wire import unpack
from feedline._transport.writers import BufferWriter, check_room

_MOST_LOANS = 16  # A user who holds on to more gets copies, lest the store fill up.
_STORED_FROM = 100 << 10  # By default Ray sends anything smaller inside its reply.


class ObjectWriter(BufferWriter):
    """One buffer for every task. Ray has copied it into the store before the next one starts."""

    def __init__(self) -> None:
        super().__init__()
        self._outgrown: list[Bytes] = []  # Earlier buffers, each cut off where the next took over.

    def take(self) -> Bytes:
        start = 0
        for earlier in self._outgrown:
            self._view[start : len(earlier)] = earlier[start:]
            start = len(earlier)
        contents, self.used, self._outgrown = self._view[: self.used], 0, []
        self._offsets.clear()
        return contents

    def _grow(self, size: int) -> None:
        check_room(2 * size)  # here, and again in the store
        self._outgrown.append(self._view[: self.used])
        self._view = aligned_bytes(2 * size)


class _Loan:
    """The base of writable arrays over a stored object, which stays put while this lives.

    Ray marks what it returns read-only because others may be reading it. Nobody can be reading
    this object: its only reference was ours. And the pages are writable, since `ray.put` fills
    objects through the same mapping of the store.
    """

    def __init__(self, stored: Bytes) -> None:
        self._stored = stored
        interface = stored.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


_loans: WeakBag[_Loan] = WeakBag()


class ObjectBatches(EncodedBatches):
    def __init__(self, received: Bytes, lanes: int) -> None:
        self._contents, self._opened = received, False
        self._most_loans = _MOST_LOANS + lanes

    def open(self, packed: Any) -> Any:
        if not self._opened:
            self._contents, self._opened = self._writable(self._contents), True
        return unpack(packed, self._contents, copy=False)

    def _writable(self, received: Bytes) -> Bytes:
        in_store = len(received) >= _STORED_FROM and received.ctypes.data % ALIGNMENT == 0
        if in_store and len(list(_loans)) < self._most_loans:
            _loans.add(loan := _Loan(received))
            return np.asarray(loan)
        copy = aligned_bytes(len(received))
        copy[:] = received
        return copy
