"""Nested dicts, tuples, lists, namedtuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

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
    if kind is dict or isinstance(tree, Mapping):
        return like_mapping(tree, {key: map_leaves(function, item) for key, item in tree.items()})
    if dataclasses.is_dataclass(kind):
        return like_dataclass(tree, map_leaves(function, fields_of(tree)))
    return function(tree)


def fields_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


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


def like_mapping(model: Any, items: dict[Any, Any]) -> Any:
    if type(model) is dict:
        return items
    if isinstance(model, (dict, UserDict)):
        clone = copy.copy(model)  # Keeps attributes, such as a defaultdict's factory.
        for key, item in items.items():
            clone[key] = item
        return clone
    try:
        return type(model)(items)
    except TypeError:
        return items


def like_dataclass(model: Any, fields: dict[str, Any]) -> Any:
    # Not through __init__: its checks were written for one sample.
    clone = copy.copy(model)
    for name, value in fields.items():
        object.__setattr__(clone, name, value)
    return clone
