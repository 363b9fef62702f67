"""The state of an indexed dataset that has `state_dict()` and `load_state_dict()`."""

from __future__ import annotations

import copy
import pickle
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from feedline.datasets._stream_state import users_parts
from feedline.datasets._traits import is_stateful


def stateful_parts(dataset: Any) -> list[Any]:
    """The dataset or, if it is one of our wrappers, those inside it, if they keep a state."""
    return [part for part in users_parts(dataset) if is_stateful(part)]


def save(dataset: Any) -> list[Any] | None:
    """A snapshot of each stateful part, or None if there is none."""
    with suppress(NotImplementedError):  # A base class may declare a method that it doesn't have.
        return [copy.deepcopy(part.state_dict()) for part in stateful_parts(dataset)] or None
    return None


def load(dataset: Any, states: list[Any] | None) -> None:
    parts = stateful_parts(dataset)
    if states is not None and len(parts) != len(states):
        raise ValueError(
            f"The checkpoint has the state_dict() of {len(states)} datasets, and the loader has "
            f"{len(parts)} that can load one"
        )
    for part, state in zip(parts, states or (), strict=False):
        part.load_state_dict(copy.deepcopy(state))


class StateRequest(NamedTuple):
    """Asks a worker to send its dataset's state with the batch, and perhaps to load one first."""

    state: bytes | None


class WorkersStates:
    """The state of each worker's copy of the dataset, after its last batch that was delivered.

    They are kept only where it is certain which worker loads which batch.
    """

    def __init__(self, workers: int, is_persistent: bool) -> None:
        self._workers, self._is_persistent = workers, is_persistent
        self._states: dict[int, bytes] = {}
        self._to_load: dict[int, bytes] = {}  # from a checkpoint, for workers that lack them yet
        self._taken: dict[int, tuple[int, bytes]] = {}  # by step, until the loop has that batch
        self._is_loaded = False

    @classmethod
    def of(
        cls, dataset: Any, workers: int | None, is_persistent: bool, round_robin: bool
    ) -> WorkersStates | None:
        if workers is None or (workers > 1 and not round_robin) or not stateful_parts(dataset):
            return None
        return cls(workers, is_persistent)

    def begin_pass(self) -> WorkersStates:
        if not (self._is_loaded or self._is_persistent):
            self._states, self._to_load = {}, {}
        self._is_loaded, self._taken = False, {}
        return self

    def request(self, serial: int) -> StateRequest | None:
        """Without workers there is nothing to ask for, as this process has the only copy."""
        if not self._workers:
            return None
        return StateRequest(self._to_load.pop(serial % self._workers, None))

    def note(self, step: int, serial: int, state: bytes | None) -> None:
        if state is not None:
            self._taken[step] = serial % self._workers, state

    def commit(self, step: int) -> None:
        if (taken := self._taken.pop(step, None)) is not None:
            self._states[taken[0]] = taken[1]

    def saved(self) -> dict[str, Any] | None:
        states = {worker: pickle.loads(state) for worker, state in self._states.items()}
        return {"count": self._workers, "states": states} if states else None

    def carried(self) -> dict[str, Any] | None:
        """What a checkpoint between two epochs has to hold."""
        return self.saved() if self._is_persistent else None

    def load(self, saved: dict[str, Any] | None) -> None:
        states = saved["states"] if saved else {}
        self._states = {worker: pickle.dumps(state) for worker, state in states.items()}
        self._to_load, self._is_loaded = dict(self._states), True

    def leave(self) -> None:
        self._is_loaded = False

    def reset(self) -> None:
        if self._is_persistent and not self._is_loaded:
            self._states, self._to_load = {}, {}

    def fits(self, saved: dict[str, Any]) -> bool:
        return bool(saved["count"] == self._workers)


def resume_workers(kept: WorkersStates | None, saved: dict[str, Any] | None) -> None:
    if saved and not (kept and kept.fits(saved)):
        warnings.warn(
            f"The checkpoint has the dataset's state in each of {saved['count']} workers, and this "
            "loader has other workers. They start from the state that the dataset had in the "
            f"training process. Pass num_workers={saved['count']} to restore theirs.",
            stacklevel=6,
        )
        saved = None
    if kept is not None:
        kept.load(saved)
