"""The trainer's side of a sink: what a task's packed batches are opened with."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline._transport.arena import Arena, Slot
from feedline._transport.regions import Bytes, aligned_bytes
from feedline._transport.wire import unpack


class EncodedBatches:
    """For batches that never left this process."""

    def open(self, packed: Any) -> Any:
        return packed


class MessageBatches(EncodedBatches):
    def __init__(self, data: bytearray) -> None:
        self._contents = aligned_bytes(len(data))
        self._contents[:] = np.frombuffer(data, np.uint8)

    def open(self, packed: Any) -> Any:
        return unpack(packed, self._contents, copy=False)


class SlotBatches(EncodedBatches):
    """Owns a slot until it is opened. From then on the views do."""

    def __init__(self, arena: Arena, slot: Slot, most_leases: int) -> None:
        self._arena, self._slot, self._most_leases = arena, slot, most_leases
        self._claim = arena.claim(slot)
        self._empty = not slot.used  # After a fork, the slot may be another task's.
        self._contents: Bytes | None = None
        self._copy = False

    def open(self, packed: Any) -> Any:
        if self._empty:
            return unpack(packed, aligned_bytes(0), copy=False)
        if self._contents is None:
            # A user who keeps many batches gets copies, so that the pool neither grows nor stalls.
            self._copy = self._arena.leases >= self._most_leases
            self._contents = self._arena.lease(self._slot, self._claim)
            del self._claim
        return unpack(packed, self._contents, self._copy)
