"""Datasets and samplers that draw from every generator, and a seeded loop to run them in."""

import itertools
import random

import numpy as np
import torch
from torch.utils import data

from tests.drop_ins.cases import plain, seed_python_and_numpy


def seed_all(seed=0):
    seed_python_and_numpy(seed)
    torch.manual_seed(seed)


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def worker():
    info = data.get_worker_info()
    return [-1, 0, 0] if info is None else [info.id, info.num_workers, info.seed]


class Augmented(data.Dataset):
    def __init__(self, length=23, sample=int):
        self.length, self.sample, self.offset = length, sample, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index), draws(), worker(), self.offset


class Noisy(Augmented):
    def __getitem__(self, index):
        return index, torch.tensor(draws())


class Stream(data.IterableDataset):
    def __init__(self, length=23, sample=int, divides=True):
        self.rows, self.divides, self.offset = Augmented(length, sample), divides, 0

    def __iter__(self):
        number, count, _ = worker()
        mine = range(len(self.rows))
        if count and self.divides:
            mine = [i for i in mine if i * i % 7 % count == number]  # Uneven shares.
        return ((self.rows[i], self.offset) for i in mine)


class DrawsAtIter(data.Sampler):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(np.random.permutation(self.length).tolist())

    def __len__(self):
        return self.length


class DrawsLazily(DrawsAtIter):
    def __iter__(self):
        for _ in range(self.length):
            yield random.randrange(self.length)


def set_offset(number):
    data.get_worker_info().dataset.offset = number + random.randrange(100)


def epochs(loader, count=2, limit=None):
    """Each batch, with the trainer's draws beside it, and those that follow the epoch."""
    seen = []
    for _ in range(count):
        batches = iter(loader)
        seen.append(draws())
        seen += [(plain(batch), draws()) for batch in itertools.islice(batches, limit)]
        seen.append(draws())
    return seen
