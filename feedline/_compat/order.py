"""One pass over a stock sampler, and what a cursor needs to give that pass again."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline._compat.batch_arrays import BatchArrays
from feedline._compat.reshaping import Earlier, rest_of_epoch
from feedline._compat.sampler_state import SamplerState, States
from feedline._random.global_states import recording_draws
from feedline._system.ranks import ALONE, detect
from feedline.datasets._traits import traits
from feedline.samplers._key_lists import checksum_of, keys_of
from feedline.samplers._order import Batches, Order


@dataclass(eq=False)
class StockSampling:
    """A sampler, and the way in which the framework's loader reads it."""

    dataset: Any
    sampler: Any
    batched: bool  # The sampler yields lists of keys.
    batch_arrays: BatchArrays
    eager: bool  # It is pulled within iter() and ahead of the loop, not as each batch is asked for.
    rotates: bool = False  # An epoch starts with the worker after the one that ended the last.
    turn: int = field(default=0, init=False)
    skipped: int = 0  # batches of the epoch that the sampler leaves out, and that count for seeds

    def length(self) -> int | None:
        return SamplerState(self.sampler).length()


class Runs:
    """One pass over the sampler, which gives one or more batches at a time."""

    def __init__(self, sampling: StockSampling, earlier: Any = None) -> None:
        runs: Any = (
            sampling.batch_arrays(sampling.sampler) if sampling.batched and not earlier else None
        )
        self.whole = runs is not None
        if earlier:
            runs = rest_of_epoch(sampling.sampler, sampling.batched, Earlier(*earlier))
        elif runs is None:
            listed = _indices_of if traits(sampling.dataset).gather() else keys_of
            runs = (
                [listed(item) if sampling.batched else [item]] for item in iter(sampling.sampler)
            )
        self.iterator: Iterator[Batches] = runs


class StockOrder(Order):
    def __init__(
        self, sampling: StockSampling, runs: Runs, opening: States, cursor: Any = None
    ) -> None:
        self._shape = {key: cursor[key] for key in ("earlier", "serial") if key in (cursor or ())}
        self.steps = sampling.length() if runs.whole else None  # len() may be an estimate
        self._sampling, self._runs, self._opening = sampling, runs.iterator, opening
        self._gathers_runs = sampling.eager and not runs.whole
        self._first: States | None = None
        self._run: Batches = []  # pulled, and not yet taken
        self._error: Exception | None = None
        self._turn = sampling.turn
        self.first_serial = sampling.turn + sampling.skipped + self._shape.get("serial", 0)
        own = SamplerState(sampling.sampler).shard()
        self._rank = (detect() if own == ALONE else own).rank
        self._skipped = self._taken = 0
        self._recent: deque[tuple[int, Batches]] = deque()  # each with the step that follows it

    def prime(self) -> None:
        if self._first is None:
            generators = SamplerState(self._sampling.sampler).generator_states()
            with recording_draws() as drawn:
                self._run = next(self._runs, [])
            self._first = {"generators": generators, "globals": drawn}
            if self._shape and self._sampling.length() is not None:
                self.steps = len(self._run)

    def skip(self, steps: int) -> None:
        while self._taken < steps and len(self.take(min(steps - self._taken, 1024))):
            self.release(self._taken)
        self._skipped = self._taken
        self.first_serial += self._skipped
        if self.steps is not None:
            self.steps -= self._skipped

    def take(self, count: int) -> Batches:
        if self._error is not None:
            raise self._error
        self.prime()
        run = self._run if len(self._run) else next(self._runs, [])
        batches, self._run = run[:count], run[count:]
        if self._gathers_runs:
            assert isinstance(batches, list)
            try:
                while len(batches) < count and (run := next(self._runs, [])):
                    batches += run
            except Exception as error:
                self._error = error
        if len(batches):
            self._taken += len(batches)
            self._sampling.turn = self._turn + self._taken
            self._recent.append((self._taken, batches))
        return batches

    def cursor(self, delivered: int) -> Any:
        step = self._skipped + delivered
        latest: list[Any] = [
            run[step - 1 - end] for end, run in self._recent if end - len(run) < step <= end
        ]
        return {
            "step": step,
            "opening": self._opening,
            "first": self._first,
            "checksum": checksum_of(latest, 0),
            "rank": self._rank,
            **self._shape,
        }

    def release(self, delivered: int) -> None:
        while self._recent and self._recent[0][0] < self._skipped + delivered:
            self._recent.popleft()


def _indices_of(batch: Any) -> Any:
    """Whole numbers as an array, by which the dataset's rows are gathered in one go."""
    keys = keys_of(batch)
    return np.array(keys) if set(map(type, keys)) == {int} else keys
