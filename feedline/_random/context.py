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
    """Return `.id`, `.num_workers`, `.seed` and `.dataset`, or None outside a worker.

    A stream always sees its lane and the number of lanes, whichever worker hosts them.
    """
    current.was_asked = True
    return current.info


def rng() -> np.random.Generator:
    """Return the current batch's own generator, which is reproducible under threads too.

    Outside a loader it is seeded by the operating system.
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
