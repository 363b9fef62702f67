"""Copies a dataset within one process, with much the same effect as a fork.

Each pass of each lane reads such a copy, so that what it changes reaches no other.
"""

from __future__ import annotations

import copy
import threading
import types
import warnings
from collections.abc import Iterable
from typing import Any

from feedline._attributes import members, reachable
from feedline._base import is_stream
from feedline._seeding import global_generators
from feedline._tensors import framework_of
from feedline._transport.overlaps import blocks_in, is_shared_memory, view_of
from feedline._transport.private_copies import PrivateCopies
from feedline._transport.shipment import reduce_file

Memo = dict[int, Any]  # as `copy.deepcopy` takes it: what stands for each object, by its id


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
        handled = {id(view): view for block in blocks_in(parts) for view, _ in block.views}
        handled |= {id(part): part for part in parts if reduce_file(part)}
        shared |= _uncopyable(dataset, shared | handled, is_root=True)

    def is_entered(part: Any) -> bool:
        copies_itself = type(part) is types.FunctionType or hasattr(type(part), "__deepcopy__")
        return not copies_itself and id(part) not in shared

    owned = {id(p): p for _, p in reachable(dataset, enter=is_entered) if id(p) not in shared}
    try:
        memo = shared | _copy_memory(owned.values(), changed)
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
    blocks = blocks_in(part for _, part in reachable(dataset))
    return any(block.stop - block.start >= PrivateCopies.LARGE for block in blocks)


def _stays_shared(value: Any) -> bool:
    """Whether it can't be written to, or exists to be changed from outside, as weights do."""
    if framework_of(value) == "jax" or (framework_of(value) == "torch" and value.requires_grad):
        return True
    is_from = type(value).__module__.startswith
    return is_shared_memory(value) or is_from(("multiprocessing.", "pyarrow."))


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


def _copy_memory(values: Iterable[Any], changed: bool) -> Memo:
    copies, memo = PrivateCopies(changed), Memo()
    for block in blocks_in(values):
        memory = block.memory()
        if isinstance(memory, bytearray):
            memory = bytearray(memory)
        elif memory.flags.writeable:
            memory = copies.of(memory)
        else:
            memo |= {id(value): value for value, _ in block.views}
            continue
        memo |= {key: view_of(memory, *layout) for key, layout in block.layouts().items()}
    return memo
