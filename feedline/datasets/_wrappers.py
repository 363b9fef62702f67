"""The base of the datasets that wrap others, and the two simplest of them."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

from numpy.typing import NDArray

from feedline.datasets import _gather
from feedline.datasets._base import is_stream
from feedline.datasets._gather import position
from feedline.datasets._traits import (
    Builtin,
    Traits,
    batch_reader,
    forwarded,
    gathers_of,
    reads_as_ours,
    traits,
)
from feedline.samplers._blocks import BlockSampler
from feedline.samplers._keys import checksum, key_array


class Wrapper(Builtin):
    """Reads each sample from one of `datasets`, and passes on their `set_epoch` and their traits.

    A subclass sets `datasets` and defines `__len__`. It overrides `_locate` if it moves samples,
    and `_traits` for any trait that it changes.
    """

    datasets: list[Any]

    def _locate(self, index: Any) -> tuple[int, Any]:
        """Return the number of the dataset that holds the sample, and the sample's key there."""
        return 0, index

    def __getitem__(self, index: Any) -> Any:
        part, key = self._locate(index)
        return self.datasets[part][key]

    @property
    def __getitems__(self) -> Callable[[Sequence[Any]], Any]:
        # It exists only if a part has one, since reading singly lets the loader name a bad sample.
        if reads_as_ours(self) and any(map(batch_reader, self.datasets)):
            return self._read_many
        raise AttributeError("__getitems__")

    def _read_many(self, indices: Sequence[Any]) -> Any:
        wanted: dict[int, dict[int, Any]] = defaultdict(dict)
        for row, (part, key) in enumerate(map(self._locate, indices)):
            wanted[part][row] = key
        if len(self.datasets) == 1 and (read := batch_reader(self.datasets[0])):
            return read(list(wanted[0].values()))  # It may be a batch that is already collated.
        samples: list[Any] = [None] * len(indices)
        for part, keys in wanted.items():
            for row, sample in zip(keys, self._read_part(part, list(keys.values())), strict=True):
                samples[row] = sample
        return samples

    def _read_part(self, part: int, keys: list[Any]) -> list[Any]:
        dataset = self.datasets[part]
        samples = read(keys) if (read := batch_reader(dataset)) else [dataset[key] for key in keys]
        if not isinstance(samples, list) or len(samples) != len(keys):
            raise TypeError(
                f"Inside a {type(self).__name__}, {type(dataset).__name__}.__getitems__ must "
                "return a list with one sample for each index"
            )
        return samples

    @property
    def set_epoch(self) -> Callable[[int], None]:
        """A method that takes an epoch's number, and passes it on to the datasets inside.

        It exists only if at least one of those datasets has a `set_epoch`.
        """
        if any(hasattr(dataset, "set_epoch") for dataset in self.datasets):
            return self._set_epoch
        raise AttributeError("set_epoch")

    def _traits(self) -> Traits:
        return forwarded(self.datasets)._replace(order=self._order)

    def _order(self, batch_size: int, world: int) -> BlockSampler | None:
        """The parts' own shuffles as one, if the wrapper has their samples one after another."""
        orders = [traits(dataset).order(batch_size, world) for dataset in self.datasets]
        found = [order for order in orders if order is not None]
        if len(found) < len(orders) or sum(map(len, found)) != len(self):  # type: ignore[arg-type]
            return None
        return BlockSampler.of_parts(found)

    def _set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)


class Subset(Wrapper):
    """Some of a dataset's samples, such as a training or validation split.

    Args:
        dataset: A dataset that has `__getitem__`. It can't be a stream or a table.
        indices: The indices of the samples to give, in order. They may also be keys of any other
            type that the dataset takes.

    Examples:
        >>> letters = Subset(["a", "b", "c", "d"], [3, 0])
        >>> list(letters)
        ['d', 'a']
    """

    def __init__(self, dataset: Any, indices: Sequence[Any] | NDArray[Any]) -> None:
        if is_stream(dataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(f"Subset needs a dataset read by index, not a {type(dataset).__name__}")
        self.datasets = [dataset]
        self.indices = key_array("indices", indices)

    @property
    def dataset(self) -> Any:
        """The dataset that the samples come from."""
        return self.datasets[0]

    def __len__(self) -> int:
        return len(self.indices)

    def _locate(self, index: Any) -> tuple[int, Any]:
        return 0, self.indices.item(position(index, len(self.indices)))

    def _traits(self) -> Traits:
        known, gather_of = super()._traits(), gathers_of(1)
        return known._replace(
            gather=lambda: _gather.of_subset(gather_of(self.dataset), self.indices),
            fingerprint=lambda: {**known.fingerprint(), "subset": self._checksum},
        )

    def _order(self, batch_size: int, world: int) -> BlockSampler | None:
        whole = traits(self.dataset).order(batch_size, world)
        if whole is None or self.indices.dtype == object or len(self) != len(self.indices):
            return None
        return whole.of_subset(self.indices)

    @functools.cached_property
    def _checksum(self) -> str:
        return checksum(self.indices)


class ConcatDataset(Wrapper):
    """The samples of several datasets, one dataset after another.

    Args:
        datasets: A list of datasets that have `__len__` and `__getitem__`. A dataset may change its
            length in its `set_epoch` method, but at no other time.

    Examples:
        >>> list(ConcatDataset([["a", "b"], ["c"]]))
        ['a', 'b', 'c']
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = listed(datasets)
        for number, dataset in enumerate(self.datasets):
            if not is_indexed(dataset):
                raise TypeError(
                    f"ConcatDataset needs datasets with __len__ and __getitem__, but "
                    f"datasets[{number}] is a {type(dataset).__name__}"
                )
        self._measure()

    def _measure(self) -> None:
        self._starts = [0, *accumulate(map(len, self.datasets))]

    def _set_epoch(self, epoch: int) -> None:
        super()._set_epoch(epoch)
        self._measure()

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: Any) -> tuple[int, Any]:
        at = position(index, self._starts[-1])
        part = bisect_right(self._starts, at) - 1
        return part, at - self._starts[part]

    def _traits(self) -> Traits:
        known, gather_of = super()._traits(), gathers_of(len(self.datasets))
        return known._replace(
            gather=lambda: _gather.of_parts(self.datasets, self._starts, gather_of)
        )


def listed(datasets: Iterable[Any]) -> list[Any]:
    # A lone dataset would iterate too, and be read whole and mistaken for a list of datasets.
    if not isinstance(datasets, Iterable) or isinstance(datasets, (str, dict)):
        raise TypeError(f"datasets must be a list of datasets, not a {type(datasets).__name__}")
    if not (parts := list(datasets)):
        raise ValueError("datasets must not be empty")
    return parts


def is_indexed(dataset: Any) -> bool:
    sequence = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return sequence and not is_stream(dataset)
