"""A framework's default collate, with the usual cases written once, straight into the slot."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline._batches.collate import Allocate, Collator, stack_alike
from feedline._batches.tensors import is_numeric


class StockCollator(Collator):
    """Stacks into NumPy arrays what is plainly alike. All else, errors too, is left to `stock`."""

    def __init__(self, stock: Callable[[Any], Any], *tensors: type) -> None:
        super().__init__()
        self._stock = stock
        self._stackable = {float, bool, *tensors}

    def _into(self, samples: Any, allocate: Allocate, keys: Sequence[Any] | None) -> Any:
        return self._collate(samples, allocate) if type(samples) is list else self._stock(samples)

    def _collate(self, values: Sequence[Any], allocate: Allocate) -> Any:
        if len(set(map(type, values))) == 1:
            first = values[0]
            kind = type(first)
            if kind is dict:
                return {key: self._collate([v[key] for v in values], allocate) for key in first}
            if kind is tuple or kind is list:
                if len(set(map(len, values))) == 1:
                    return [self._collate(column, allocate) for column in zip(*values, strict=True)]
            elif kind is int:
                with suppress(OverflowError):
                    return np.array(values, np.int64)
            elif kind in self._stackable or (
                (kind is np.ndarray or isinstance(first, np.generic)) and is_numeric(first.dtype)
            ):
                with suppress(TypeError):
                    if (batch := stack_alike(values, allocate)) is not None:
                        return batch
        return self._stock(values)
