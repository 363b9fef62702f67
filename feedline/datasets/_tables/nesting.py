"""Arranges a column's flat values into the lists that they came from: dense, padded or ragged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline._batches.collate import Allocate
from feedline._random.permutation import Indices

Array = np.ndarray[Any, Any]


class NullError(ValueError):
    """A null would have to go into an array, and the user hasn't said what it becomes."""


@dataclass(frozen=True)
class Rule:
    """What the user has said about one column."""

    lists: str = "auto"
    pad: Any = 0
    mask: bool = False
    fill: Any = None

    @property
    def replaces_nulls(self) -> bool:
        """Otherwise a null is None in a Python list, and an error in an array."""
        return self.mask or self.fill is not None

    def allow_nulls(self, path: str) -> None:
        """Call this before a null goes into an array."""
        if not self.replaces_nulls:
            raise NullError(
                f"Column {path!r} has nulls, which an array can't hold. Say what they become, "
                "with mask_nulls= or fill_nulls="
            )

    def stand_in(self, dtype: np.dtype[Any], path: str) -> Any:
        """The value that takes the place of a null."""
        if self.fill is not None and (value := _exactly(self.fill, dtype)) is not None:
            return value
        if not self.mask:
            raise self.misfit(dtype, path)
        return np.array("NaT" if dtype.kind in "mM" else 0, dtype)

    def padding(self, dtype: np.dtype[Any], path: str) -> Any:
        if (value := _exactly(self.pad, dtype)) is None:
            raise ValueError(f"pad_value {self.pad!r} doesn't fit column {path!r}, of {dtype}")
        return value

    def misfit(self, kind: Any, path: str) -> ValueError:
        return ValueError(
            f"Column {path!r} has nulls, and fill_nulls={self.fill!r} doesn't fit its type, "
            f"{kind}. Pass fill_nulls as a dict with a value for each column"
        )


def _exactly(value: Any, dtype: np.dtype[Any]) -> Array | None:
    """The value in this dtype, unless that would change it."""
    if np.ndim(value) or (isinstance(value, (str, bytes)) and dtype.kind in "biufc"):
        return None
    try:
        with np.errstate(all="raise"):
            cast = np.array(value, dtype)
    except (TypeError, ValueError, ArithmeticError):
        return None
    return None if dtype.kind in "biu" and cast.item() != value else cast


class Level(NamedTuple):
    """One depth of lists."""

    lengths: Indices  # 0 for a null
    valid: Array | None  # None if there is no null
    size: int | None  # if the type fixes it

    def width(self) -> int:
        return int(self.lengths.max(initial=0)) if self.size is None else self.size

    def is_even(self) -> bool:
        lengths = self.lengths if self.valid is None else self.lengths[self.valid]
        return bool((lengths == self.width()).all())


def is_dense(levels: Sequence[Level], rule: Rule, path: str) -> bool:
    if rule.lists == "pad" or all(level.size is not None for level in levels):
        return True
    uneven = next((level for level in levels if not level.is_even()), None)
    if uneven is not None and rule.lists == "dense":
        raise ValueError(
            f"Column {path!r} can't be dense: it has lists of {uneven.lengths.min()} and of "
            f'{uneven.width()} items. Use lists="pad" or "ragged"'
        )
    return uneven is None and rule.lists != "ragged"


def dense(values: Array, levels: Sequence[Level], gap: Any, allocate: Allocate) -> Array:
    """Put the values into one array. `gap()` gives the value for the places left empty."""
    rows = len(levels[0].lengths) if levels else len(values)
    shape = (rows, *(level.width() for level in levels))
    out = allocate(shape, values.dtype)
    if len(values) == math.prod(shape):
        out.reshape(-1)[:] = values
        return out
    places = np.arange(rows)
    for level, width in zip(levels, shape[1:], strict=True):
        starts = np.cumsum(level.lengths) - level.lengths
        places = np.repeat(places * width - starts, level.lengths)
        places += np.arange(len(places))
    out[...] = gap()
    out.reshape(-1)[places] = values
    return out


def ragged(values: Any, levels: Sequence[Level], rule: Rule) -> Any:
    """Python lists, of slices of `values`. A null list is None, or empty if the rule covers it."""
    for level in reversed(levels):
        if isinstance(values, np.ndarray) and level.size is not None and level.valid is None:
            values = values.reshape(len(level.lengths), level.size, *values.shape[1:])
            continue
        edges = [0, *np.cumsum(level.lengths).tolist()]
        values = [values[start:stop] for start, stop in itertools.pairwise(edges)]
        if level.valid is not None and not rule.replaces_nulls:
            for place in np.flatnonzero(~level.valid):
                values[place] = None
    return values
