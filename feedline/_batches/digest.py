"""A short hash of nested values, for telling whether two of them are equal."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from feedline._batches.tensors import as_array, framework_of, is_plain_tensor
from feedline._system.attributes import PLAIN_TYPES


def digest(
    value: Any, describe: Callable[[Any], Any] = id, depth: int = 8, most: int | None = None
) -> bytes:
    """Hash numbers, text, arrays, and containers that are nested at most `depth` deep.

    Only a container's first `most` items count. `describe` gives a substitute for any other object.
    """
    import hashlib

    kind = type(value)
    if issubclass(kind, (int, np.generic)) or kind in PLAIN_TYPES:
        data = ascii((kind.__name__, value)).encode()
    elif not depth:
        return b""
    elif issubclass(kind, dict):
        pairs = islice(dict.items(value), most)
        return digest([item for pair in pairs for item in pair], describe, depth, most and 2 * most)
    elif kind in (list, tuple) and PLAIN_TYPES.issuperset(map(type, value[:most])):
        data = marshal.dumps(value[:most], 2)  # Later formats also encode which items are shared.
    elif kind in (list, tuple):
        data = b"".join(digest(item, describe, depth - 1, most) for item in value[:most])
    elif kind is np.ndarray and not value.dtype.hasobject:
        data = (value if most is None else value.flat[:most]).tobytes()
    elif is_plain_tensor(value) or framework_of(value) == "paddle":
        return digest(as_array(value), describe, depth, most)
    else:
        return digest(describe(value), describe, depth - 1, most)
    return hashlib.blake2b(data, digest_size=8).digest()
