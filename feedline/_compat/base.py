"""What a facade adds to its framework's loader class."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from feedline._compat.rules import Driver
from feedline._loader.epoch import BatchIterator
from feedline._loader.options import Options

if TYPE_CHECKING:
    from feedline._loader.engine import Engine
    from feedline._report import Report

_Self = TypeVar("_Self", bound="Facade")


class Auto(int):
    """Stands for "auto" in an attribute that trainers do arithmetic on, and copy to new loaders."""

    def __repr__(self) -> str:
        return "'auto'"


AUTO = Auto(2)


def count_or_auto(num_workers: Any) -> Any:
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers must be "auto" or an integer, got {num_workers!r}')
    return AUTO


class Facade:
    """The stock class keeps the options. Trainers change them, so they are read at each pass."""

    _OPTIONS: ClassVar[tuple[str, ...]]
    num_workers: int
    _driving: tuple[list[Any], Driver] | None = None

    def report(self) -> Report:
        """Whether the loop waits for data, why, and what the tuner has done about it."""
        return self._engine.monitor.recorder.report()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain JSON values."""
        return self._driver().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from that position."""
        self._driver().load_state_dict(state)

    def close(self) -> None:
        """End all workers and live iterators, and free their memory. Kept batches stay valid."""
        if self._driving is not None:
            self._driving[1].close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_driving"}

    @property
    def _engine(self) -> Engine:
        return self._driver().engine

    def _set_caps(self, max_workers: int | None, memory_limit: int | str | None) -> None:
        Options(max_workers=max_workers, memory_limit=memory_limit)  # Checks them now.
        self.max_workers, self.memory_limit = max_workers, memory_limit

    def _caps(self) -> dict[str, Any]:
        most = self.max_workers if isinstance(self.num_workers, Auto) else None
        return {"max_workers": most, "memory_limit": self.memory_limit}

    def _make_driver(self) -> Driver:
        raise NotImplementedError

    def _driver(self) -> Driver:
        options, before = [getattr(self, name, None) for name in self._OPTIONS], self._driving
        if before is not None and all(map(operator.is_, options, before[0])):
            return before[1]
        driver = self._make_driver()
        if before is not None and before[1].loaded is not None:
            driver.load_state_dict(*before[1].loaded)
        vars(self)["_driving"] = options, driver  # Lightning repeats assignments on its copies.
        return driver


class Batches(Iterator[Any]):
    """The frameworks' iterators have a length."""

    def __init__(self, batches: BatchIterator, sampler: Any) -> None:
        self._batches = batches  # The epoch closes when this is let go of.
        self._epoch, self._sampler = batches._epoch, sampler

    def __next__(self) -> Any:
        epoch = self._epoch
        del self  # Or an exception's traceback would keep the workers alive.
        return epoch.next()

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return True
