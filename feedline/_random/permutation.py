"""Random numbers and permutations that are pure functions of a key and a position.

Nothing here rests on a NumPy random stream, so an order is the same in every NumPy version, and
any position is reached at once. Checkpoints depend on these exact values.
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

_SORTED_UP_TO = 1 << 14  # a Feistel network is measurably uneven on tiny domains; sorting isn't
_ROUNDS = 6
_TABULATED_UP_TO = 1 << 14  # rows of the grid; beyond that its shifts are computed on each use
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
    """A random permutation of range(size) that takes next to no memory."""
    return shuffled(key, size).take if size <= _SORTED_UP_TO else _Feistel(key, size)


def identity(positions: Indices) -> Indices:
    return positions


class _Feistel:
    """Lays the positions on a near-square grid, then shifts its rows and columns in turn."""

    def __init__(self, key: int, size: int) -> None:
        self._size = size
        self._rows = math.isqrt(size - 1) + 1
        self._columns = -(-size // self._rows)
        self._shifts: list[Lookup] = []
        for number, round_key in enumerate(hashes(key, np.arange(_ROUNDS)).tolist()):
            span = np.uint64(self._columns if number % 2 else self._rows)
            shifts: Lookup = partial(_shifts, round_key, span)
            if self._rows <= _TABULATED_UP_TO:
                shifts = shifts(np.arange(self._rows)).take
            self._shifts.append(shifts)

    def __call__(self, positions: Indices) -> Indices:
        values = self._encrypt(positions)
        # The grid has a few spare cells. Following their cycles back into range keeps a bijection.
        outside = np.flatnonzero(values >= self._size)
        if len(outside):
            values[outside] = self(values[outside])
        return values

    def _encrypt(self, positions: Indices) -> Indices:
        span, other_span = np.uint64(self._rows), np.uint64(self._columns)
        cells = positions.astype(np.uint64)
        half = cells // other_span
        other = cells - half * other_span
        for shifts in self._shifts:
            half += shifts(other.view(np.int64))
            half = np.minimum(half, half - span)  # modulo without a division: the rest underflow
            half, other, span, other_span = other, half, other_span, span
        return (half * other_span + other).view(np.int64)


def _shifts(key: int, span: np.uint64, lines: Indices) -> NDArray[Any]:
    return (hashes(key, lines) >> 32) * span >> 32
