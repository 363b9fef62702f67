"""Where a worker puts the batches of one task."""

from __future__ import annotations

import copy
import math
import os
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from feedline._batches.tensors import as_array, framework_of, from_array, is_plain_tensor
from feedline._batches.tree import map_leaves
from feedline._system import machine, units
from feedline._system.attributes import PLAIN_TYPES, attributes, set_attribute
from feedline._system.finalizers import Claim
from feedline._transport import regions
from feedline._transport.arena import SLOT_SPAN
from feedline._transport.regions import Array, Bytes, Lease, Region, aligned, aligned_bytes
from feedline._transport.wire import Packer

_MIB = 1 << 20
_NO_BYTES: Bytes = np.empty(0, np.uint8)


class BatchWriter(ABC):
    used = 0  # bytes, in this task

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Memory for one of a batch's arrays, which `pack` won't have to copy."""

    @abstractmethod
    def pack(self, batch: Any) -> Any:
        """The batch in the form in which it travels to the training process."""

    def detach(self, value: Any) -> Any:
        """The batch, such that it won't change if the user's code reuses its memory."""
        return value  # Packing makes the copy.

    def expect(self, size: int) -> None:  # noqa: B027
        """Make room at once for a task that will take about this many bytes."""


class LocalWriter(BatchWriter):
    """For the training process. It recycles large arrays, since fresh pages are slow to fill.

    A writer recycles the same memory as its `sibling`, which may belong to another thread.
    """

    def __init__(self, sibling: LocalWriter | None = None) -> None:
        self._free: deque[Region] = deque(maxlen=16) if sibling is None else sibling._free

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        self.used += size
        if size < _MIB // 8 or dtype.hasobject:
            return np.empty(shape, dtype)
        region = self._take(size)
        lease = Lease(region, region.address, size, Claim(self._free.append, region))
        return np.ndarray(shape, dtype, np.asarray(lease))

    def pack(self, batch: Any) -> Any:
        return batch

    def detach(self, value: Any) -> Any:
        with suppress(Exception):  # An unusual container is handed over as it is.
            return map_leaves(self._copy_leaf, value)
        return value

    def _copy_leaf(self, value: Any) -> Any:
        """An array is copied, and so is an object that has arrays as its attributes."""
        if type(value) in PLAIN_TYPES or _is_array(value):
            return self._copy_array(value)
        arrays = {name: item for name, item in attributes(value).items() if _is_array(item)}
        clone = copy.copy(value) if arrays else value
        for name, array in arrays.items() if clone is not value else ():
            set_attribute(clone, name, self._copy_array(array))
        return clone

    def _copy_array(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.flags.c_contiguous:
            array = self.allocate(value.shape, value.dtype)
            array[...] = value
            return array
        if is_plain_tensor(value) and not vars(value):
            if value.nbytes >= _MIB and value.is_contiguous():
                return from_array(self._copy_array(as_array(value)), "torch")
            return value.clone()
        if type(value) is memoryview:
            return value if value.readonly else memoryview(bytearray(value))
        # A copy of a tensor would leave the graph that its gradients flow through.
        is_kept = type(value) in PLAIN_TYPES or getattr(value, "requires_grad", False)
        return value if is_kept else copy.deepcopy(value)

    def _take(self, size: int) -> Region:
        for region in reversed(list(self._free)):
            if size <= region.size <= 2 * size:
                with suppress(ValueError):  # Another thread's return may have pushed it out.
                    self._free.remove(region)
                    return region
        check_room(size)
        return regions.heap_region(size)


class BufferWriter(BatchWriter):
    """Lays a task's arrays out in one buffer, which the worker sends and then uses again."""

    def __init__(self) -> None:
        self._view = _NO_BYTES
        self._outgrown: list[Bytes] = []  # Earlier buffers, each cut off where the next took over.
        self._offsets: dict[int, tuple[int, Array]] = {}  # Holds the array, so its id stays taken.
        self._packer = Packer(self._place)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if dtype.hasobject:
            return np.empty(shape, dtype)
        offset = self.used
        end = aligned(offset + max(1, math.prod(shape) * dtype.itemsize))
        if end > len(self._view):
            self._grow(end)
        self.used = end
        array: Array = np.ndarray(shape, dtype, self._view, offset)
        self._offsets[id(array)] = offset, array
        return array

    def pack(self, batch: Any) -> Any:
        try:
            return self._packer.pack(batch)
        finally:
            self._offsets.clear()

    def expect(self, size: int) -> None:
        if size > len(self._view):
            with suppress(MemoryError, OSError):  # It is only an estimate.
                self._grow(size)

    def take(self) -> Bytes:
        """The task's bytes, which the next task will overwrite."""
        start = 0
        for earlier in self._outgrown:
            self._view[start : len(earlier)] = earlier[start:]
            start = len(earlier)
        contents, self.used, self._outgrown = self._view[: self.used], 0, []
        self._offsets.clear()
        if len(self._view) > max(64 * _MIB, 16 * len(contents)):  # An outsize batch has passed.
            self._view = _NO_BYTES
        return contents

    def _grow(self, size: int) -> None:
        """Make `_view` at least this long. Arrays allocated so far may yet be written to."""
        check_room(2 * size)  # Sending it takes as much memory again.
        self._outgrown.append(self._view[: self.used])
        self._view = aligned_bytes(2 * size)

    def _place(self, array: Array) -> int:
        """The array's offset in the buffer. It is copied in unless it was allocated here."""
        if (placed := self._offsets.get(id(array))) is not None:
            return placed[0]
        offset = self.used
        self.allocate(array.shape, array.dtype)[...] = array
        return offset


class SlotWriter(BufferWriter):
    """Uses a slot of the arena as each task's buffer, so that nothing has to be sent."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = fd
        self._views: dict[int, Bytes] = {}

    def open(self, slot: int, capacity: int) -> None:
        self._slot, self.capacity, self.used = slot, capacity, 0
        self._view = self._views.get(slot, _NO_BYTES)[:capacity]

    def _grow(self, size: int) -> None:
        start = self._slot * SLOT_SPAN
        if size > self.capacity:
            capacity = aligned(size + min(size, max(_MIB, size // 16)), _MIB // 16)
            check_room(capacity - self.capacity, total=capacity)
            # Reserving the memory makes a shortage an exception here, and not a bus error later.
            os.posix_fallocate(self._fd, start, capacity)
            self.capacity = capacity
        self._view = self._views[self._slot] = regions.map_shared(self._fd, start, self.capacity)


def _is_array(value: Any) -> bool:
    return issubclass(type(value), (np.ndarray, bytearray, memoryview)) or bool(framework_of(value))


def check_room(extra: int, total: int = 0) -> None:
    """Raise MemoryError if `extra` more bytes won't fit, before the kernel kills some process."""
    total = max(total, extra)
    if extra > 64 * _MIB and (total > SLOT_SPAN or extra > machine.available_memory()):
        room = min(SLOT_SPAN, machine.available_memory())
        raise MemoryError(
            f"A batch needs {units.size(total)}, but only {units.size(room)} of memory is "
            "available. Use a smaller batch_size or smaller samples."
        )
