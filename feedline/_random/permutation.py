"""Random numbers and permutations that are pure functions of a key and a position.

Nothing here uses NumPy's generators, so an order is the same in every NumPy version, and any
position can be computed directly. Checkpoints depend on these exact values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Lookup = Callable[[Indices], NDArray[Any]]

_SORTED_UP_TO = 1 << 14  # A Feistel network is measurably uneven on small sizes, so we sort those.
_ROUNDS = 6
_TABULATED_UP_TO = 1 << 14  # A grid with more rows computes its shifts on each use.
_GAMMA, _MIX_1, _MIX_2 = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64
)


def hashes(key: int, positions: NDArray[Any]) -> NDArray[np.uint64]:
    """SplitMix64's outputs at `positions`. Distinct positions never collide."""
    x: NDArray[np.uint64] = positions.astype(np.uint64)
    x *= _GAMMA
    x += np.uint64(key)
    x ^= x >> 30
    x *= _MIX_1
    x ^= x >> 27
    x *= _MIX_2
    x ^= x >> 31
    return x


def uniform(key: int, positions: Indices) -> NDArray[np.float64]:
    """Floats strictly between 0 and 1."""
    return ((hashes(key, positions) >> 12).astype(np.float64) + 0.5) * 2.0**-52


def shuffled(key: int, size: int) -> Indices:
    """A whole, uniformly random permutation of range(size)."""
    return np.argsort(hashes(key, np.arange(size))).astype(np.int64, copy=False)


def permutation(key: int, size: int) -> Lookup:
    """Return a random permutation of range(size) that takes next to no memory.

    It is a Feistel network, which lays the positions on a nearly square grid and then shifts the
    grid's rows and columns in turn.
    """
    if size <= _SORTED_UP_TO:
        return shuffled(key, size).take
    rows = math.isqrt(size - 1) + 1
    spans = np.uint64(rows), np.uint64(-(-size // rows))
    rounds: list[Lookup] = []
    for number, round_key in enumerate(hashes(key, np.arange(_ROUNDS)).tolist()):
        shifts = partial(_shifts, round_key, spans[number % 2])
        rounds.append(shifts(np.arange(rows)).take if rows <= _TABULATED_UP_TO else shifts)
    return partial(_feistel, size, spans, rounds)


def identity(positions: Indices) -> Indices:
    return positions


def _feistel(
    size: int, spans: tuple[Any, Any], rounds: list[Lookup], positions: Indices
) -> Indices:
    span, other_span = spans
    cells = positions.astype(np.uint64)
    half = cells // other_span
    other = cells - half * other_span
    for shifts in rounds:
        half += shifts(other.view(np.int64))
        half = np.minimum(half, half - span)  # This is `half % span`: smaller values wrap around.
        half, other, span, other_span = other, half, other_span, span
    values: Indices = (half * other_span + other).view(np.int64)
    # The grid has a few spare cells. Permuting those again until they are in range loses none.
    if len(outside := np.flatnonzero(values >= size)):
        values[outside] = _feistel(size, spans, rounds, values[outside])
    return values


def _shifts(key: int, span: np.uint64, lines: Indices) -> NDArray[Any]:
    return (hashes(key, lines) >> 32) * span >> 32
