"""Finds the arrays that are views of the same memory, which pickling or copying would separate.

A dataset may write through one of them, and expect to read the result through another.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from feedline._batches import tensors
from feedline._transport.regions import Array


@dataclass
class Block:
    """A range of addresses, and the arrays, tensors and buffers that lie in it."""

    start: int
    stop: int
    views: list[tuple[Any, Array]]

    def memory(self) -> Array | bytearray:
        """Its bytes, which are valid for as long as the views are."""
        for value, _ in self.views:
            if type(value) is bytearray:
                return value
        is_read_only = not any(array.flags.writeable for _, array in self.views)
        layout = {"shape": (self.stop - self.start,), "data": (self.start, is_read_only)}
        interface = {"version": 3, "typestr": "|u1", **layout}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def layouts(self) -> dict[int, tuple[Any, ...]]:
        """For each view's id, the arguments of `view_of` that follow the memory."""
        return {
            id(value): (type(value), a.shape, a.dtype, a.ctypes.data - self.start, a.strides)
            for value, a in self.views
        }


def view_of(memory: Any, kind: type, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    view: Array = np.ndarray(shape, dtype, memory, offset, strides)
    if kind is bytearray or kind is memoryview:
        return memory if kind is bytearray else view.data
    return view if issubclass(kind, np.ndarray) else tensors.from_array(view, "torch")


def blocks_in(values: Iterable[Any]) -> list[Block]:
    singles = []
    for value in values:
        is_memory = type(value) in (np.ndarray, np.memmap, bytearray, memoryview)
        if (is_memory or tensors.is_plain_tensor(value)) and not is_shared_memory(value):
            array = tensors.as_array(value)
            spans = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
            start = array.ctypes.data + sum(span for span in spans if span < 0)
            stop = start + sum(map(abs, spans)) + array.itemsize
            if array.size and not array.dtype.hasobject:
                singles.append(Block(start, stop, [(value, array)]))
    blocks: list[Block] = []
    for block in sorted(singles, key=lambda block: block.start):
        if blocks and block.start < blocks[-1].stop:
            blocks[-1].stop = max(blocks[-1].stop, block.stop)
            blocks[-1].views += block.views
        else:
            blocks.append(block)
    return blocks


def is_shared_memory(value: Any) -> bool:
    """Whether a forked process would share the value's memory, or it is on an accelerator."""
    kind = type(value)
    if tensors.framework_of(value):
        return tensors.on_accelerator(value) or (
            tensors.is_plain_tensor(value) and value.is_shared()
        )
    if issubclass(kind, np.memmap):
        return value.mode not in ("c", None)
    if kind is np.ndarray or kind is memoryview:
        return is_shared_memory(value.base if kind is np.ndarray else value.obj)
    if issubclass(kind, (ctypes.Array, ctypes._SimpleCData)):
        return not value._b_needsfree_  # It lies in memory that `multiprocessing` provides.
    return kind is mmap.mmap
