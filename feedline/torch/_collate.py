"""Gives the batches that torch's collate functions would give."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from feedline._batches.padding import PadCollate
from feedline._batches.tensors import from_array
from feedline._compat.collate import StockCollator, views_as_bytes
from feedline._devices.converters import Converter
from feedline._system.libraries.torch import has_default_collate_rules

Collate = Callable[[Any], Any]


def is_default(collate_fn: Collate) -> bool:
    """Whether it is torch's default, with no rule added or replaced."""
    return collate_fn is data.default_collate and has_default_collate_rules()


def collation(collate_fn: Collate) -> tuple[Collate, Converter]:
    """Return the function that workers collate with, and the converter for its batches."""
    if is_default(collate_fn):
        return StockCollator(collate_fn, torch.Tensor), Converter(_batch_as_tensors)
    if collate_fn is data.default_collate or collate_fn is data.default_convert:
        return functools.partial(_without_views, collate_fn), Converter()
    if isinstance(collate_fn, PadCollate):  # No converter makes its arrays into tensors here.
        collate_fn = collate_fn._keeping_tensors()
    return collate_fn, Converter()


def _without_views(collate_fn: Collate, samples: Any) -> Any:
    return collate_fn(views_as_bytes(samples))


def _batch_as_tensors(batch: Any) -> Any:
    # A tuple at the top holds columns that were gathered whole.
    return _as_tensors(list(batch) if type(batch) is tuple else batch)


def _as_tensors(value: Any) -> Any:
    """Only the containers that `StockCollator` makes can hold its arrays."""
    kind = type(value)
    if kind is np.ndarray:
        return from_array(value, "torch")
    if kind is list:
        return [_as_tensors(item) for item in value]
    if kind is dict:
        return {key: _as_tensors(item) for key, item in value.items()}
    return value
