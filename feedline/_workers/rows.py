"""Collates large arrays while a batch is still being read."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline._collate import Allocate
from feedline._tensors import from_array, is_numeric

Array = np.ndarray[Any, Any]
Fields = dict[Any, Any]

_LARGE = 128 << 10  # bytes


class Rows(list[Any]):
    """A batch's samples, whose large fields go into the batch as they come, and leave a zero.

    So a worker holds one sample rather than a batch of them, and copies it while it is in cache.
    The result is what the collator would make, and anything irregular is left to it.
    """

    def __init__(self, samples: list[Any], large: Fields, count: int, allocate: Allocate) -> None:
        super().__init__(samples)
        self._count, self._allocate, self._moved = count, allocate, 0
        self._kinds = {key: type(_fields(samples[0])[key]) for key in large}
        self._columns = {key: allocate((count, *a.shape), a.dtype) for key, a in large.items()}

    @classmethod
    def if_large(cls, samples: list[Any], count: int, allocate: Allocate) -> list[Any]:
        """The first two samples of `count`, as `Rows` if that is worth it."""
        first, second = map(_fields, samples)
        large = {}
        for key, value in first.items():
            if (array := _large(value)) is None or (other := _large(second.get(key))) is None:
                continue
            # A reused buffer has to give the same batch here as when all is read first.
            if array.shape == other.shape and not np.may_share_memory(array, other):
                large[key] = array
        with suppress(MemoryError, OSError):  # The collator will meet it too, and report it.
            return cls(samples, large, count, allocate) if large else samples
        return samples

    def move(self) -> None:
        """Deal with the samples appended since the last call."""
        while self._columns and (row := self._moved) < len(self):
            fields = _fields(self[row])
            for key, column in self._columns.items():
                value = fields.get(key)
                array = _large(value) if type(value) is self._kinds[key] else None
                if array is None or (array.shape, array.dtype) != (column.shape[1:], column.dtype):
                    self._give_up()
                    return
                column[row] = array
            self[row] = _replaced(self[row], dict.fromkeys(self._columns, 0))
            self._moved += 1

    def collate(self, collator: Any, keys: Sequence[Any]) -> Any:
        if len(self) < self._count:  # Some were skipped.
            self._give_up()
        batch = collator._into(list(self), self._allocate, keys)
        return _replaced(batch, self._columns) if self._columns else batch

    def _give_up(self) -> None:
        """Make the samples whole again."""
        for key, column in self._columns.items():
            for row, array in enumerate(column[: self._moved]):
                value = array if self._kinds[key] is np.ndarray else from_array(array, "torch")
                self[row] = _replaced(self[row], {key: value})
        self._columns = {}


def _large(value: Any) -> Array | None:
    """A plain array or torch tensor that is worth moving."""
    torch = sys.modules.get("torch")
    if torch is not None and type(value) is torch.Tensor and value.is_cpu:
        with suppress(TypeError, RuntimeError):  # It is sparse, say, or needs a gradient.
            value = value.numpy()
    if type(value) is np.ndarray and value.nbytes >= _LARGE:
        return value if value.dtype.isnative and is_numeric(value.dtype) else None
    return None


def _fields(sample: Any) -> Fields:
    if type(sample) is dict:
        return sample
    return dict(enumerate(sample)) if type(sample) in (tuple, list) else {...: sample}


def _replaced(sample: Any, changes: Fields) -> Any:
    fields = {**_fields(sample), **changes}
    if type(sample) is dict:
        return fields
    return type(sample)(fields.values()) if type(sample) in (tuple, list) else fields[...]
