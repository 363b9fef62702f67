"""A user's list of sample keys, as an array that workers share instead of copying."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._batches.tensors import as_array, framework_of


def key_array(name: str, keys: Any) -> NDArray[Any]:
    """Integers as int64; any other keys as the objects that they are."""
    if not hasattr(keys, "__len__") or isinstance(keys, (str, bytes)):
        raise TypeError(f"{name} must be a sequence of keys, not a {type(keys).__name__}")
    if isinstance(keys, range):
        return np.arange(keys.start, keys.stop, keys.step, dtype=np.int64)
    if isinstance(keys, (set, frozenset)):
        keys = sorted(keys)  # a set of strings iterates differently in every process
    if framework_of(keys):
        keys = as_array(keys)
    elif not isinstance(keys, np.ndarray):
        kinds = set(map(type, keys))
        if kinds and kinds <= {bool, np.bool_}:
            keys = np.asarray(keys)
        else:
            integers = all(issubclass(kind, (int, np.integer)) for kind in kinds)
            return np.fromiter(keys, np.int64 if integers else object, len(keys))
    if keys.ndim != 1 or (keys.dtype.kind in "bf" and len(keys)):
        raise TypeError(
            f"{name} must be flat and hold integers, not {keys.dtype} of shape {keys.shape}; "
            "for a mask, pass numpy.flatnonzero(mask)"
        )
    array: NDArray[Any] = keys.astype(np.int64 if keys.dtype.kind in "iubf" else object)
    return array


def checksum(array: NDArray[Any]) -> str:
    """Stands for an array in a fingerprint."""
    data = repr(array.tolist()).encode() if array.dtype == object else array.data
    return f"{len(array)} values, crc32 {zlib.crc32(data):08x}"
