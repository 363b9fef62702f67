"""Where a worker puts the batches of one task."""

from __future__ import annotations

import copy
import math
import mmap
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
from feedline._transport.arena import SLOT_SPAN
from feedline._transport.regions import Bytes, HeapRegion, Lease, MappedRegion, aligned
from feedline._transport.wire import Packer

Array = np.ndarray[Any, Any]

_MIB = 1 << 20


class BatchWriter(ABC):
    used = 0  # bytes, in this task

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Memory for one of a batch's arrays, which `pack` won't have to copy."""

    @abstractmethod
    def pack(self, batch: Any) -> Any:
        """The batch in the form in which it travels to the trainer."""

    def detach(self, value: Any) -> Any:
        """The batch, such that it won't change if the user's code reuses its memory."""
        return value  # Packing makes the copy.

    def expect(self, size: int) -> None:  # noqa: B027
        """The task will take about this many bytes, which one step can make room for."""


class LocalWriter(BatchWriter):
    """For the trainer's own process. Recycles large arrays, whose page faults outweigh a copy."""

    def __init__(self) -> None:
        self._free: deque[HeapRegion] = deque(maxlen=16)

    def sibling(self) -> LocalWriter:
        """A sink for another thread, which recycles the same memory."""
        sibling = LocalWriter()
        sibling._free = self._free
        return sibling

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        self.used += size
        if size < _MIB // 8 or dtype.hasobject:
            return np.empty(shape, dtype)
        region = self._take(size)
        lease = Lease(region, size, Claim(self._free.append, region))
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
            is_large = value.nbytes >= _MIB and value.is_contiguous()
            return (
                from_array(self._copy_array(as_array(value)), "torch")
                if is_large
                else value.clone()
            )
        if type(value) is memoryview:
            return value if value.readonly else memoryview(bytearray(value))
        # A copy of a tensor would leave the graph that its gradients flow through.
        is_kept = type(value) in PLAIN_TYPES or getattr(value, "requires_grad", False)
        return value if is_kept else copy.deepcopy(value)

    def _take(self, size: int) -> HeapRegion:
        for region in reversed(list(self._free)):
            if size <= region.size <= 2 * size:
                with suppress(ValueError):  # Another thread's return may have pushed it out.
                    self._free.remove(region)
                    return region
        check_room(size)
        return HeapRegion(size)


class BufferWriter(BatchWriter):
    """Lays a task's arrays out one after another, in memory that the trainer will see."""

    def __init__(self) -> None:
        self._view = _NO_BYTES
        self._offsets: dict[int, tuple[int, Array]] = {}  # Holds the array, so its id stays taken.
        self._packer = Packer(self.place)

    @abstractmethod
    def _grow(self, size: int) -> None:
        """Make `_view` at least this long. Arrays allocated so far may yet be written to."""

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

    def place(self, array: Array) -> int:
        """The array's offset in the slot. It is copied in unless it was allocated here."""
        if (placed := self._offsets.get(id(array))) is not None:
            return placed[0]
        offset = self.used
        self.allocate(array.shape, array.dtype)[...] = array
        return offset


class SlotWriter(BufferWriter):
    """A worker process's view of the trainer's arena."""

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
            # Reserved now, a shortage is an exception here rather than a bus error later.
            os.posix_fallocate(self._fd, start, capacity)
            self.capacity = capacity
        region = MappedRegion(self._fd, start, self.capacity, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._view = self._views[self._slot] = np.asarray(Lease(region, region.size))


class MessageWriter(BatchWriter):
    """Where there is no arena, the bytes that a slot would hold travel in the reply."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._packer = Packer(self._place)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        check_room(2 * math.prod(shape) * dtype.itemsize)
        return np.empty(shape, dtype)

    def pack(self, batch: Any) -> Any:
        return self._packer.pack(batch)

    def take(self) -> bytearray:
        data, self._data, self.used = self._data, bytearray(), 0
        return data

    def _place(self, array: Array) -> int:
        offset = self.used
        self._data += np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self.used = aligned(len(self._data))
        self._data += bytes(self.used - len(self._data))
        return offset


_NO_BYTES: Bytes = np.empty(0, np.uint8)


def _is_array(value: Any) -> bool:
    return issubclass(type(value), (np.ndarray, bytearray, memoryview)) or bool(framework_of(value))


def check_room(extra: int, total: int = 0) -> None:
    """Refuse now what the kernel would otherwise answer by killing some process."""
    total = max(total, extra)
    if extra > 64 * _MIB and (total > SLOT_SPAN or extra > machine.available_memory()):
        room = min(SLOT_SPAN, machine.available_memory())
        raise MemoryError(
            f"A batch needs {units.size(total)}, but only {units.size(room)} of memory is "
            "available. Use a smaller batch_size or smaller samples."
        )
