"""Nested dicts, tuples, lists, namedtuples and dataclasses."""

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


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same containers, with `function` applied to everything else."""
    kind = type(tree)
    if kind in _LEAVES:
        return function(tree)
    if kind is tuple or kind is list:
        items = [function(x) if type(x) in _LEAVES else map_leaves(function, x) for x in tree]
        return items if kind is list else tuple(items)
    if isinstance(tree, (tuple, list)):
        return like_sequence(tree, [map_leaves(function, item) for item in tree])
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if not (isinstance(tree, Mapping) or dataclasses.is_dataclass(kind)):
        return function(tree)
    extras = map_extras(function, tree)
    if isinstance(tree, Mapping):
        return like_mapping(tree, map_leaves(function, dict(tree.items())), extras)
    return like_dataclass(tree, map_leaves(function, fields_of(tree)), extras)


def map_extras(function: Callable[[Any], Any], record: Any) -> dict[str, Any]:
    """Only arrays and tensors are mapped, since other attributes may refer back to the record."""
    return {
        name: function(value) if type(value) is np.ndarray or framework_of(value) else value
        for name, value in extras_of(record).items()
    }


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
    if kind is tuple:
        return tuple(items)
    if kind is list:
        return items
    if hasattr(kind, "_make"):
        return kind._make(items)
    try:
        return kind(items)
    except TypeError:
        return tuple(items) if isinstance(model, tuple) else items


def like_mapping(model: Any, items: dict[Any, Any], extras: dict[str, Any]) -> Any:
    if type(model) is dict:
        return items
    if isinstance(model, (dict, UserDict)):
        clone = _clone(model, extras)
        for key, item in items.items():
            clone[key] = item
        if getattr(model, "__dict__", None) is model:  # Its items are its attributes.
            object.__setattr__(clone, "__dict__", clone)
        return clone
    try:
        return type(model)(items)
    except TypeError:
        return items


def like_dataclass(model: Any, fields: dict[str, Any], extras: dict[str, Any]) -> Any:
    return _clone(model, {**extras, **fields})


def _clone(model: Any, values: dict[str, Any]) -> Any:
    """A copy with these attributes. It keeps none of the model's `extras_of`."""
    clone = copy.copy(model)  # The checks in `__init__` were written for one sample.
    for name in extras_of(clone).keys() - values.keys():
        object.__delattr__(clone, name)
    for name, value in values.items():
        object.__setattr__(clone, name, value)
    return clone
