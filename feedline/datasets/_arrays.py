"""A dataset of arrays that share their first axis."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._batches.tensors import as_array
from feedline.datasets._gather import of_arrays
from feedline.datasets._traits import PLAIN, Builtin, Traits


class ArrayDataset(Builtin):
    """The rows of arrays, memory maps or tensors that are equally long.

    The loader copies a whole batch out of each array at once, so this is much faster than a dataset
    of your own that indexes the same arrays. A row is a NumPy view: the dataset doesn't copy arrays
    or torch's CPU tensors.

    Args:
        *arrays: Arrays whose rows make a tuple, so that `ArrayDataset(x, y)[i]` is `(x[i], y[i])`.
            A single dict of arrays is the same as giving them by name.
        **named: Arrays whose rows make a dict with these names. Give all the arrays by position, or
            all by name.

    Examples:
        >>> data = ArrayDataset(x=np.zeros((1000, 16), np.float32), y=np.arange(1000))
        >>> batch = next(iter(DataLoader(data, batch_size=100)))
        >>> batch["x"].shape, batch["y"].shape
        ((100, 16), (100,))
    """

    def __init__(self, /, *arrays: Any, **named: Any) -> None:
        if len(arrays) == 1 and isinstance(mapping := arrays[0], Mapping) and not named:
            arrays, named = (), dict(mapping)
        if bool(arrays) == bool(named):
            raise TypeError("ArrayDataset takes one or more arrays: all by position or all by name")
        labels = [repr(name) for name in named] or [str(i) for i in range(len(arrays))]
        self.names = tuple(named)
        self.arrays = tuple(map(_column, labels, arrays or named.values()))
        for label, array in zip(labels, self.arrays, strict=True):
            if len(array) != len(self.arrays[0]):
                raise ValueError(
                    f"arrays must be equally long, but array {labels[0]} has "
                    f"{len(self.arrays[0])} rows and array {label} has {len(array)}"
                )

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: Any) -> Any:
        rows = [array[index] for array in self.arrays]
        return dict(zip(self.names, rows, strict=True)) if self.names else tuple(rows)

    def _traits(self) -> Traits:
        return PLAIN._replace(gather=lambda: of_arrays(self.arrays, self.names or "tuple"))


def _column(label: str, value: Any) -> NDArray[Any]:
    try:
        array = value if isinstance(value, np.ndarray) else as_array(value)
    except ValueError as error:
        raise ValueError(f"array {label} has rows of unequal shapes: {error}") from None
    if not array.ndim:
        raise TypeError(f"array {label} must have rows, but is {value!r:.80}")
    return array
