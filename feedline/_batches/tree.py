"""Takes apart and rebuilds nested dicts, tuples, lists, namedtuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline._batches.tensors import framework_of
from feedline._system.attributes import attributes

_LEAVES = frozenset({np.ndarray, str, bytes, int, float, bool, type(None)})


def map_leaves(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Return a tree of the same containers, with `function` applied to everything else.

    A container for which `is_leaf` is true is given to `function` whole. `is_leaf` isn't asked
    about plain dicts, tuples and lists.
    """
    kind = type(tree)
    if kind in _LEAVES:
        return function(tree)
    if kind is tuple or kind is list:
        items = [
            function(x) if type(x) in _LEAVES else map_leaves(function, x, is_leaf) for x in tree
        ]
        return items if kind is list else tuple(items)
    if kind is dict:
        return {
            key: function(x) if type(x) in _LEAVES else map_leaves(function, x, is_leaf)
            for key, x in tree.items()
        }
    if (is_leaf and is_leaf(tree)) or (fields := children(tree)) is None:
        return function(tree)
    # Of the extra attributes, only arrays are mapped. The others may refer back to the container.
    extras = {
        name: function(value) if type(value) is np.ndarray or framework_of(value) else value
        for name, value in extras_of(tree).items()
    }
    return rebuild(tree, map_leaves(function, fields, is_leaf), extras)


def children(tree: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key, position or field name. A leaf gives None."""
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return dict(tree.items())
    return fields_of(tree) if dataclasses.is_dataclass(type(tree)) else None


def rebuild(model: Any, fields: dict[Any, Any], extras: dict[str, Any]) -> Any:
    """Return a container of the model's type, with these `children` and extra attributes."""
    if isinstance(model, (tuple, list)):
        return like_sequence(model, list(fields.values()))
    if type(model) is dict:
        return fields
    if isinstance(model, (dict, UserDict)):
        clone = _clone(model, extras)
        for key, item in fields.items():
            clone[key] = item
        if getattr(model, "__dict__", None) is model:  # Its items are its attributes.
            object.__setattr__(clone, "__dict__", clone)
        return clone
    if not isinstance(model, Mapping):
        return _clone(model, {**extras, **fields})
    try:
        return type(model)(fields)  # type: ignore[call-arg]
    except TypeError:
        return fields


def fields_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def extras_of(record: Any) -> dict[str, Any]:
    """The attributes of a dataclass or a kind of dict, other than its fields or items."""
    if dataclasses.is_dataclass(record) and not isinstance(record, Mapping):
        fields = fields_of(record)
        return {name: value for name, value in attributes(record).items() if name not in fields}
    if not isinstance(record, (dict, UserDict)) or getattr(record, "__dict__", None) is record:
        return {}
    items = record.data if isinstance(record, UserDict) else record
    return {name: value for name, value in attributes(record).items() if value is not items}


def like_sequence(model: Any, items: list[Any]) -> Any:
    kind = type(model)
    if hasattr(kind, "_make"):
        return kind._make(items)
    try:
        return kind(items)
    except TypeError:
        return tuple(items) if isinstance(model, tuple) else items


def _clone(model: Any, values: dict[str, Any]) -> Any:
    """Copy the model, set these attributes on the copy, and remove its other extra attributes."""
    clone = copy.copy(model)  # `__init__` may have checks that only a single sample passes.
    for name in extras_of(clone).keys() - values.keys():
        object.__delattr__(clone, name)
    for name, value in values.items():
        object.__setattr__(clone, name, value)
    return clone
