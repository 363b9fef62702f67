"""Argument checks whose messages name the argument."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def integer(name: str, value: Any, minimum: int = 0) -> int:
    is_array = getattr(value, "ndim", 0) != 0
    if isinstance(value, bool) or is_array or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def optional_integer(name: str, value: Any, minimum: int = 0) -> int | None:
    return None if value is None else integer(name, value, minimum)


def choice(name: str, value: T, options: Collection[Any]) -> T:
    if not any(type(value) is type(option) and value == option for option in options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise  # It is installed, but broken.
        raise ModuleNotFoundError(
            f"This needs {module}, which is not installed. Install feedline[{extra}].",
            name=error.name,
        ) from None


def amount(name: str, value: Any, kind: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be {kind}, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value is not None and not (isinstance(value, (int, np.bool_)) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)
