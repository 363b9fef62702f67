"""Batches of samples of similar length, which need little padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline._batches.tensors import as_array
from feedline._random.permutation import Indices, Lookup, identity, permutation, shuffled
from feedline._random.seeding import derive
from feedline._system.checks import integer, optional_integer
from feedline._system.ranks import Shard, resolve
from feedline.samplers._batches import PlannedSampler
from feedline.samplers._indexed import IndexedPlan
from feedline.samplers._keys import checksum


class BucketBatchSampler(PlannedSampler):
    """Yields batches of samples of similar length, so that they need little padding.

    It sorts the samples into buckets by their length, and cuts the batches from those buckets.
    Pass `batch_size`, `max_tokens` or both. With several ranks, each takes a whole batch in turn.

    Args:
        lengths: The length of each sample in the dataset, as integers.
        batch_size: The most samples that a batch may have.
        max_tokens: The most tokens that a batch may have after padding, which is its number of
            samples times its greatest length. A sample that is longer than this is an error.
        shuffle: Whether to shuffle the samples in each bucket, and the order of the batches. If it
            is False, the bucket with the longest samples comes first.
        drop_last: Whether to leave out a last step in which some ranks have no batch. If it is
            False, those ranks repeat a batch. Without `max_tokens`, True also leaves out as many
            random samples as it takes to make every batch full.
        bucket_width: The fraction by which the lengths in one bucket may differ. Wider buckets mix
            the samples more, and need more padding.
        multiple_of: Each length counts as if it were rounded up to a multiple of this. Give
            `PadCollate` the same value.
        seed: The seed of the order. None uses the loader's seed, or a random one without a loader.
        shard: "auto" or `(rank, world_size)`, to yield only one rank's batches. You need it only
            outside feedline's loaders, which have a `shard` of their own.

    Examples:
        >>> lengths = [3, 50, 3, 49, 3, 3]
        >>> texts = [{"tokens": np.ones(length, np.int32)} for length in lengths]
        >>> buckets = BucketBatchSampler(lengths, max_tokens=100)
        >>> loader = DataLoader(texts, batch_sampler=buckets, collate_fn=PadCollate())
        >>> sorted(batch["tokens"].shape for batch in loader)
        [(2, 50), (4, 3)]
    """

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        bucket_width: float = 0.04,
        multiple_of: int = 1,
        seed: int | None = None,
        shard: str | Sequence[int] | None = None,
    ) -> None:
        super().__init__(seed, resolve(shard))
        if batch_size is None and max_tokens is None:
            raise ValueError("BucketBatchSampler needs batch_size, max_tokens or both")
        if not (isinstance(bucket_width, (int, float)) and 0 <= bucket_width < math.inf):
            raise ValueError(
                f"bucket_width must be a finite number, 0 or more, not {bucket_width!r}"
            )
        self.batch_size = optional_integer("batch_size", batch_size, 1)
        self.max_tokens = optional_integer("max_tokens", max_tokens, 1)
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)
        padded = _padded(lengths, integer("multiple_of", multiple_of, 1), self.max_tokens)
        self._description = {"lengths": checksum(padded), "bucket_width": float(bucket_width)}
        self._buckets, longest = _bucketed(padded, bucket_width)
        self._cuts = self._cut(longest)

    def _cut(self, longest: list[int]) -> Indices:
        """Where batches start among the samples sorted by bucket. It is the same every epoch.

        The longest bucket is first, so a batch that runs on into the next stays within budget.
        """
        total = len(self._buckets)
        if self.drop_last and self.batch_size and not self.max_tokens:
            total -= total % self.batch_size
        cuts, start = [], 0
        for length, end in zip(longest, np.cumsum(np.bincount(self._buckets)), strict=True):
            rows = self.max_tokens // length if self.max_tokens else total
            rows = max(min(rows, self.batch_size or rows), 1)
            cuts.append(np.arange(start, min(end, total), rows))
            start += rows * len(cuts[-1])
        return np.concatenate([*cuts, [total]]).astype(np.int64)

    def __len__(self) -> int:
        return self._own_plan().length() or 0

    def _size(self) -> int:
        return len(self._cuts) - 1

    def _lookup(self, key: int, population: int) -> Lookup:
        cuts, count = self._cuts, len(self._buckets)
        samples = (shuffled(key, count) if self.shuffle else np.arange(count))[: cuts[-1]]
        samples = samples[np.argsort(self._buckets[samples], kind="stable")]
        reorder = permutation(derive(key, "batches"), population) if self.shuffle else identity

        def lookup(positions: Indices) -> NDArray[Any]:
            batches = (samples[cuts[i] : cuts[i + 1]] for i in reorder(positions).tolist())
            return np.fromiter(batches, object, len(positions))

        return lookup

    def _describe(self) -> dict[str, Any]:
        return {
            "order": "shuffled buckets" if self.shuffle else "buckets",
            "max_rows": self.batch_size,
            "max_tokens": self.max_tokens,
            **self._description,
        }

    def _check_dataset(self, dataset: Any) -> None:
        if hasattr(dataset, "__len__") and len(dataset) != len(self._buckets):
            raise ValueError(
                f"BucketBatchSampler has {len(self._buckets)} lengths for {len(dataset)} samples"
            )

    def _plan(self, shard: Shard, steps_per_epoch: int | None) -> IndexedPlan:
        return IndexedPlan(
            self, 1, self.drop_last, shard, steps_per_epoch, entries_are_batches=True
        )


def _padded(lengths: Any, multiple: int, max_tokens: int | None) -> Indices:
    """Return each sample's length, rounded up to a positive multiple of `multiple`."""
    array = as_array(lengths)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
        raise TypeError(
            f"lengths must be one integer per sample, not {array.dtype} of shape {array.shape}"
        )
    if len(array) and array.min() < 0:
        raise ValueError(f"lengths[{array.argmin()}] is negative: {array.min()}")
    padded: Indices = -(-np.maximum(array.astype(np.int64), 1) // multiple) * multiple
    if max_tokens and len(padded) and padded.max() > max_tokens:
        raise ValueError(
            f"sample {padded.argmax()} takes {padded.max()} tokens, more than "
            f"max_tokens={max_tokens}; truncate it or leave it out"
        )
    return padded


def _bucketed(lengths: Indices, width: float) -> tuple[NDArray[Any], list[int]]:
    """Each sample's bucket and each bucket's greatest length, the longest bucket first."""
    longest: list[int] = []
    for length in np.unique(lengths)[::-1].tolist():
        if not longest or length * (1 + width) < longest[-1]:
            longest.append(length)
    buckets = len(longest) - 1 - np.searchsorted(longest[::-1], lengths)
    return buckets.astype(np.min_scalar_type(len(longest))), longest  # small integers sort fastest
