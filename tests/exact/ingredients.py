"""What the differential test makes datasets from. Fresh interpreters import it, so it is light."""

import random

import numpy as np

import feedline
from feedline.datasets import Subset

BATCH = 4


class Rows:
    """A sample is an array of its feature, its label, and two draws that must be equal."""

    def __init__(self, length):
        self.x, self.y = np.arange(length), list(range(length))

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return np.array([self.x[index], self.y[index], 0, 0])


class ShuffledInPlace(Rows):
    def set_epoch(self, epoch):
        order = np.random.default_rng(epoch).permutation(len(self))
        self.x[:], self.y[:] = self.x[order], [self.y[i] for i in order]


class Guarded(ShuffledInPlace):
    epoch = None

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            self.epoch = epoch
            super().set_epoch(epoch)


class ReadInBatches(Rows):
    def __getitems__(self, indices):
        return [Rows.__getitem__(self, index) for index in indices]


class Negated(ReadInBatches):
    def __getitem__(self, index):
        return -super().__getitem__(index)


class Shortened(Subset):
    def __len__(self):
        return len(self.indices) - 2


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "inner"), name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index] + [100, 100, 0, 0]


class Twins(Forwarding):
    def __init__(self, inner, make):
        super().__init__(inner)
        self.first, self.others = make(5), {"deep": (make(5),)}

    def __getitem__(self, index):
        draws = [int(1e9 * each.random()) for each in (self.first, self.others["deep"][0])]
        return np.array([*self.inner[index][:2], *draws])


class Streamed:
    """Shuffles in place and divides the result, reading each sample through one buffer."""

    def __init__(self, inner):
        self.inner, self.order, self.rng = inner, [], random.Random(0)
        self.buffer = np.zeros(200_000, np.int64)
        self.row = self.buffer[8:12]

    def set_epoch(self, epoch):
        tell(self.inner, epoch)

    def __iter__(self):
        lane = feedline.get_worker_info()
        self.order += range(len(self.order), len(self.inner))
        self.rng.shuffle(self.order)
        for index in self.order[lane.id :: lane.num_workers] if lane else self.order:
            self.buffer[8:12] = self.inner[index]
            yield self.row.copy()


class OneBuffer:
    def __init__(self):
        self.buffer = np.zeros((BATCH, 4), np.int64)

    def __call__(self, samples):
        return np.stack(samples, out=self.buffer[: len(samples)])


def tell(dataset, epoch):
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
