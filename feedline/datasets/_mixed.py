"""A weighted mixture of datasets or streams."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from feedline._base import IterableDataset, is_stream
from feedline._checks import optional_integer
from feedline._context import get_worker_info
from feedline.datasets._combine import Combined, is_indexed, listed
from feedline.datasets._gather import position
from feedline.datasets._traits import Traits, of_parts

_WHOLE = 720720 * 10**6  # weights become integer shares of this, which keeps usual ratios exact
_END = object()


class MixedDataset(Combined):
    """Takes samples from `datasets` in turn, in proportion to `weights` and with no randomness.

    An epoch has `length` samples: by default, as many as the datasets together. A dataset that
    runs out starts over, and one that doesn't goes on in the next epoch from where it was.

    If any dataset is a stream, so is the mixture. Its epoch starts every dataset afresh and,
    without `length`, ends once each has been read through.
    """

    def __new__(cls, datasets: Iterable[Any] = (), *args: Any, **kwargs: Any) -> MixedDataset:
        streams = isinstance(datasets, Sequence) and any(map(is_stream, datasets))
        return super().__new__(_MixedStream if streams and cls is MixedDataset else cls)

    def __init__(
        self, datasets: Sequence[Any], weights: Sequence[float], *, length: int | None = None
    ) -> None:
        self.datasets = listed(datasets)
        self.length = optional_integer("length", length, 1)
        self.epoch = 0
        self._shares = _shares(weights, len(self.datasets))
        for number, dataset in enumerate(self.datasets):
            if is_indexed(dataset):
                if self._shares[number] and not len(dataset):
                    raise ValueError(f"datasets[{number}] is empty, but its weight is not zero")
            elif not (is_stream(dataset) and is_stream(self)):
                raise TypeError(
                    f"datasets[{number}], a {type(dataset).__name__}, has no __len__ with "
                    "__getitem__; to mix streams, pass a list of them to MixedDataset itself"
                )

    def set_epoch(self, epoch: int) -> None:
        """Move on to that epoch's samples, and pass it on to the datasets that take one."""
        self.epoch = epoch
        super().set_epoch(epoch)

    def __len__(self) -> int:
        return self.length or sum(map(len, itertools.compress(self.datasets, self._shares)))

    def _locate(self, index: Any) -> tuple[int, Any]:
        length = len(self)
        part, draw = _turn(self._shares, self.epoch * length + position(index, length))
        return part, _spread(draw, len(self.datasets[part]))

    def _traits(self) -> Traits:
        return of_parts(self.datasets)._replace(gather=None)

    def _fingerprint(self) -> dict[str, Any]:
        return {"mixture_weights": [share / _WHOLE for share in self._shares]}


class _MixedStream(MixedDataset, IterableDataset[Any]):
    """Each lane mixes its own part of every dataset; a stream finds that part by itself."""

    _place: dict[str, Any] | None = None
    _resuming = False

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("a mixture of streams has no len() unless it is given length=")
        return self.length

    def __bool__(self) -> bool:
        return True

    def _locate(self, index: Any) -> tuple[int, Any]:
        raise TypeError("a mixture of streams can't be indexed")

    def __iter__(self) -> Iterator[Any]:
        if not (self._resuming and self._place):
            count = len(self.datasets)
            self._place = {"turn": 0, "given": 0, "draws": [0] * count, "laps": [0] * count}
        self._resuming = False
        return self._mix(self._place)

    def _mix(self, place: dict[str, Any]) -> Iterator[Any]:
        info = get_worker_info()
        lane, lanes = (info.id, info.num_workers) if info else (0, 1)
        quota = None if self.length is None else len(range(lane, self.length, lanes))
        shares, draws, laps = self._shares, place["draws"], place["laps"]
        weighted = [part for part, share in enumerate(shares) if share]
        readers = {part: self._read(part, draws[part], lane, lanes) for part in weighted}
        while place["given"] != quota:
            part, _ = _turn(shares, place["turn"])
            if (sample := next(readers[part], _END)) is _END:
                laps[part] += 1
                if quota is None and all(laps[other] for other in weighted):
                    break
                draws[part], readers[part] = 0, self._read(part, 0, lane, lanes)
                if (sample := next(readers[part], _END)) is _END:
                    # It can't start over, or has nothing for this lane: go on without it.
                    shares = [0 if other == part else s for other, s in enumerate(shares)]
                    if not any(shares):
                        break
                    continue
            draws[part] += 1
            place["turn"] += 1
            place["given"] += 1
            yield sample
        self._place = None

    def _read(self, part: int, start: int, lane: int, lanes: int) -> Iterator[Any]:
        dataset = self.datasets[part]
        if is_stream(dataset):
            stream: Iterable[Any] = dataset
            return iter(stream)
        size = len(dataset)
        draws = range(lane, size, lanes)[start:]
        return (dataset[_spread(draw + self.epoch * (self.length or 0), size)] for draw in draws)

    @property
    def state_dict(self) -> Callable[[], dict[str, Any]]:
        """Present only if every stream has one. Otherwise the loader replays the mixture."""
        streams = self._stateful_streams()
        return lambda: {
            "place": copy.deepcopy(self._place),
            "streams": [stream.state_dict() for stream in streams],
        }

    @property
    def load_state_dict(self) -> Callable[[dict[str, Any]], None]:
        streams = self._stateful_streams()

        def load(state: dict[str, Any]) -> None:
            for stream, own in zip(streams, state["streams"], strict=True):
                stream.load_state_dict(own)
            self._place, self._resuming = copy.deepcopy(state["place"]), True

        return load

    def _stateful_streams(self) -> list[Any]:
        streams = list(filter(is_stream, self.datasets))
        if not all(hasattr(s, "state_dict") and hasattr(s, "load_state_dict") for s in streams):
            raise AttributeError("not every stream of the mixture has a state_dict")
        return streams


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


def _turn(shares: list[int], turn: int) -> tuple[int, int]:
    """Whose turn it is, and how many it has had before.

    The first dataset takes evenly spaced turns, the second evenly spaced ones of the rest, etc.
    """
    rest = sum(shares)
    for part, share in enumerate(shares):
        had, carry = divmod(turn * share + rest // 2, rest)
        if carry + share >= rest:
            return part, had
        turn, rest = turn - had, rest - share
    raise AssertionError("the last dataset with a share takes every turn that is left")


def _spread(draw: int, size: int) -> int:
    """Visits every index once in `size` draws, with any run of draws spread over the whole range.

    So part of a dataset that is sorted by class still has every class.
    """
    return draw * _golden_step(size) % size


@lru_cache(maxsize=1024)
def _golden_step(size: int) -> int:
    return next(step for step in itertools.count(int(size * 0.618034)) if math.gcd(step, size) == 1)
