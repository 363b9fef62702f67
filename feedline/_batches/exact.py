"""Conversions to NumPy that keep every value, where NumPy's own would round or invent some."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._batches.tensors import as_array

Array = np.ndarray[Any, Any]


def as_exact_array(value: Any) -> Array:
    """The value as an array, with any mask. Raises ValueError if something would be lost."""
    if isinstance(value, np.ma.MaskedArray):
        return value
    array = as_array(value)
    libraries = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    library = next((name for name in ("pandas", "polars", "pyarrow") if name in libraries), None)
    if isinstance(value, (list, tuple)) and array.ndim == 1 and array.dtype.kind == "f":
        parts = list(map(np.asarray, value)) if (np.abs(array) >= 2**53).any() else []
        array = np.array(value, common_dtype(parts)) if parts else array
    elif library and array.ndim == 2:
        columns = value.items() if library == "pandas" else enumerate(value)
        parts = [as_exact_array(column) for _, column in columns]
    elif library and _has_nulls(value, array, library):
        raise ValueError("has nulls, which an array can't hold; fill them in or drop them")
    else:
        return array
    if changed_row(parts, array.dtype) is not None:
        raise ValueError(f"holds values that would change in one array of {array.dtype}")
    return array


def common_dtype(arrays: Sequence[Array]) -> np.dtype[Any]:
    """The type that `numpy.stack` would give, or uint64 if only that keeps integers exact."""
    dtypes = {array.dtype for array in arrays}
    dtype = np.result_type(*dtypes)
    are_integers = all(each.kind in "biu" for each in dtypes)
    if are_integers and changed_row(arrays, dtype) is not None:
        return np.dtype(np.int64 if any((array < 0).any() for array in arrays) else np.uint64)
    return dtype


def changed_row(arrays: Sequence[Array], dtype: np.dtype[Any]) -> int | None:
    """Return the position of the first array whose values would change if cast to `dtype`."""
    for row, array in enumerate(arrays):
        if array.dtype == dtype or array is np.ma.masked:
            continue
        if dtype.kind in "US" and array.dtype.kind not in "US":
            return row
        if array.dtype.kind in "iu" and dtype.kind in "iufc":
            with np.errstate(invalid="ignore"):
                cast = array.astype(dtype).real
                if ((cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))).any():
                    return row
    return None


def _has_nulls(column: Any, array: Array, library: str) -> bool:
    if library == "pandas":  # In a column of floats, pandas itself stores a null as NaN.
        return bool(column.dtype.kind in "iu" and array.dtype.kind == "f")
    return bool(np.asarray(column.is_null()).any())
