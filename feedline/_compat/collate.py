"""Gives what a framework's default collate function gives, with one copy fewer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline._batches.collate import Allocate, Collator, stack_alike
from feedline._batches.tensors import is_numeric


class StockCollator(Collator):
    """Stacks values of one type and shape straight into shared memory, as NumPy arrays.

    It leaves everything else to `stock`, which also raises the framework's own errors.
    """

    def __init__(self, stock: Callable[[Any], Any], *tensors: type) -> None:
        super().__init__()
        self._stock = stock
        self._stackable = {float, bool, *tensors}

    def _into(self, samples: Any, allocate: Allocate, keys: Sequence[Any] | None) -> Any:
        return self._collate(samples, allocate) if type(samples) is list else self._stock(samples)

    def _collate(self, values: Sequence[Any], allocate: Allocate) -> Any:
        kinds = set(map(type, values))
        if memoryview in kinds:
            values = [views_as_bytes(value) for value in values]
        elif len(kinds) == 1:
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


def views_as_bytes(value: Any) -> Any:
    """Copy the files of an undecoded tar sample. The frameworks would take them for sequences."""
    kind = type(value)
    if kind is dict:
        return {key: views_as_bytes(item) for key, item in value.items()}
    if kind is tuple or kind is list:
        return kind(map(views_as_bytes, value))
    return bytes(value) if kind is memoryview and value.readonly and value.format == "B" else value
