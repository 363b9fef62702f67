"""Copies whole batches out of arrays, with one NumPy operation for each array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._batches.collate import Allocate
from feedline._batches.tensors import is_numeric
from feedline._random.permutation import Indices

Columns = Sequence[NDArray[Any]]


@dataclass
class Gather:
    """Called with indices, returns what `default_collate` would make of those samples.

    It raises IndexError for samples that have to be read one by one, as well as for missing ones.
    """

    length: int
    form: str | tuple[str, ...]  # a sample is an "array", a "tuple", or a dict of these keys
    fields: tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]  # a sample's shapes and dtypes
    fill: Callable[[Indices, Columns], None]  # writes the rows at indices known to be in range

    def __call__(self, indices: Any, allocate: Allocate) -> Any:
        return self._shaped(self._columns(indices, allocate))

    def several(self, batches: NDArray[Any], allocate: Allocate) -> list[Any]:
        """A batch for each row of indices. They are views of what one gather filled."""
        columns = self._columns(batches.reshape(-1), allocate)
        split = [column.reshape(*batches.shape, *column.shape[1:]) for column in columns]
        return list(map(self._shaped, zip(*split, strict=True)))

    def _columns(self, indices: Any, allocate: Allocate) -> Columns:
        indices = in_range(indices, self.length)
        columns = [allocate((len(indices), *shape), dtype) for shape, dtype in self.fields]
        self.fill(indices, columns)
        return columns

    def _shaped(self, columns: Columns) -> Any:
        if isinstance(self.form, tuple):
            return dict(zip(self.form, columns, strict=True))
        return columns[0] if self.form == "array" else tuple(columns)


def of_arrays(arrays: Columns, form: str | tuple[str, ...]) -> Gather | None:
    """None unless all are plain arrays of numbers: other kinds collate in ways of their own."""
    if not arrays or not all(map(_is_plain, arrays)):
        return None
    sources = [np.asarray(array) for array in arrays]

    def fill(indices: Indices, columns: Columns) -> None:
        for source, column in zip(sources, columns, strict=True):
            if source.flags.c_contiguous and source.flags.aligned:
                source.take(indices, 0, column, "clip")  # the default mode copies twice
            else:
                column[...] = source[indices]  # take would first copy the whole source

    fields = tuple((source.shape[1:], source.dtype) for source in sources)
    return Gather(min(map(len, sources)), form, fields, fill)


def of_subset(whole: Gather | None, chosen: Any) -> Gather | None:
    if whole is None or type(chosen) not in (np.ndarray, list, tuple, range):
        return None

    def fill(indices: Indices, columns: Columns) -> None:
        is_array = type(chosen) is np.ndarray
        keys = chosen[indices] if is_array else np.array([chosen[i] for i in indices.tolist()])
        if keys.ndim != 1 or keys.dtype.kind not in "iu":
            raise IndexError("the subset's indices are not integers")
        whole.fill(in_range(keys, whole.length), columns)

    return Gather(len(chosen), whole.form, whole.fields, fill)


def of_parts(
    datasets: Sequence[Any], starts: Sequence[int], gather_of: Callable[[Any], Gather | None]
) -> Gather | None:
    """`starts` is where the joined dataset itself puts each part, and then where it ends."""

    def locate(indices: Indices) -> tuple[Indices, Indices]:
        bounds = np.asarray(starts)
        owners = bounds.searchsorted(indices, "right") - 1
        return owners, indices - bounds[owners]

    return of_located(datasets, starts[-1], locate, gather_of)


def of_located(
    datasets: Sequence[Any],
    length: int,
    locate: Callable[[Indices], tuple[Indices, Indices]],
    gather_of: Callable[[Any], Gather | None],
) -> Gather | None:
    """`locate` gives the numbers of the datasets that hold the samples, and their indices there."""
    if (first := gather_of(datasets[0])) is None:
        return None

    def fill(indices: Indices, columns: Columns) -> None:
        owners, keys = locate(indices)
        for owner in set(owners.tolist()):
            part, rows = gather_of(datasets[owner]), np.flatnonzero(owners == owner)
            if part is None or (part.form, part.fields) != (first.form, first.fields):
                raise IndexError("the parts differ, so only default_collate can join them")
            pieces = part._columns(keys[rows], np.empty)
            for column, piece in zip(columns, pieces, strict=True):
                column[rows] = piece

    return Gather(length, first.form, first.fields, fill)


def in_range(keys: Any, length: int) -> Indices:
    """The keys as indices from 0 to `length`, negative ones counting from the end."""
    given = np.asarray(keys)
    if given.ndim != 1 or (given.dtype.kind not in "iu" and len(given)):
        raise TypeError(f"arrays are indexed by integers, not by {keys!r:.80}")
    indices = given.astype(np.int64, copy=False)
    if not len(indices) or indices.view(np.uint64).max() < length:  # negatives look huge
        return indices
    for index in (int(given.min()), int(given.max())):
        position(index, length)
    return indices % length


def position(index: Any, length: int) -> int:
    """The index as a number from 0 to `length`. A negative one counts from the end."""
    if not hasattr(index, "__index__"):
        raise TypeError(f"this dataset is indexed by integers, not by {index!r:.80}")
    at: int = index.__index__()
    if not -length <= at < length:
        raise IndexError(f"index {at} is out of range for a dataset of {length} samples")
    return at + length if at < 0 else at


def _is_plain(array: NDArray[Any]) -> bool:
    plain = type(array) in (np.ndarray, np.memmap) and array.ndim > 0
    return plain and array.dtype.isnative and is_numeric(array.dtype)
