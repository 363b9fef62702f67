"""Looks at what an object holds, without running any of its code."""

from __future__ import annotations

import functools
import gc
import logging
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

MAX_OBJECTS = 20_000
MAX_CONTAINER = 2048  # Longer containers hold samples rather than transforms, and are skipped.
_MAX_SCANNED = 300_000

PLAIN_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
# These lead to the whole program rather than to a part of the dataset.
_OUTSIDE = (types.ModuleType, logging.Logger, types.FrameType, types.CodeType, weakref.ref)

Found = Iterator[tuple[str, Any]]  # Each object comes with a path such as "dataset.steps[0]"


def own_attribute(value: Any, name: str) -> Any:
    """The attribute, or None. A name that only `__getattr__` supplies doesn't count."""
    try:
        return object.__getattribute__(value, name)
    except AttributeError:
        return None


def attributes(value: Any) -> dict[str, Any]:
    """What is stored in the object's `__dict__` and in its slots."""
    found: dict[str, Any] = {}
    kind: type = type(value)
    for name, descriptor in _descriptors(kind):
        with suppress(AttributeError):  # The slot is empty.
            stored = descriptor.__get__(value)
            if name != "__dict__":
                found[name] = stored
            elif issubclass(type(stored), dict):
                found.update(dict.items(stored))
    return found


def set_attribute(value: Any, name: str, item: Any) -> None:
    """Store it where `attributes` would find it."""
    kind: type = type(value)
    descriptors = dict(_descriptors(kind))
    if name in descriptors:
        descriptors[name].__set__(value, item)
    else:
        descriptors["__dict__"].__get__(value)[name] = item


def reachable(
    root: Any, name: str = "dataset", enter: Callable[[Any], bool] | None = None
) -> Found:
    """What `root` holds in attributes, lists, dicts and closures, nearest first."""
    inside = members if enter is None else lambda value: members(value) if enter(value) else ()
    return _walk(deque([(name, root)]), {id(root): root}, inside, (type, *_OUTSIDE))


def search(**roots: Any) -> Found:
    """Yield what is `reachable`, and then what classes and all other kinds of container hold.

    The order decides each generator's seed, so changing it changes users' batches.
    """
    seen = {id(root): root for root in roots.values()}
    nearest = list(_walk(deque(roots.items()), seen, members, (type, *_OUTSIDE)))
    yield from nearest
    further = _walk(deque(nearest), seen, _all_members, _OUTSIDE)
    yield from list(further)[len(nearest) :]


def search_further(parts: list[tuple[str, Any]], kinds: tuple[type, ...]) -> str | None:
    """Return the path of a part that holds one of `kinds` where `search` doesn't look.

    A long list is such a place. This reads a level of objects at a time, which is quick, but it
    can't tell the path inside the part.
    """
    closed = (type, types.FunctionType, types.BuiltinFunctionType, *_OUTSIDE)
    seen, budget = {id(part) for _, part in parts}, _MAX_SCANNED
    for path, part in parts:
        is_whole = len(parts) < MAX_OBJECTS and not (is_long(part) or type(part) is np.ndarray)
        level = [] if is_whole or issubclass(type(part), closed) or _is_globals(part) else [part]
        while level and budget > 0:
            arrays = [each for each in level if type(each) is np.ndarray and each.dtype == object]
            found = gc.get_referents(*level, *(each.ravel().tolist() for each in arrays))[:budget]
            wanted = {kind for kind in set(map(type, found)) if not issubclass(kind, closed)}
            wanted -= PLAIN_TYPES
            new = {id(x): x for x in found if type(x) in wanted and id(x) not in seen}
            seen.update(new)
            level, budget = list(new.values()), budget - len(found)
            if any(issubclass(kind, kinds) for kind in set(map(type, level))):
                return path
    return None


def members(value: Any) -> Found:
    """The objects that `value` holds directly, each with the last step of its path."""
    kind = type(value)
    if issubclass(kind, (list, tuple)) and not is_long(value):
        items = (list if issubclass(kind, list) else tuple).__iter__(value)
        yield from ((f"[{i}]", item) for i, item in enumerate(items))
    elif issubclass(kind, dict) and not is_long(value):
        for key, item in list(dict.items(value)):
            yield f"[{key!r}]" if type(key) in PLAIN_TYPES else "[...]", item
    elif kind is functools.partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield ".__self__", value.__self__
    elif kind is types.FunctionType:
        yield ".__defaults__", value.__defaults__
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                yield f".<{variable}>", cell.cell_contents
    yield from ((f".{name}", item) for name, item in attributes(value).items())


def _walk(queue: deque[tuple[str, Any]], seen: dict[int, Any], inside: Any, skipped: Any) -> Found:
    limit = len(seen) + MAX_OBJECTS
    while queue:
        path, value = queue.popleft()
        yield path, value
        is_small = type(value) in (dict, tuple, list) and len(value) <= MAX_CONTAINER
        if is_small and PLAIN_TYPES.issuperset(map(type, gc.get_referents(value))):
            continue  # A dataset may hold thousands of such records.
        for step, child in inside(value) if len(seen) < limit else ():
            kind = type(child)
            if kind not in PLAIN_TYPES and id(child) not in seen and not issubclass(kind, skipped):
                seen[id(child)] = child
                queue.append((path + step, child))


def _all_members(value: Any) -> Found:
    kind = type(value)
    if issubclass(kind, type):
        for base in value.__mro__:
            for name, item in list(vars(base).items()) if _is_written_in_python(base) else ():
                if not name.startswith("__") or type(item) is types.FunctionType:
                    yield f".{name}", item
        return
    if _is_globals(value):
        return
    yield from members(value)
    if _is_written_in_python(kind):
        yield "", kind
    if kind is types.FunctionType:
        yield ".__kwdefaults__", value.__kwdefaults__
    elif kind is np.ndarray and value.dtype == object and value.size <= MAX_CONTAINER:
        yield from (("[...]", item) for item in value.flat)
    elif not is_long(value):
        yield from (("[...]", item) for item in gc.get_referents(value))


def _is_globals(value: Any) -> bool:
    return type(value) is dict and "__builtins__" in value


def is_long(value: Any, most: int = MAX_CONTAINER) -> bool:
    kind = type(value)
    if kind in CONTAINERS:
        return len(value) > most
    return issubclass(kind, CONTAINERS) and any(
        issubclass(kind, base) and base.__len__(value) > most for base in CONTAINERS
    )


def _is_written_in_python(kind: type) -> bool:
    return not kind.__flags__ & 1 << 8  # CPython marks its built-in types as immutable.


@functools.lru_cache(maxsize=1024)
def _descriptors(kind: type) -> list[tuple[str, Any]]:
    """The built-in descriptors of `__dict__` and the slots. A subclass may hide them."""
    built_in = (types.GetSetDescriptorType, types.MemberDescriptorType)
    dicts = [vars(base).get("__dict__") for base in kind.__mro__]
    found = [("__dict__", each) for each in dicts if type(each) in built_in][:1]
    for base in kind.__mro__:
        slots = vars(base).get("__slots__", ())
        for slot in [slots] if isinstance(slots, str) else slots:
            name = f"_{base.__name__.lstrip('_')}{slot}" if slot.startswith("__") else slot
            if type(descriptor := vars(base).get(name)) is types.MemberDescriptorType:
                found.append((name, descriptor))
    return found
