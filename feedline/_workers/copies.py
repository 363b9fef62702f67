"""Copies a dataset within one process, with much the same effect as a fork.

Each pass of each lane reads such a copy, so that what it changes reaches no other.
"""

from __future__ import annotations

import copy
import ctypes
import mmap
import threading
import types
import warnings
from typing import Any

import numpy as np

from feedline._attributes import members, reachable
from feedline._base import is_stream
from feedline._seeding import global_generators
from feedline._tensors import as_array, framework_of, from_array, is_plain_tensor, on_accelerator
from feedline._transport.private_copies import PrivateCopies
from feedline._transport.shipment import reduce_file

Memo = dict[int, Any]  # as `copy.deepcopy` takes it: what stands for each object, by its id
Array = np.ndarray[Any, Any]


def copy_dataset(dataset: Any, *, strict: bool, changed: bool) -> tuple[Any, Memo]:
    """A deep copy, and the copy of each object in it.

    Args:
        strict: Raise if a part can't be copied, such as a lock or a socket. Otherwise share it.
        changed: The dataset is itself a copy, and may have been written to since it was made.
    """
    parts = [part for _, part in reachable(dataset)]
    shared = {id(part): part for part in (*filter(_stays_shared, parts), *global_generators())}
    if not strict:
        if any(type(part) is threading.Thread for _, part in members(dataset)):
            return dataset, {}  # The thread would go on feeding the original.
        handled = {id(p): p for p in parts if _memory_of(p) is not None or reduce_file(p)}
        shared |= _uncopyable(dataset, shared | handled, is_root=True)

    def is_entered(part: Any) -> bool:
        copies_itself = type(part) is types.FunctionType or hasattr(type(part), "__deepcopy__")
        return not copies_itself and id(part) not in shared

    owned = {id(p): p for _, p in reachable(dataset, enter=is_entered) if id(p) not in shared}
    try:
        memo = shared | _copy_memory(list(owned.values()), changed)
    except MemoryError:
        if strict:
            raise
        warnings.warn(
            "The dataset's arrays are too large to copy, so what one pass changes in the dataset "
            "affects others. Arrays with flags.writeable = False need no copy.",
            stacklevel=2,
        )
        return dataset, {}
    for key, part in owned.items():
        if reopen := reduce_file(part):
            memo[key] = reopen[0](*reopen[1])
    _copy_callables(owned, memo)
    return copy.deepcopy(dataset, memo), memo


def holds_large_arrays(dataset: Any) -> bool:
    parts = (part for _, part in reachable(dataset) if not _stays_shared(part))
    arrays = (array for array in map(_memory_of, parts) if array is not None)
    return any(array.nbytes >= PrivateCopies.LARGE and array.flags.writeable for array in arrays)


def _stays_shared(value: Any) -> bool:
    """Whether it can't be written to, or exists to be seen by others, as shared memory does."""
    kind = type(value)
    if framework := framework_of(value):
        is_live = framework == "torch" and (value.requires_grad or value.is_shared())
        return is_live or framework == "jax" or on_accelerator(value)
    if issubclass(kind, np.memmap):
        return value.mode not in ("c", None)
    if kind is np.ndarray or kind is memoryview:
        return _stays_shared(value.base if kind is np.ndarray else value.obj)
    if issubclass(kind, (ctypes.Array, ctypes._SimpleCData, mmap.mmap)):
        return kind is mmap.mmap or not value._b_needsfree_
    return kind.__module__.startswith(("multiprocessing.", "pyarrow."))


def _uncopyable(value: Any, memo: Memo, is_root: bool = False) -> Memo:
    """What has to be shared for the rest to be copied.

    A dataset or a container is copied round such parts. Any other object is shared whole: a copy
    of a queue that kept only the original's lock would wait for ever.
    """
    if _can_copy(value, memo):
        return {}
    is_dataset = is_root or is_stream(value) or hasattr(type(value), "set_epoch")
    if is_dataset or type(value) in (list, tuple, dict):
        found: Memo = {}
        for _, part in members(value):
            found |= _uncopyable(part, {**memo, id(value): value})
        if _can_copy(value, memo | found):
            return found
    return {id(value): value}


def _can_copy(value: Any, memo: Memo) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:
        return False
    return True


def _copy_callables(owned: Memo, memo: Memo) -> None:
    """`deepcopy` leaves a function such as `lambda: self.buffer` pointing at the original."""
    cells = []
    for key, function in owned.items():
        if type(function) is types.FunctionType and any(
            id(part) in owned for _, part in members(function)
        ):
            old = function.__closure__ or ()
            new = tuple(types.CellType() if id(_contents(c)) in owned else c for c in old)
            cells += [(a, b) for a, b in zip(old, new, strict=True) if a is not b]
            memo[key] = clone = types.FunctionType(
                function.__code__, function.__globals__, None, function.__defaults__, new
            )
            clone.__kwdefaults__, clone.__dict__ = function.__kwdefaults__, dict(vars(function))
    for key, method in owned.items():
        if type(method) is types.BuiltinMethodType and id(method.__self__) in owned:
            memo[key] = getattr(copy.deepcopy(method.__self__, memo), method.__name__)
    for old_cell, new_cell in cells:
        new_cell.cell_contents = copy.deepcopy(old_cell.cell_contents, memo)


def _contents(cell: types.CellType) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


def _memory_of(value: Any) -> Array | None:
    """An array over the value's own memory, if that is all there is to the value."""
    if type(value) in (np.ndarray, np.memmap, bytearray, memoryview) or is_plain_tensor(value):
        array = as_array(value)
        return array if array.size and not array.dtype.hasobject else None
    return None


def _copy_memory(values: list[Any], changed: bool) -> Memo:
    """Copy arrays, tensors and buffers, such that those which overlap still do."""
    arrays = [(value, array) for value in values if (array := _memory_of(value)) is not None]
    blocks: list[tuple[int, int, list[tuple[Any, Array]]]] = []
    for value, array in sorted(arrays, key=lambda pair: _bounds(pair[1])):
        start, stop = _bounds(array)
        if blocks and start < blocks[-1][1]:
            start, end, others = blocks.pop()
            blocks.append((start, max(stop, end), [*others, (value, array)]))
        else:
            blocks.append((start, stop, [(value, array)]))

    copies, memo = PrivateCopies(changed), Memo()
    for start, stop, views in blocks:
        if not any(array.flags.writeable for _, array in views):
            memo |= {id(value): value for value, _ in views}
            continue
        owners = [bytearray(value) for value, _ in views if type(value) is bytearray]
        memory = owners[0] if owners else copies.of(start, stop)
        for value, array in views:
            view: Any = np.ndarray(
                array.shape, array.dtype, memory, array.ctypes.data - start, array.strides
            )
            view.flags.writeable = array.flags.writeable
            if type(value) in (bytearray, memoryview):
                view = memory if type(value) is bytearray else view.data
            memo[id(value)] = from_array(view, "torch") if is_plain_tensor(value) else view
    return memo


def _bounds(array: Array) -> tuple[int, int]:
    """The addresses at which the array's memory starts and ends."""
    spans = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(span for span in spans if span < 0)
    return start, start + sum(map(abs, spans)) + array.itemsize
