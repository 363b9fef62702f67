"""A short hash of nested values, for telling whether two of them are equal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._attributes import PLAIN_TYPES
from feedline._tensors import as_array, framework_of


def digest(value: Any, describe: Callable[[Any], Any] = id, depth: int = 8) -> bytes:
    """Hashes numbers, text, arrays and containers. `describe` turns anything else into those."""
    import hashlib

    kind = type(value)
    if issubclass(kind, dict) and depth:
        return digest(list(dict.items(value)), describe, depth)
    if issubclass(kind, (int, np.generic)) or kind in PLAIN_TYPES:
        data = ascii((kind.__name__, value)).encode()
    elif kind in (list, tuple) and PLAIN_TYPES.issuperset(map(type, value)):
        data = ascii(value).encode()
    elif kind in (list, tuple) and depth:
        data = b"".join(digest(item, describe, depth - 1) for item in value)
    elif (kind is np.ndarray and not value.dtype.hasobject) or framework_of(value):
        data = as_array(value).tobytes()
    else:
        return digest(describe(value), describe, depth - 1) if depth > 0 else b""
    return hashlib.blake2b(data, digest_size=8).digest()
