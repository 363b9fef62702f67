"""A bounded search through what a dataset holds."""

from __future__ import annotations

import functools
import logging
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

MAX_OBJECTS = 20_000
MAX_CONTAINER = 2048  # Longer ones hold samples, not transforms.

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_SHARED = (type, types.ModuleType, logging.Logger)


def reachable(root: Any, name: str = "dataset") -> Iterator[tuple[str, Any]]:
    """Yield (path, object) for what `root` holds, nearest first and in a stable order."""
    seen = {id(root): root}
    queue = deque([(name, root)])
    while queue:
        path, value = queue.popleft()
        yield path, value
        if len(seen) >= MAX_OBJECTS:
            continue
        for step, child in _members(value):
            kind = type(child)
            if kind not in _PLAIN and id(child) not in seen and not issubclass(kind, _SHARED):
                seen[id(child)] = child
                queue.append((path + step, child))


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, (list, tuple)) and len(value) <= MAX_CONTAINER:
        yield from ((f"[{i}]", item) for i, item in enumerate(value))
    elif issubclass(kind, dict) and len(value) <= MAX_CONTAINER:
        yield from ((f"[{key!r}]", item) for key, item in list(dict.items(value)))
    elif kind is functools.partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield ".__self__", value.__self__
    elif kind is types.FunctionType:
        yield ".__defaults__", value.__defaults__
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # An empty cell.
                yield f".<{variable}>", cell.cell_contents
    # Bypass __getattr__: proxies answer it with I/O, or with endless new objects.
    with suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
        yield from ((f".{key}", item) for key, item in list(attributes.items()))
    for slot in getattr(kind, "__slots__", ()):
        with suppress(AttributeError):
            yield f".{slot}", object.__getattribute__(value, slot)
