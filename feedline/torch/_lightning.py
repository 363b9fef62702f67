"""What a loader has to know to be checkpointed by Lightning.

Lightning saves and restores any loader that has `state_dict()`, but tells it nothing of the loop.
The only way to find out is to look at who is calling.
"""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from feedline._facade.base import Batches
from feedline._facade.driver import Driver
from feedline._loader.epoch import BatchIterator


def restoring_trainer() -> Any:
    """The Trainer that is loading a checkpoint into us, if one is."""
    loop = _caller("fit_loop", "_load_combined_loader_states")
    return None if loop is None else loop.trainer


def is_saving() -> bool:
    return _caller("fit_loop", "on_save_checkpoint") is not None


def iterating_fetcher() -> Any:
    """The object through which Lightning is about to read our batches, if it is."""
    return _caller("fetchers", "__iter__")


class FetchedBatches(Batches):
    """Without a length, Lightning reads one batch ahead, which a checkpoint mustn't pass over."""

    def __init__(self, batches: BatchIterator, sampler: Any, driver: Driver, fetcher: Any) -> None:
        super().__init__(batches, sampler)
        self._driver, self._fetcher = driver, weakref.ref(fetcher)

    def __next__(self) -> Any:
        fetcher: Any = self._fetcher()
        if getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None:
            self._driver.bookmark()
        return super().__next__()


def _caller(module: str, method: str) -> Any:
    modules = (f"lightning.pytorch.loops.{module}", f"pytorch_lightning.loops.{module}")
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") in modules:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
