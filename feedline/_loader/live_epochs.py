"""A loader's epochs that are still in use, and the workers that it keeps between epochs."""

from __future__ import annotations

import atexit
import os
import threading
from typing import Any

from feedline._devices.converters import Converter
from feedline._loader.epoch import Epoch
from feedline._loader.scheduler import Scheduler
from feedline._system.finalizers import WeakBag


class LiveEpochs:
    """Holds all that has to be closed, so that the engine's finalizer needn't keep the engine."""

    def __init__(self, converter: Converter) -> None:
        self.live: set[Epoch] = set()
        self.latest: Epoch | None = None
        self._idle: Scheduler | None = None
        self._converter = converter
        self._lock = threading.RLock()
        self._pid = os.getpid()
        _all.add(self)

    def take_idle(self) -> Scheduler | None:
        """Hand over the scheduler of the last epoch that ended, with any workers that it kept."""
        self._disown_if_forked()
        with self._lock:
            idle, self._idle = self._idle, None
        return idle

    def add(self, epoch: Epoch) -> None:
        self.live.add(epoch)
        self.latest = epoch

    def remove(self, epoch: Epoch) -> None:
        self.live.discard(epoch)
        if self.latest is epoch:
            self.latest = None
        with self._lock:
            surplus, self._idle = self._idle, epoch.scheduler
        if surplus is not None:
            surplus.close()

    def close_latest(self) -> None:
        if self.latest is not None:
            self.latest.close()

    def close(self) -> None:
        self._disown_if_forked()
        for epoch in list(self.live):
            epoch.close()
        if (idle := self.take_idle()) is not None:
            idle.close()
        self._converter.close()

    def _disown_if_forked(self) -> None:
        if self._pid != os.getpid():  # Those workers are the parent's.
            self.__init__(self._converter)  # type: ignore[misc]


_all: WeakBag[LiveEpochs] = WeakBag()


def copy_dataset_for_live_epochs(changing: list[Any]) -> None:
    """These objects are about to change, so any loader's epoch that reads them needs a copy."""
    for epochs in _all if changing else ():
        for epoch in list(epochs.live) if epochs._pid == os.getpid() else ():
            if epoch.scheduler.job.epoch_setter.shared_with(changing):
                epoch.take_own_copy()


@atexit.register
def _close_all() -> None:
    for epochs in list(_all):
        epochs.close()
