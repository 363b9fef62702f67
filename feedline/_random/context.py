"""What a dataset can ask about the batch that it is loading."""

from __future__ import annotations

import os
import random
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class WorkerInfo:
    """The worker that is reading a dataset, or the lane if the dataset is a stream."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


class _Current(threading.local):
    info: WorkerInfo | None = None
    entropy: int | None = None
    generator: np.random.Generator | None = None
    was_asked = False  # `get_worker_info` sets this, so that the loader can tell that it ran.


current = _Current()


def get_worker_info() -> WorkerInfo | None:
    """Tell a dataset which worker is reading it, or tell a stream which lane it is.

    A stream always sees its lane and the number of lanes, even with `num_workers=0`, so it can use
    them to yield only its share. A map-style dataset sees the worker, and the number of workers
    may change while the loop runs. Its samples should therefore not depend on the result.

    Returns:
        None outside a worker or a lane. Otherwise an object with four attributes. `id` is the
            number of this worker or lane, counted from 0, and `num_workers` is how many there are.
            `seed` is its own seed, and `dataset` is its copy of the dataset.

    Examples:
        >>> class Files:
        ...     def __iter__(self):
        ...         lane = feedline.get_worker_info()
        ...         yield from ["a", "b", "c", "d"][lane.id :: lane.num_workers]
        >>> list(feedline.DataLoader(Files(), batch_size=2, lanes=2))
        [['a', 'c'], ['b', 'd']]
    """
    current.was_asked = True
    return current.info


def rng() -> np.random.Generator:
    """Return a NumPy random generator that belongs to the batch which is being loaded.

    Call it in a dataset, a transform or a `collate_fn`, each time that you need random numbers.
    They depend only on the loader's seed, the epoch, the rank and the batch's position. Unlike the
    global generators, this one is also reproducible when the workers are threads. Outside a
    loader, the operating system seeds it.

    Examples:
        >>> class Noise:
        ...     thread_safe = True
        ...     def __len__(self):
        ...         return 4
        ...     def __getitem__(self, index):
        ...         return feedline.rng().normal()
        >>> def load(workers):
        ...     loader = feedline.DataLoader(Noise(), batch_size=2, seed=0, num_workers=workers)
        ...     return [batch.tolist() for batch in loader]
        >>> load(0) == load(2)
        True
    """
    if current.generator is None:
        current.generator = np.random.default_rng(current.entropy)
    return current.generator


def uniform(low: float, high: float) -> float:
    """Draw from the current batch's generator, or from `random` outside our loaders.

    torch's and Paddle's own loaders seed `random` in each worker, from the script's seed.
    """
    draw = random.random if current.entropy is None else rng().random
    return low + (high - low) * draw()


def _after_fork_in_child() -> None:
    """Otherwise the workers of another loader would all repeat the parent's next numbers."""
    if current.entropy is None:
        current.generator = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
