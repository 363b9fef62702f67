"""Undoes a dataset's shuffling of its own lists, so that no epoch depends on those before it."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

import numpy as np

from feedline._attributes import reachable

_LONGEST_ARRAY = 1 << 24  # Longer ones hold samples, not their order.


class HeldOrders:
    """The order of each list, and each flat array of numbers or names, that a dataset holds."""

    def __init__(self, dataset: Any = None) -> None:
        self._saved = [(held, held.copy()) for _, held in reachable(dataset) if _has_order(held)]

    def forget_unchanged(self) -> None:
        self._saved = [pair for pair in self._saved if _is_shuffled(*pair)]

    def restore(self) -> None:
        """One that has gained or lost an item is left as it is."""
        for held, before in self._saved:
            if _is_shuffled(held, before):
                held[:] = before


def _has_order(value: Any) -> bool:
    if type(value) is np.ndarray:
        flat = value.ndim == 1 and len(value) <= _LONGEST_ARRAY
        return flat and value.dtype.kind in "iuUSO" and value.flags.writeable
    return type(value) is list and len(value) > 1


def _is_shuffled(now: Any, before: Any) -> bool:
    if len(now) != len(before):
        return False
    if isinstance(now, np.ndarray) and now.dtype != object:
        return not np.array_equal(now, before) and np.array_equal(np.sort(now), np.sort(before))
    return not all(map(operator.is_, now, before)) and _census(now) == _census(before)


def _census(items: Any) -> Counter[Any]:
    # Pickling for a fresh interpreter keeps the identity of everything but numbers.
    return Counter((item,) if type(item) in (int, float) else id(item) for item in items)
