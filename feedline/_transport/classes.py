"""Classes that pickle can't name, such as those defined in a function or a notebook.

A worker's copy of such a class must arrive as the training process's own, or `except` and
`isinstance` would miss it. So the worker sends the id that it has in the training process.
"""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

# Only a fresh interpreter fills this. After a fork, classes already have the right ids.
trainer_ids: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()

_found: weakref.WeakValueDictionary[tuple[int, str, str], type] = weakref.WeakValueDictionary()


def reduce_class(cls: type) -> Any:
    if cls.__module__ == "builtins" or _is_importable(cls):
        return NotImplemented
    return _find, (trainer_ids.get(cls, id(cls)), cls.__module__, cls.__name__)


def _is_importable(cls: type) -> bool:
    try:
        module: Any = sys.modules[cls.__module__]
        return functools.reduce(getattr, cls.__qualname__.split("."), module) is cls
    except (KeyError, AttributeError):
        return False


def _find(identity: int, module: str, name: str) -> type:
    if (cls := _found.get((identity, module, name))) is None:
        namesakes = [c for c in _all_classes() if c.__name__ == name and c.__module__ == module]
        exact = [c for c in namesakes if id(c) == identity] or namesakes
        if len(exact) != 1:
            raise TypeError(
                f"The class {name} was defined in a worker, so the training process can't rebuild "
                "its objects. Define it at the top level of a module."
            )
        cls = _found[identity, module, name] = exact[0]
    return cls


def _all_classes() -> list[type]:
    seen: dict[int, type] = {}
    stack: list[type] = [object]
    while stack:
        subclasses: list[type] = type.__subclasses__(stack.pop())
        for cls in subclasses:
            if id(cls) not in seen:
                seen[id(cls)] = cls
                stack.append(cls)
    return list(seen.values())
