"""Batches in the forms that Paddle's dynamic and static graphs take."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle.profiler.timer import benchmark

from feedline._loader.epoch import BatchIterator, Epoch
from feedline._system.libraries.paddle import dense_tensor
from feedline.paddle._collate import map_fields

Mode = Callable[[], AbstractContextManager[Any]]


class DynamicBatches(BatchIterator):
    """Reports each wait to Paddle's profiler."""

    def __init__(self, loader: Any, epoch: Epoch, length: Callable[[], int]) -> None:
        super().__init__(epoch, length)
        self._dataset = loader.dataset  # By this, Paddle's timer tells training from evaluation.

    def __next__(self) -> Any:
        timer, step = benchmark(), self._next
        timer.check_if_need_record(self)
        timer.before_reader()
        del self  # Otherwise an exception's traceback would keep the workers alive.
        batch = step()
        timer.after_reader()
        return batch


class StaticBatches(DynamicBatches):
    """A step holds one batch for each place, and a last step that can't be filled is dropped."""

    def __init__(self, loader: Any, mode: Mode, epoch: Epoch, length: Callable[[], int]) -> None:
        super().__init__(loader, epoch, length)
        names = None if loader.return_list else [field.name for field in loader.feed_list]
        self._next = functools.partial(_static_step, epoch, loader.places, names, mode)


def _static_step(epoch: Epoch, places: list[Any], names: list[str] | None, mode: Mode) -> Any:
    with mode():  # Workers may be started, and tensors rebuilt.
        batches = [map_fields(paddle.Tensor.numpy, epoch.next(), paddle.Tensor) for _ in places]
    step = [_placed(batch, place, names) for batch, place in zip(batches, places, strict=True)]
    return step[0] if names is None and len(step) == 1 else step


def _placed(batch: Any, place: Any, names: list[str] | None) -> Any:
    fields = []

    def dense(array: np.ndarray[Any, Any]) -> Any:
        fields.append(dense_tensor(array, place))
        return fields[-1]

    batch = map_fields(dense, batch)
    if names is None:
        return batch
    if len(fields) != len(names):
        raise ValueError(f"A batch has {len(fields)} arrays, but feed_list names {names}")
    return dict(zip(names, fields, strict=True))
