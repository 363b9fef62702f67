"""Gives the batches that Paddle's loader would give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.io.dataloader.collate import default_collate_fn

from feedline._compat.collate import StockCollator, views_as_bytes
from feedline._system.libraries.paddle import paddle_tensor


def collation(collate_fn: Any, batched: bool) -> Callable[[Any], Any] | None:
    is_default = batched and collate_fn in (None, default_collate_fn)
    return StockCollator(default_collate_fn) if is_default else collate_fn


def as_tensors(batch: Any) -> Any:
    return map_fields(_as_tensor, batch, (np.ndarray, paddle.Tensor))


def _as_tensor(array: Any) -> Any:
    # Paddle's reader passes on a tensor's data, and nothing else.
    return paddle_tensor(array) if isinstance(array, np.ndarray) else array.detach()


def map_fields(function: Callable[[Any], Any], batch: Any, kind: Any = np.ndarray) -> Any:
    """Apply `function` to the values of that kind. Paddle's containers are lists and dicts."""
    if isinstance(batch, kind):
        return function(batch)
    batch = views_as_bytes(batch) if type(batch) is memoryview else batch
    if type(batch) is list or (isinstance(batch, Sequence) and not isinstance(batch, (str, bytes))):
        return [map_fields(function, field, kind) for field in batch]
    if isinstance(batch, Mapping):
        return {key: map_fields(function, field, kind) for key, field in batch.items()}
    return batch
