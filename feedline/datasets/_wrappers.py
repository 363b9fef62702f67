"""Datasets made of other datasets."""

from __future__ import annotations

import functools
from abc import abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

from numpy.typing import NDArray

from feedline.datasets import _gather
from feedline.datasets._base import is_stream
from feedline.datasets._gather import Gather, position
from feedline.datasets._traits import (
    Builtin,
    Traits,
    batch_reader,
    gather_of,
    is_fork_safe,
    of_parts,
    reads_as_ours,
)
from feedline.samplers._blocks import BlockSampler, own_order
from feedline.samplers._keys import checksum, key_array


class Combined(Builtin):
    """Reads each sample from one of `datasets`, and passes on what the loader asks of them."""

    datasets: list[Any]

    @abstractmethod
    def _locate(self, index: Any) -> tuple[int, Any]:
        """Which dataset holds the sample, and under what key."""

    def __getitem__(self, index: Any) -> Any:
        part, key = self._locate(index)
        return self.datasets[part][key]

    @property
    def __getitems__(self) -> Callable[[Sequence[Any]], Any]:
        # Absent unless it helps: reading one by one lets the loader name a sample that fails.
        if reads_as_ours(self) and any(map(batch_reader, self.datasets)):
            return self._read_many
        raise AttributeError("__getitems__")

    def _read_many(self, indices: Sequence[Any]) -> Any:
        wanted: dict[int, dict[int, Any]] = defaultdict(dict)
        for row, (part, key) in enumerate(map(self._locate, indices)):
            wanted[part][row] = key
        samples: list[Any] = [None] * len(indices)
        for part, keys in wanted.items():
            dataset = self.datasets[part]
            read = batch_reader(dataset)
            found = read(list(keys.values())) if read else [dataset[key] for key in keys.values()]
            if len(self.datasets) == 1:
                return found  # as it is, since it may be a batch that is already collated
            if not isinstance(found, list) or len(found) != len(keys):
                raise TypeError(
                    f"to be combined with others, {type(dataset).__name__}.__getitems__ must "
                    "return a list with one sample for each index"
                )
            for row, sample in zip(keys, found, strict=True):
                samples[row] = sample
        return samples

    @property
    def set_epoch(self) -> Callable[[int], None]:
        """Passes the epoch on to the datasets that take one."""
        if any(hasattr(dataset, "set_epoch") for dataset in self.datasets):
            return self._set_epoch
        raise AttributeError("set_epoch")

    @property
    def _fork_safe(self) -> bool:
        return all(map(is_fork_safe, self.datasets))

    @property
    def _hidden_samples(self) -> int:
        return sum(part._hidden_samples for part in self.datasets if isinstance(part, Builtin))

    def _traits(self) -> Traits:
        return of_parts(self.datasets)

    def _set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)


class Subset(Combined):
    """The samples of `dataset` at `indices`, which may be keys of any type."""

    def __init__(self, dataset: Any, indices: Sequence[Any] | NDArray[Any]) -> None:
        if is_stream(dataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(f"Subset needs a dataset read by index, not a {type(dataset).__name__}")
        self.datasets = [dataset]
        self.indices = key_array("indices", indices)

    @property
    def dataset(self) -> Any:
        return self.datasets[0]

    def __len__(self) -> int:
        return len(self.indices)

    def _locate(self, index: Any) -> tuple[int, Any]:
        return 0, self.indices.item(position(index, len(self.indices)))

    def _gather(self) -> Gather | None:
        return _gather.of_subset(gather_of(self.dataset), self.indices)

    def _block_sampler(self, batch_size: int, world: int) -> BlockSampler | None:
        whole = own_order(self.dataset, batch_size, world)
        if whole is None or self.indices.dtype == object or len(self) != len(self.indices):
            return None
        return whole.of_subset(self.indices)

    def _fingerprint(self) -> dict[str, Any]:
        return {"subset": self._checksum}

    @functools.cached_property
    def _checksum(self) -> str:
        return checksum(self.indices)


class ConcatDataset(Combined):
    """Several datasets, one after another. Their lengths may change only in their `set_epoch`."""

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

    def _gather(self) -> Gather | None:
        return _gather.of_parts(self.datasets, self._starts, gather_of)

    def _block_sampler(self, batch_size: int, world: int) -> BlockSampler | None:
        parts = [own_order(dataset, batch_size, world) for dataset in self.datasets]
        if None in parts or len(self) != self._starts[-1]:
            return None
        return BlockSampler.of_parts([part for part in parts if part is not None])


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
