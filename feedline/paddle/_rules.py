"""Paddle's ways of sampling, seeding and collating, in the engine's terms."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import io
from paddle.io.dataloader.collate import default_collate_fn

from feedline._batches.tensors import paddle_tensor
from feedline._compat.collate import StockCollator
from feedline._compat.plan import all_at_once, counting, cut
from feedline._compat.rules import seed_python_and_numpy
from feedline._devices.converters import Converter
from feedline._random.permutation import Indices


def draw_seed() -> int:
    return int(np.random.randint(0, sys.maxsize, dtype=np.int64))


def seed_worker(base: int, worker: int) -> int:
    seed_python_and_numpy(base, worker)
    paddle.seed(base + worker)
    return base


def use_the_trainers_place(_: int) -> None:
    """The current device is per thread, and a new thread would otherwise open the first GPU."""
    framework = paddle.base.framework
    framework._set_expected_place(framework._current_expected_place())


def is_host(place: Any) -> bool:
    """In a static graph the default place is undefined, and left to the executor."""
    return bool(place.is_cpu_place() or place._equals(paddle.base.core.Place()))


def shortcut(batch_sampler: Any) -> Iterator[Indices] | None:
    """What Paddle's own samplers would yield, as arrays."""
    if type(batch_sampler) is not io.BatchSampler:
        return None
    sampler = batch_sampler.sampler
    if type(sampler) is io.SequenceSampler:
        chunks = counting(len(sampler))
    elif type(sampler) is io.RandomSampler and not sampler.generator:
        chunks = all_at_once(sampler)
    else:
        return None
    size = batch_sampler.batch_size * getattr(batch_sampler, "_acc_steps", 1)
    return cut(chunks, size, batch_sampler.drop_last)


def collation(collate_fn: Any, batched: bool) -> Callable[[Any], Any] | None:
    is_stock = batched and collate_fn in (None, default_collate_fn)
    return StockCollator(default_collate_fn) if is_stock else collate_fn


class AsTensors(Converter):
    def begin(self, batch: Any) -> Any:
        return map_fields(self._wrap, batch, (np.ndarray, paddle.Tensor))

    def _wrap(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array.detach()  # Paddle's reader passes on a tensor's data, and nothing else.
        return paddle_tensor(array)


def map_fields(function: Callable[[Any], Any], batch: Any, kind: Any = np.ndarray) -> Any:
    """Apply `function` to the values of that kind. Paddle's containers are lists and dicts."""
    if isinstance(batch, kind):
        return function(batch)
    if type(batch) is list or (isinstance(batch, Sequence) and not isinstance(batch, (str, bytes))):
        return [map_fields(function, field, kind) for field in batch]
    if isinstance(batch, Mapping):
        return {key: map_fields(function, field, kind) for key, field in batch.items()}
    return batch
