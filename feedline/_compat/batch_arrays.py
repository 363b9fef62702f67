"""Makes the batches of a framework's own sampler as arrays, with no Python for each index."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from feedline._random.permutation import Indices

# Gives a framework's own batch sampler's batches as arrays, each with a row per batch. For any
# other batch sampler it gives None, and then that sampler is iterated.
BatchArrays = Callable[[Any], Iterator[Indices] | None]


def cut(chunks: Iterable[Indices], size: int, drop_last: bool) -> Iterator[Indices]:
    """Cut chunks of indices into arrays of batches. A chunk is drawn only when a batch needs it."""
    rest: Indices = np.empty(0, np.int64)
    for chunk in chunks:
        indices = np.concatenate([rest, chunk]) if len(rest) else chunk
        if whole := len(indices) - len(indices) % size:
            yield indices[:whole].reshape(-1, size)
        rest = indices[whole:]
    if len(rest) and not drop_last:
        yield rest[None]


def counting(stop: int, step: int = 1 << 16) -> Iterator[Indices]:
    return (np.arange(at, min(at + step, stop), dtype=np.int64) for at in range(0, stop, step))


def all_at_once(sampler: Iterable[int]) -> Iterator[Indices]:
    """Read a whole sampler. It has to be one that makes all its draws before its first index."""
    yield np.fromiter(sampler, np.int64)
