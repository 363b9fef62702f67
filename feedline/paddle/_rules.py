"""How Paddle's loader seeds its workers and draws its order."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import io

from feedline._compat.batch_arrays import all_at_once, counting, cut
from feedline._compat.plan import StockPlan
from feedline._compat.rules import StockRules, seed_python_and_numpy
from feedline._random.permutation import Indices


class PaddleRules(StockRules):
    def __init__(self, loader: Any, plan: StockPlan | None, round_robin: bool) -> None:
        self._has_workers = bool(loader.num_workers)
        keeps_seed = self._has_workers and loader._persistent_workers
        super().__init__(loader.dataset, plan, round_robin, keeps_seed)

    def draw_seed(self) -> int | None:
        return int(np.random.randint(0, sys.maxsize, dtype=np.int64)) if self._has_workers else None

    @staticmethod
    def seed_worker(base: int, worker: int) -> int:
        seed_python_and_numpy(base, worker)
        paddle.seed(base + worker)
        return base


def batch_arrays(batch_sampler: Any) -> Iterator[Indices] | None:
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
