"""Datasets that change themselves. The frozen checkpoints are theirs, so leave them as they are."""

import random

import numpy as np

import feedline
from feedline.datasets import ConcatDataset, MixedDataset, Subset


class Pairs:
    """`set_epoch` shuffles features and labels together, in place."""

    def __init__(self):
        self.x, self.y, self.rng = np.arange(12), list(range(12)), np.random.default_rng()

    def set_epoch(self, epoch):
        order = self.rng.permutation(12)[np.random.permutation(12)]
        self.x[:], self.y[:] = self.x[order], [self.y[i] for i in order]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        assert self.x[index] == self.y[index]
        return self.y[index]


class Files:
    """A stream that shuffles in `set_epoch` and again in `__iter__`."""

    def __init__(self):
        self.files, self.rng = list(range(12)), random.Random()

    def set_epoch(self, epoch):
        random.shuffle(self.files)
        self.rng.shuffle(self.files)

    def __iter__(self):
        lane = feedline.get_worker_info()
        self.rng.shuffle(self.files)
        return iter(self.files[lane.id :: lane.num_workers])


class Reseeded(Files):
    def set_epoch(self, epoch):
        self.rng = random.Random(epoch)


class DividedInSetEpoch:
    def set_epoch(self, epoch):
        lane, files = feedline.get_worker_info(), random.sample(range(12), 12)
        self.files = files[lane.id :: lane.num_workers] if lane else files

    def __iter__(self):
        return iter(self.files)


class Jittered:
    """Holds generators in the places where they have always been found."""

    def __init__(self):
        self.steps = [{"rng": np.random.default_rng(1)}, random.Random(2)]
        self.legacy = np.random.RandomState(3)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        generators = self.steps[0]["rng"], self.steps[1], self.legacy
        return sum(int(1000 * each.random()) for each in generators)


class InPlaceSampler:
    def __init__(self):
        self.indices = list(range(12))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


LOADERS = {
    "pairs": lambda: feedline.DataLoader(Pairs(), 3, shuffle=True),
    "files": lambda: feedline.DataLoader(Files(), 3, lanes=2),
    "reseeded": lambda: feedline.DataLoader(Reseeded(), 3, steps_per_epoch=6),
    "divided": lambda: feedline.DataLoader(DividedInSetEpoch(), 3, lanes=2),
    "jittered": lambda: feedline.DataLoader(Jittered(), 3),
    "sampler": lambda: feedline.DataLoader(range(12), 3, sampler=InPlaceSampler()),
}


class Told:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.epoch


class Twins(Files):
    """Version 1 seeded these two apart, and called `set_epoch` again for each lap."""

    def __init__(self):
        self.files, self.first, self.rng = list(range(12)), random.Random(0), random.Random(0)


LOADERS["twins"] = lambda: feedline.DataLoader(Twins(), 5, steps_per_epoch=6)


def wrapped(weights=(1, 2)):
    """From version 3 on, a checkpoint also holds the fingerprints of the datasets inside."""
    inner = MixedDataset([range(4), Subset(range(20), [9, 7, 5, 11])], weights)
    return feedline.DataLoader(ConcatDataset([inner, range(30, 34)]), 3, shuffle=True)


LOADERS["wrapped"] = wrapped
