"""A weighted mixture of datasets or streams."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline._random.permutation import Indices
from feedline._system.checks import optional_integer
from feedline.datasets._base import IterableDataset, is_stream
from feedline.datasets._gather import of_located, position
from feedline.datasets._mixer import StreamMixer, spread, whose_turn
from feedline.datasets._traits import Traits, forwarded, gathers_of, is_stateful
from feedline.datasets._wrappers import Wrapper, is_indexed, listed

_WHOLE = 720720 * 10**6  # Weights become integer shares of this, so usual ratios stay exact.


class MixedDataset(Wrapper):
    """Takes samples from several datasets in turn, in proportion to their weights.

    The turns involve no randomness, so pass `shuffle=True` to the loader to shuffle the result. A
    dataset that runs out starts again. One that doesn't run out goes on in the next epoch.

    If any of the datasets is a stream or a table, the mixture is a stream. Each epoch then reads
    every stream from its start.

    Args:
        datasets: A list of indexed datasets, streams or tables.
        weights: A number for each dataset, which sets its share of the samples. The weights need
            not add up to 1. A dataset whose weight is 0 is left out.
        length: The number of samples in an epoch. By default, that is the sum of the datasets'
            lengths. If the mixture is a stream, an epoch by default ends once every dataset has
            been read to its end.

    Examples:
        >>> mixture = MixedDataset([["web"] * 5000, ["book"] * 100], weights=[3, 1], length=1000)
        >>> list(mixture).count("book")
        250
    """

    def __new__(cls, datasets: Iterable[Any] = (), *args: Any, **kwargs: Any) -> MixedDataset:
        streams = isinstance(datasets, Sequence) and any(map(is_stream, datasets))
        return super().__new__(_MixedStream if streams and cls is MixedDataset else cls)

    def __init__(
        self, datasets: Sequence[Any], weights: Sequence[float], *, length: int | None = None
    ) -> None:
        self.datasets = listed(datasets)
        self.length = optional_integer("length", length, 1)
        self.epoch = self._parts_epoch = 0
        self._epoch_was_set: bool | None = None  # False once a loader has used that epoch.
        self._shares = _shares(weights, len(self.datasets))
        for number, dataset in enumerate(self.datasets):
            if is_indexed(dataset):
                if self._shares[number] and not len(dataset):
                    raise ValueError(f"datasets[{number}] is empty, but its weight is not zero")
            elif not (is_stream(dataset) and is_stream(self)):
                raise TypeError(
                    f"datasets[{number}], a {type(dataset).__name__}, has no __len__ with "
                    "__getitem__. To mix streams, pass them in a list, and don't subclass "
                    "MixedDataset."
                )

    vars(__new__)["__wrapped__"] = __init__  # Otherwise `help` shows the arguments of `__new__`.

    def set_epoch(self, epoch: int) -> None:
        """Choose the samples of an epoch, and call `set_epoch` on the datasets that have one.

        You need to call this only under a loader that isn't feedline's.

        Args:
            epoch: The epoch's number, counted from 0.
        """
        self.epoch = self._parts_epoch = epoch
        self._epoch_was_set = True
        self._set_epoch(epoch)

    def _move_to(self, epoch: int) -> None:
        """Set the epoch of mixtures only. The drop-ins never call the user's own `set_epoch`."""
        self.epoch = epoch
        for mixture in forwarded(self.datasets).mixtures:
            mixture._move_to(epoch)

    def __len__(self) -> int:
        return self.length or sum(map(len, itertools.compress(self.datasets, self._shares)))

    def _locate(self, index: Any) -> tuple[int, Any]:
        length = len(self)
        part, draw = whose_turn(self._shares, self.epoch * length + position(index, length))
        return part, spread(draw, len(self.datasets[part]))

    def _locate_each(self, indices: Indices) -> tuple[Indices, Indices]:
        # The arithmetic of turns overflows int64, so NumPy can't do it.
        first, sizes = self.epoch * len(self), list(map(len, self.datasets))
        turns = [whose_turn(self._shares, first + index) for index in indices.tolist()]
        parts = np.array([part for part, _ in turns], np.int64)
        keys = np.array([spread(draw, sizes[part]) for part, draw in turns], np.int64)
        return parts, keys

    def _traits(self) -> Traits:
        known, weights = forwarded(self.datasets), [share / _WHOLE for share in self._shares]
        gather_of = gathers_of(len(self.datasets))
        if not is_stream(self):
            known = known._replace(
                gather=lambda: of_located(self.datasets, len(self), self._locate_each, gather_of)
            )
        return known._replace(
            mixtures=(self,),
            fingerprint=lambda: {**known.fingerprint(), "mixture_weights": weights},
        )


class _MixedStream(MixedDataset, IterableDataset[Any]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._mixer = StreamMixer(self.datasets, self._shares, self.length)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("a mixture of streams has no len() unless it is given length=")
        return self.length

    def __bool__(self) -> bool:
        return True

    def _locate(self, index: Any) -> tuple[int, Any]:
        raise TypeError("a mixture of streams can't be indexed")

    def __iter__(self) -> Iterator[Any]:
        return self._mixer.run(self.epoch, self._parts_epoch)

    # These two exist only if every stream has them. Otherwise the loader replays the mixture.
    @property
    def state_dict(self) -> Callable[[], dict[str, Any]]:
        return self._resumable().state_dict

    @property
    def load_state_dict(self) -> Callable[[dict[str, Any]], None]:
        return self._resumable().load_state_dict

    def _resumable(self) -> StreamMixer:
        if not all(map(is_stateful, filter(is_stream, self.datasets))):
            raise AttributeError("not every stream of the mixture has a state_dict")
        return self._mixer


def _shares(weights: Sequence[float], count: int) -> list[int]:
    try:
        values = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        raise TypeError(f"weights must be a list of numbers, not {weights!r:.80}") from None
    if len(values) != count:
        raise ValueError(f"there are {len(values)} weights for {count} datasets")
    total = sum(values)
    if not (0 < total < math.inf and min(values) >= 0):
        raise ValueError(f"weights must be finite, not negative and not all zero, got {values}")
    return [round(value / total * _WHOLE) for value in values]
