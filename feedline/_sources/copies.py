"""Copies a stream within one process, so that what a pass changes in it reaches no other pass.

Lanes that share a process need a deep copy. A lane that has its process to itself needs only a
light one, which copies plain data and shares whatever might not survive being copied.
"""

from __future__ import annotations

import copy
import functools
import io
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from feedline._batches.tensors import framework_of
from feedline._random.seeding import global_generators
from feedline._system.attributes import (
    PLAIN_TYPES,
    attributes,
    is_long,
    members,
    reachable,
    set_attribute,
)
from feedline._transport.dataset_pickle import reduce_file
from feedline._transport.overlaps import blocks_in, is_shared_memory, view_of
from feedline._transport.private_copies import PrivateCopies
from feedline.datasets._base import is_declared_stream, is_stream

Memo = dict[int, Any]  # as `copy.deepcopy` takes it: what stands for each object, by its id

_CONTAINERS = (list, tuple, dict, defaultdict, OrderedDict, types.SimpleNamespace)
_BOUND = (types.MethodType, functools.partial)
_HOOKS = ("__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
_CACHED: Any = type(functools.cache(int))
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)


def copy_dataset(dataset: Any, *, deep: bool, changed: bool) -> tuple[Any, Memo]:
    """The copy, and what stands in it for each of the original's objects.

    `changed` says that the dataset is itself a copy, and may have been written to since.
    """
    if not deep and any(map(_is_running, attributes(dataset).values())):
        return dataset, {}

    def is_opened(part: Any) -> bool:
        if deep:
            return type(part) is not types.FunctionType and not _stays_shared(part)
        return (part is dataset and _can_be_blank(type(part))) or _is_plain_data(part)

    parts = {id(part): part for _, part in reachable(dataset, enter=is_opened)}
    opened = {key: part for key, part in parts.items() if is_opened(part)}
    memo = {key: part for key, part in parts.items() if _stays_shared(part)}
    if deep:
        files = ((key, reduce_file(part)) for key, part in parts.items())
        memo |= {key: reopen[0](*reopen[1]) for key, reopen in files if reopen}
    else:
        inside = [dataset, *(child for part in opened.values() for _, child in members(part))]
        inside += [key for part in opened.values() if isinstance(part, dict) for key in part]
        memo |= {id(child): _shallow(child) for child in inside if id(child) not in opened}
    memo |= {id(generator): generator for generator in global_generators()}
    _copy_memory(parts.values(), memo, PrivateCopies(changed, deep))

    # `deepcopy` would run these objects' `__getattr__`, and later their `__del__`.
    blanks = [
        part
        for part in opened.values()
        if _can_be_blank(kind := type(part))
        and not (
            deep and (_has_hooks(kind) or not (is_stream(part) or hasattr(kind, "__getattr__")))
        )
    ]
    memo |= {id(part): object.__new__(_without_del(type(part))) for part in blanks}
    _copy_callables(parts, memo)
    for part in blanks:
        for name, value in attributes(part).items():
            set_attribute(memo[id(part)], name, copy.deepcopy(value, memo))
    return copy.deepcopy(dataset, memo), memo


def holds_large_arrays(dataset: Any) -> bool:
    blocks = blocks_in(part for _, part in reachable(dataset))
    return any(block.stop - block.start >= PrivateCopies.LARGE for block in blocks)


def _is_running(value: Any) -> bool:
    """A thread or an iterator would go on with the original, and so be out of step with a copy."""
    kind = type(value)
    is_iterator = issubclass(kind, Iterator) and not _can_be_blank(kind)
    return issubclass(kind, threading.Thread) or (is_iterator and not issubclass(kind, io.IOBase))


def _is_plain_data(value: Any) -> bool:
    kind = type(value)
    if kind in _CONTAINERS or kind in _BOUND or not _can_be_blank(kind):
        return (kind in _CONTAINERS or kind in _BOUND) and not is_long(value)
    is_inner_stream = is_declared_stream(value) if issubclass(kind, Iterator) else is_stream(value)
    if is_inner_stream or hasattr(kind, "set_epoch"):
        return not any(map(_is_running, attributes(value).values()))
    kinds = set(map(type, attributes(value).values()))
    has_resource = any(issubclass(each, (Iterator, threading.Thread, *_LOCKS)) for each in kinds)
    is_special = has_resource or _has_hooks(kind) or hasattr(kind, "__del__")
    # An object that holds only numbers and text is likely to be a constant, compared by identity.
    return not (is_special or kinds <= PLAIN_TYPES or _stays_shared(value))


