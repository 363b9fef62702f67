"""Batches in the forms that Paddle's dynamic and static graphs take."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle.profiler.timer import benchmark

from feedline._compat.base import Batches
from feedline._loader.epoch import BatchIterator
from feedline.paddle._rules import is_host, map_fields

Mode = Callable[[], AbstractContextManager[Any]]


class DynamicBatches(Batches):
    def __init__(self, batches: BatchIterator, loader: Any) -> None:
        super().__init__(batches, loader.batch_sampler)
        self._dataset = loader.dataset  # By this, Paddle's timer tells training from evaluation.

    def __next__(self) -> Any:
        timer = benchmark()
        timer.check_if_need_record(self)
        timer.before_reader()
        step = self._step()
        del self  # Or an exception's traceback would keep the workers alive.
        batch = step()
        timer.after_reader()
        return batch

    def _step(self) -> Any:
        return self._epoch.next


class StaticBatches(DynamicBatches):
    """A step holds one batch for each place, and a last step that can't be filled is dropped."""

    def __init__(self, batches: BatchIterator, loader: Any, mode: Mode) -> None:
        super().__init__(batches, loader)
        self._places, self._mode = loader.places, mode
        self._names = None if loader.return_list else [field.name for field in loader.feed_list]

    def _step(self) -> Any:
        return functools.partial(_static_step, self._epoch, self._places, self._names, self._mode)


def dynamic_mode() -> Any:
    return paddle.base.dygraph.guard(paddle.CPUPlace())


def _static_step(epoch: Any, places: list[Any], names: list[str] | None, mode: Mode) -> Any:
    with mode():  # Workers may be started, and tensors rebuilt.
        batches = [map_fields(paddle.Tensor.numpy, epoch.next(), paddle.Tensor) for _ in places]
    step = [_placed(batch, place, names) for batch, place in zip(batches, places, strict=True)]
    return step[0] if names is None and len(step) == 1 else step


def _placed(batch: Any, place: Any, names: list[str] | None) -> Any:
    fields = []

    def dense(array: np.ndarray[Any, Any]) -> Any:
        tensor = paddle.base.core.DenseTensor()
        tensor.set(array, paddle.CPUPlace())
        fields.append(tensor if is_host(place) else tensor._copy(place))
        return fields[-1]

    batch = map_fields(dense, batch)
    if names is None:
        return batch
    if len(fields) != len(names):
        raise ValueError(f"A batch has {len(fields)} arrays, but feed_list names {names}")
    return dict(zip(names, fields, strict=True))
