"""A task's batches as one object in Ray's store: how it is filled, and how it is opened."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from feedline._finalizers import WeakBag
from feedline._transport.parcels import Parcel
from feedline._transport.regions import ALIGNMENT, Bytes, aligned, aligned_bytes
from feedline._transport.sinks import Array, Sink, check_room
from feedline._transport.wire import Packer, unpack

_MOST_LOANS = 16  # A user who holds on to more gets copies, lest the store fill up.
_STORED_FROM = 100 << 10  # By default Ray sends anything smaller inside its reply.


class ObjectSink(Sink):
    """One buffer for every task. Ray has copied it into the store before the next one starts."""

    def __init__(self) -> None:
        self._buffer = aligned_bytes(0)
        self._outgrown: list[Bytes] = []  # Earlier buffers, each cut off where the next took over.
        self._offsets: dict[int, tuple[int, Array]] = {}  # Holds the array, so its id stays taken.
        self._packer = Packer(self._place)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if dtype.hasobject:
            return np.empty(shape, dtype)
        offset = self.used
        end = aligned(offset + max(1, math.prod(shape) * dtype.itemsize))
        if end > len(self._buffer):
            check_room(2 * end)  # here, and again in the store
            self._outgrown.append(self._buffer[:offset])  # Its arrays may not be filled in yet.
            self._buffer = aligned_bytes(2 * end)
        self.used = end
        array: Array = np.ndarray(shape, dtype, self._buffer, offset)
        self._offsets[id(array)] = offset, array
        return array

    def pack(self, batch: Any) -> Any:
        try:
            return self._packer.pack(batch)
        finally:
            self._offsets.clear()

    def take(self) -> Bytes:
        start = 0
        for earlier in self._outgrown:
            self._buffer[start : len(earlier)] = earlier[start:]
            start = len(earlier)
        contents, self.used, self._outgrown = self._buffer[: self.used], 0, []
        self._offsets.clear()
        return contents

    def _place(self, array: Array) -> int:
        if (placed := self._offsets.get(id(array))) is not None:
            return placed[0]
        offset = self.used
        self.allocate(array.shape, array.dtype)[...] = array
        return offset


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


class ObjectParcel(Parcel):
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