def _stays_shared(value: Any) -> bool:
    """Whether it can't be written to, or exists to be changed from outside, as weights do."""
    if framework_of(value) == "jax" or (framework_of(value) == "torch" and value.requires_grad):
        return True
    is_from = type(value).__module__.startswith
    return is_shared_memory(value) or is_from(("multiprocessing.", "pyarrow."))


def _shallow(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict, set, deque) else value


def _has_hooks(kind: type) -> bool:
    return any(name in vars(base) for base in kind.__mro__[:-1] for name in _HOOKS)


def _can_be_blank(kind: type) -> bool:
    """Whether an object of this class consists of nothing but its attributes."""
    makers = (type(vars(base).get("__new__")) for base in kind.__mro__[:-1])
    is_pythons = kind.__module__ != "builtins" and not kind.__flags__ & 1 << 8
    return is_pythons and types.BuiltinFunctionType not in makers


def _without_del(kind: type) -> type:
    """A copy must not close or delete what it shares with the original."""
    namespace = {"__slots__": (), "__del__": lambda _: None, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), namespace) if hasattr(kind, "__del__") else kind


def _copy_memory(values: Iterable[Any], memo: Memo, copies: PrivateCopies) -> None:
    for block in blocks_in(values):
        memory = block.memory()
        is_alone = len(block.views) == 1 and type(block.views[0][0]) is not memoryview
        if isinstance(memory, bytearray):
            memory = bytearray(memory)
        elif is_alone and len(memory) < copies.LARGE and memory.flags.writeable:
            memo.pop(id(block.views[0][0]), None)  # `deepcopy` makes a copy that can be resized.
            continue
        elif (private := copies.of(memory)) is None:
            memo |= {id(value): value for value, _ in block.views}
            continue
        else:
            memory = private
        memo |= {key: view_of(memory, *layout) for key, layout in block.layouts().items()}


def _copy_callables(parts: Memo, memo: Memo) -> None:
    """`deepcopy` would leave a function such as `lambda: self.buffer` pointing at the original."""

    def is_copied(value: Any) -> bool:
        return id(value) in parts and (id(value) not in memo or memo[id(value)] is not value)

    def copied(value: Any) -> Any:
        return copy.deepcopy(value, memo) if is_copied(value) else value

    functions = {key: f for key, f in parts.items() if type(f) is types.FunctionType}
    for key, function in functions.items():
        closure = function.__closure__ or ()
        if any(map(is_copied, [*map(_contents, closure), *(function.__defaults__ or ())])):
            cells = tuple(types.CellType() if is_copied(_contents(c)) else c for c in closure)
            memo[key] = types.FunctionType(function.__code__, function.__globals__, closure=cells)
    for key, part in parts.items():
        if type(part) is types.BuiltinMethodType and is_copied(part.__self__):
            memo[key] = getattr(copied(part.__self__), part.__name__)
        elif type(part) is _CACHED and is_copied(getattr(part.__wrapped__, "__self__", None)):
            method = types.MethodType(part.__wrapped__.__func__, copied(part.__wrapped__.__self__))
            memo[key] = functools.lru_cache(**part.cache_parameters())(method)
    for key, function in functions.items():
        if (clone := memo.get(key, function)) is not function:
            clone.__defaults__ = tuple(map(copied, function.__defaults__ or ()))
            clone.__kwdefaults__, clone.__dict__ = function.__kwdefaults__, dict(vars(function))
            for old, new in zip(function.__closure__ or (), clone.__closure__ or (), strict=True):
                if old is not new:
                    new.cell_contents = copied(old.cell_contents)


def _contents(cell: types.CellType) -> Any:
    return None if cell == types.CellType() else cell.cell_contents
