"""Python values as plain JSON and back, for the state that samplers and datasets give us."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline._batches.tensors import as_array, framework_of, from_array

_TAG = "$"


def encode(value: Any, path: str = "state") -> Any:
    """What JSON lacks becomes {"$": [kind, ...]}. Decoding runs no code, unlike a pickle."""
    if isinstance(value, np.generic) and isinstance(value.item(), (int, float, str)):
        value = value.item()
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {_TAG: ["float", repr(value)]}
    if isinstance(value, (list, tuple, set, frozenset)):
        items = [encode(item, f"{path}[{i}]") for i, item in enumerate(value)]
        if isinstance(value, list):
            return items
        return {_TAG: ["tuple" if isinstance(value, tuple) else "set", items]}
    if isinstance(value, Mapping):
        fields = {key: encode(item, f"{path}[{key!r}]") for key, item in value.items()}
        if all(isinstance(key, str) and key != _TAG for key in fields):
            return fields
        return {_TAG: ["dict", [[encode(key, path), item] for key, item in fields.items()]]}
    if isinstance(value, (bytes, bytearray)):
        return {_TAG: ["bytes", base64.b64encode(value).decode()]}
    framework = framework_of(value)
    if (framework or isinstance(value, np.ndarray)) and as_array(value).dtype.kind not in "OV":
        array = as_array(value)
        data = base64.b64encode(array.tobytes()).decode()
        return {_TAG: ["array", framework, array.dtype.str, list(array.shape), data]}
    raise TypeError(f"{path} is a {type(value).__name__}, which a JSON checkpoint can't hold")


def decode(value: Any) -> Any:
    match value:
        case list():
            return [decode(item) for item in value]
        case {"$": ["float", text]}:
            return float(text)
        case {"$": ["tuple", items]}:
            return tuple(decode(items))
        case {"$": ["set", items]}:
            return set(decode(items))
        case {"$": ["dict", pairs]}:
            return dict(decode(pairs))
        case {"$": ["bytes", data]}:
            return base64.b64decode(data)
        case {"$": ["array", None | "torch" | "paddle" | "jax" as framework, dtype, shape, data]}:
            array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
            return from_array(array, framework) if framework else array
        case {"$": unknown}:
            raise ValueError(f"unknown value {unknown!r:.80}")
        case dict():
            return {key: decode(item) for key, item in value.items()}
    return value
