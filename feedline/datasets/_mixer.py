"""Chooses the dataset that gives each sample of a mixture, and mixes streams in that order."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from feedline._random.context import get_worker_info
from feedline.datasets._base import is_stream
from feedline.datasets._stream_state import iterate_from, start_afresh
from feedline.datasets._traits import is_stateful, traits

_END = object()


def whose_turn(shares: list[int], turn: int) -> tuple[int, int]:
    """Return the number of the dataset that has this turn, and how many turns it has had before.

    The first dataset takes evenly spaced turns. The second takes evenly spaced ones among those
    that are left, and so on.
    """
    rest = sum(shares)
    for part, share in enumerate(shares):
        had, carry = divmod(turn * share + rest // 2, rest)
        if carry + share >= rest:
            return part, had
        turn, rest = turn - had, rest - share
    raise AssertionError("the last dataset with a share takes every turn that is left")


def spread(draw: int, size: int) -> int:
    """Visits every index once in `size` draws, with any run of draws spread over the whole range.

    So part of a dataset that is sorted by class still has every class.
    """
    return draw * _golden_step(size) % size


@lru_cache(maxsize=1024)
def _golden_step(size: int) -> int:
    return next(step for step in itertools.count(int(size * 0.618034)) if math.gcd(step, size) == 1)


class StreamMixer:
    """Each lane mixes its own part of every dataset; a stream finds that part by itself."""

    def __init__(self, datasets: list[Any], shares: list[int], length: int | None) -> None:
        self._datasets, self._shares, self._length = datasets, shares, length
        self._streams = [part for part, dataset in enumerate(datasets) if is_stream(dataset)]
        self._place: dict[str, Any] | None = None  # None between epochs
        self._resuming = False
        # A stream may not report a loaded state until it is next read, so we keep it until then.
        self._loaded: dict[int, Any] = {}
        self._found: dict[int, Any] | None = None  # their states before we first touched them

    def run(self, epoch: int, parts_epoch: int) -> Iterator[Any]:
        if not self._resuming:
            self._rewind(parts_epoch)
            zeros = [0] * len(self._datasets)
            self._place = {"turn": 0, "shares": self._shares[:], "draws": zeros, "laps": zeros[:]}
        assert self._place is not None
        self._resuming = False
        return self._mix(self._place, epoch)

    def _rewind(self, epoch: int) -> None:
        """Reset the streams, which an epoch leaves partly read, to how a new worker finds them."""
        self._loaded = {}
        if self._found is None:
            streams = {part: self._datasets[part] for part in self._streams}
            self._found = {
                part: copy.deepcopy(stream.state_dict())
                for part, stream in streams.items()
                if is_stateful(stream)
            }
            return
        for part, state in self._found.items():
            self._datasets[part].load_state_dict(copy.deepcopy(state))
            if epoch and hasattr(self._datasets[part], "set_epoch"):  # the state may have undone it
                self._datasets[part].set_epoch(epoch)

    def _mix(self, place: dict[str, Any], epoch: int) -> Iterator[Any]:
        info = get_worker_info()
        lane, lanes = (info.id, info.num_workers) if info else (0, 1)
        quota = None if self._length is None else len(range(lane, self._length, lanes))
        shares, draws, laps = place["shares"], place["draws"], place["laps"]

        tables = [part for part in self._streams if traits(self._datasets[part]).kind == "table"]

        def read(part: int) -> Any:
            dataset = self._datasets[part]
            if part in tables:
                return dataset._share(lane, lanes)
            if part in self._streams:
                return self._stream(part, fresh=not draws[part])
            size, offset = len(dataset), epoch * (self._length or 0)
            left = range(lane, size, lanes)[draws[part] :]
            return (dataset[spread(offset + draw, size)] for draw in left)

        readers = {part: iter(read(part)) for part, share in enumerate(shares) if share}
        while place["turn"] != quota and any(shares):
            part, _ = whose_turn(shares, place["turn"])
            if (sample := next(readers[part], _END)) is _END:
                laps[part] += 1
                if quota is None and all(laps[other] for other in readers):
                    break
                draws[part] = 0
                readers[part] = iter(read(part))
                if (sample := next(readers[part], _END)) is _END:
                    shares[part] = 0  # it can't start over, or has nothing for this lane
                    continue
            draws[part] += 1
            place["turn"] += 1
            yield sample
        self._place = None

    def _stream(self, part: int, fresh: bool) -> Iterator[Any]:
        stream = self._datasets[part]
        loaded = self._loaded.pop(part, None)
        if fresh:
            start_afresh(stream)
        samples = iter(stream) if fresh or loaded is None else iterate_from(stream, loaded)
        # `yield from` would call `iter()` again, which resets some streams.
        while (sample := next(samples, _END)) is not _END:
            yield sample

    def state_dict(self) -> dict[str, Any]:
        states = [self._loaded.get(p) or self._datasets[p].state_dict() for p in self._streams]
        return copy.deepcopy({"place": self._place, "streams": states})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._found is None:
            self._rewind(0)
        self._place, self._resuming = copy.deepcopy(state["place"]), state["place"] is not None
        if self._resuming:
            self._loaded = dict(zip(self._streams, state["streams"], strict=True))
        for part, own in self._loaded.items():
            self._datasets[part].load_state_dict(copy.deepcopy(own))
