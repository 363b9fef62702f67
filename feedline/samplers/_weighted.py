"""Sampling in proportion to weights."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline._batches.tensors import as_array, framework_of
from feedline._random.permutation import Indices, Lookup, uniform
from feedline._system.checks import integer
from feedline.samplers._base import BLOCK, IndexSampler
from feedline.samplers._keys import checksum


class WeightedRandomSampler(IndexSampler):
    """Yields random indices, each with a probability in proportion to its weight.

    Args:
        weights: One number for each sample. They must be finite and not negative, and need not sum
            to one. They are copied, which takes 8 bytes for each.
        num_samples: The number of indices in an epoch. None uses the number of weights or, without
            `replacement`, the number of those that aren't zero.
        replacement: Whether an index may be drawn more than once in an epoch.
        seed: The seed of the order. None uses the loader's seed, or a random one without a loader.

    Examples:
        This draws a rare class as often as a common one.

        >>> labels = np.array([0] * 900 + [1] * 100)
        >>> balanced = WeightedRandomSampler(1 / np.bincount(labels)[labels])
        >>> batch = next(iter(DataLoader(labels, batch_size=1000, sampler=balanced, seed=0)))
        >>> print(round(batch.mean(), 1))
        0.5
    """

    def __init__(
        self,
        weights: ArrayLike,
        num_samples: int | None = None,
        replacement: bool = True,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        if not isinstance(replacement, (bool, np.bool_)):
            raise TypeError(f"replacement must be True or False, not {replacement!r}")
        table = _checked_copy(weights)
        drawable = len(table) if replacement else int(np.count_nonzero(table))
        self.replacement = bool(replacement)
        self.num_samples = integer(
            "num_samples", drawable if num_samples is None else num_samples, 1
        )
        if not replacement and self.num_samples > drawable:
            raise ValueError(
                f"can't draw num_samples={num_samples} without replacement from "
                f"{drawable} non-zero weights"
            )
        self._checksum = checksum(table)
        table /= table.max()  # so that the sum can't overflow
        self._table = np.cumsum(table, out=table) if replacement else table

    def _size(self) -> int:
        return self.num_samples

    def _lookup(self, key: int, population: int) -> Lookup:
        if not self.replacement:
            return self._without_replacement(key).take
        running_total = self._table

        def lookup(positions: Indices) -> Indices:
            targets = uniform(key, positions) * running_total[-1]
            ascending = np.argsort(targets)  # neighbouring searches share their cache lines
            found = np.empty(len(targets), np.int64)
            found[ascending] = np.searchsorted(running_total, targets[ascending])
            return found

        return lookup

    def _without_replacement(self, key: int) -> Indices:
        """Give each index an exponential arrival time at its weight's rate. Return the earliest."""
        arrivals = np.empty_like(self._table)
        with np.errstate(divide="ignore"):
            for start in range(0, len(arrivals), BLOCK):
                weights = self._table[start : start + BLOCK]
                waits = -np.log(uniform(key, np.arange(start, start + len(weights))))
                # As logarithms, so that only a weight of zero never arrives.
                arrivals[start : start + BLOCK] = np.log(waits) - np.log(weights)
        if self.num_samples > len(arrivals) // 2:
            return np.argsort(arrivals)[: self.num_samples].astype(np.int64, copy=False)
        winners = np.argpartition(arrivals, self.num_samples - 1)[: self.num_samples]
        return winners[np.argsort(arrivals[winners])].astype(np.int64, copy=False)

    def _describe(self) -> dict[str, Any]:
        return {"order": "weighted", "replacement": self.replacement, "weights": self._checksum}


def _checked_copy(weights: Any) -> NDArray[np.float64]:
    try:
        table = np.array(as_array(weights) if framework_of(weights) else weights, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"weights must be a sequence of numbers: {error}") from None
    if table.ndim != 1 or not len(table):
        raise ValueError(f"weights must be flat and not empty, but have shape {table.shape}")
    if not (table.min() >= 0 and table.max() < np.inf):
        bad = int(np.argmin(np.isfinite(table) & (table >= 0)))
        raise ValueError(f"weights must be finite and not negative; weights[{bad}] is {table[bad]}")
    if not table.any():
        raise ValueError("weights are all zero")
    return table
