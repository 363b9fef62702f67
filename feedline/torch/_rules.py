"""How torch's loader seeds its workers and draws its order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from feedline._compat.batch_arrays import all_at_once, counting, cut
from feedline._compat.plan import StockPlan
from feedline._compat.rules import StockRules, seed_python_and_numpy
from feedline._loader.checkpoint import Position
from feedline._loader.rules import SeedWorker
from feedline._random.permutation import Indices
from feedline._system.libraries.torch import dataloader_helper


class TorchRules(StockRules):
    def __init__(self, loader: Any, plan: StockPlan | None, round_robin: bool) -> None:
        super().__init__(loader.dataset, plan, round_robin, loader.persistent_workers)
        self.generator, self._has_workers = loader.generator, bool(loader.num_workers)

    def begin_epoch(self, position: Position, is_loaded: bool) -> tuple[int, SeedWorker | None]:
        if isinstance(self.dataset, data.IterDataPipe):
            self._shuffle_datapipe()
        if not self._has_workers and is_datapipe(self.dataset):
            ranks = dataloader_helper("_get_distributed_settings")()
            data.graph_settings.apply_sharding(self.dataset, *ranks)
        return super().begin_epoch(position, is_loaded)

    def draw_seed(self) -> int:
        seed = _draw(self.generator)
        if self._has_workers:  # torch starts its sampler again once its workers are up.
            if self.plan is not None:
                self.plan.rewind()
            if isinstance(self.dataset, data.IterDataPipe):
                _draw(self.generator)
        return seed

    @staticmethod
    def seed_worker(base: int, worker: int) -> int:
        seed_python_and_numpy(base, worker)
        torch.manual_seed(base + worker)
        return base + worker

    def initial_seed(self) -> int:
        return int((self.generator or torch.default_generator).initial_seed())

    def _shuffle_datapipe(self) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        group = torch.distributed.new_group(backend="gloo") if distributed else None
        seed = dataloader_helper("_share_dist_seed")(self.generator, group)
        data.graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))


def is_datapipe(dataset: Any) -> bool:
    return isinstance(dataset, (data.IterDataPipe, data.MapDataPipe))


def batch_arrays(batch_sampler: Any) -> Iterator[Indices] | None:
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
        generator = torch.Generator().manual_seed(_draw(None))
    laps, rest = divmod(sampler.num_samples, population)
    for _ in range(laps):
        yield torch.randperm(population, generator=generator).numpy(force=True)
    if rest or sampler.generator is not None:  # torch draws this one even to use none of it.
        yield torch.randperm(population, generator=generator).numpy(force=True)[:rest]


def _draw(generator: Any) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))
