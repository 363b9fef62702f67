"""torch's ways of sampling, seeding and collating, in the engine's terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils import collate

from feedline._batches.tensors import from_array
from feedline._compat.collate import StockCollator
from feedline._compat.plan import all_at_once, counting, cut
from feedline._compat.rules import seed_python_and_numpy
from feedline._devices.converters import Converter
from feedline._random.permutation import Indices


def draw_seed(generator: Any) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def seed_worker(base: int, worker: int) -> int:
    seed_python_and_numpy(base, worker)
    torch.manual_seed(base + worker)
    return base + worker


def shortcut(batch_sampler: Any) -> Iterator[Indices] | None:
    """What torch's own samplers would yield, from the same draws, with no Python per index."""
    if type(batch_sampler) is not data.BatchSampler:
        return None
    sampler = batch_sampler.sampler
    if type(sampler) is data.SequentialSampler:
        chunks = counting(len(sampler))
    elif type(sampler) is data.RandomSampler and not sampler.replacement:
        chunks = _permutations(sampler)
    elif type(sampler) in (data.DistributedSampler, data.WeightedRandomSampler):
        chunks = all_at_once(sampler)
    else:
        return None
    return cut(chunks, batch_sampler.batch_size, batch_sampler.drop_last)


def _permutations(sampler: Any) -> Iterator[Indices]:
    population, generator = len(sampler.data_source), sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(draw_seed(None))
    laps, rest = divmod(sampler.num_samples, population)
    for _ in range(laps):
        yield torch.randperm(population, generator=generator).numpy(force=True)
    if rest or sampler.generator is not None:  # torch draws this one even to use none of it.
        yield torch.randperm(population, generator=generator).numpy(force=True)[:rest]


def is_stock(collate_fn: Any) -> bool:
    """Whether it is torch's default, with no rule added or replaced."""
    stock = {
        torch.Tensor: collate.collate_tensor_fn,
        np.ndarray: collate.collate_numpy_array_fn,
        (np.bool_, np.number, np.object_): collate.collate_numpy_scalar_fn,
        float: collate.collate_float_fn,
        int: collate.collate_int_fn,
        str: collate.collate_str_fn,
        bytes: collate.collate_str_fn,
    }
    rules = collate.default_collate_fn_map.items()
    return collate_fn is collate.default_collate and rules <= stock.items()


def collation(collate_fn: Callable[[Any], Any]) -> tuple[Callable[[Any], Any], Converter]:
    """The function to collate with, and the handover that completes its batches."""
    if is_stock(collate_fn):
        return StockCollator(collate_fn, torch.Tensor), _AsTensors()
    return collate_fn, Converter()


class _AsTensors(Converter):
    def begin(self, batch: Any) -> Any:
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
