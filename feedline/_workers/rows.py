"""Collates large arrays while a batch is still being read."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline._collate import Allocate
from feedline._tensors import from_array, is_numeric

Array = np.ndarray[Any, Any]
Fields = dict[Any, Any]

_LARGE = 128 << 10  # bytes
_WHOLE = object()  # The key of the one field of a sample that is no tuple, list or dict.
_ALONE = 2  # References to an object that has one holder, counting the one made to ask.


class Rows(list[Any]):
    """A batch's samples, whose large fields go into the batch as they come, and leave a zero.

    So a worker holds one sample rather than a batch of them, and copies it while it is in cache.
    Only memory that nothing else can reach is moved, since the dataset may yet change any other.
    The batch is always what the collator would have made: anything irregular is left to it.
    """

    def __init__(self, count: int, allocate: Allocate) -> None:
        self.moving = True
        self._count, self._allocate, self._moved = count, allocate, 0
        self._columns: dict[Any, Array] = {}
        self._kinds: dict[Any, type] = {}

    def move(self) -> None:
        """Deal with the sample that was appended last. The first decides which fields move."""
        if (row := self._moved) == len(self):
            return
        arrays = self._movable(row)
        if row == 0:
            self._plan(arrays)
        fields = _fields(self[row])
        if not self._columns or not all(
            key in arrays
            and type(fields[key]) is self._kinds[key]
            and (arrays[key].shape, arrays[key].dtype) == (column.shape[1:], column.dtype)
            for key, column in self._columns.items()
        ):
            self._give_up()
            return
        for key, column in self._columns.items():
            column[row] = arrays[key]
        self[row] = _replaced(self[row], dict.fromkeys(self._columns, 0))
        self._moved += 1

    def collate(self, collator: Any, keys: Sequence[Any]) -> Any:
        if len(self) < self._count:  # Some were skipped.
            self._give_up()
        batch = collator._into(list(self), self._allocate, keys)
        return _replaced(batch, self._columns) if self._columns else batch

    def _movable(self, row: int) -> dict[Any, Array]:
        if sys.getrefcount(self[row]) > _ALONE:
            return {}
        sample, keys = self[row], list(_fields(self[row]))
        alone = [key for key in keys if key is _WHOLE or sys.getrefcount(sample[key]) == _ALONE]
        arrays = {key: _own_memory(sample if key is _WHOLE else sample[key]) for key in alone}
        return {key: array for key, array in arrays.items() if array is not None}

    def _plan(self, arrays: dict[Any, Array]) -> None:
        for key, array in arrays.items():
            with suppress(MemoryError, OSError):  # The collator will meet it too, and report it.
                self._columns[key] = self._allocate((self._count, *array.shape), array.dtype)
                self._kinds[key] = type(_fields(self[0])[key])

    def _give_up(self) -> None:
        """Make the samples whole again."""
        for key, column in self._columns.items():
            for row, array in enumerate(column[: self._moved]):
                value = array if self._kinds[key] is np.ndarray else from_array(array, "torch")
                self[row] = _replaced(self[row], {key: value})
        self._columns, self.moving = {}, False


def _own_memory(value: Any) -> Array | None:
    """The contents of a large array or torch tensor, unless another object can reach them."""
    if weakref.getweakrefcount(value):
        return None
    if type(value) is np.ndarray:
        plain = value.nbytes >= _LARGE and value.dtype.isnative and is_numeric(value.dtype)
        return value if plain and _array_is_alone(value) else None
    torch = sys.modules.get("torch")
    if torch is not None and type(value) is torch.Tensor and value.is_cpu:
        with suppress(AttributeError, RuntimeError, TypeError):  # It is sparse, say.
            if value.nbytes >= _LARGE and _sharing(value) == _sharing(value.new_empty(1)):
                return np.asarray(value.numpy())
    return None


def _array_is_alone(array: Array) -> bool:
    if array.flags.owndata or isinstance(array.base, bytes):
        return True
    if type(array.base) is not np.ndarray or not array.base.flags.owndata:
        return False
    return sys.getrefcount(array.base) == _ALONE and not weakref.getweakrefcount(array.base)


def _sharing(tensor: Any) -> tuple[int, ...]:
    """What differs from a new tensor's if the storage is borrowed, or has other holders."""
    storage = tensor.untyped_storage()
    tensors = sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
    return storage.resizable(), tensors, sys.getrefcount(storage), weakref.getweakrefcount(storage)


def _fields(sample: Any) -> Fields:
    if type(sample) is dict:
        return sample
    return dict(enumerate(sample)) if type(sample) in (tuple, list) else {_WHOLE: sample}


def _replaced(sample: Any, changes: Fields) -> Any:
    fields = {**_fields(sample), **changes}
    if type(sample) is dict:
        return fields
    return type(sample)(fields.values()) if type(sample) in (tuple, list) else fields[_WHOLE]
