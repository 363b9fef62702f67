"""A loader's live epochs and idle workers."""

from __future__ import annotations

import atexit
import os
import threading

from feedline._devices.converters import Converter
from feedline._loader.epoch import BatchIterator, Epoch
from feedline._loader.scheduler import Scheduler
from feedline._system.finalizers import WeakBag


class LiveEpochs:
    """All that has to be closed. Idle workers don't refer to the engine, so they die with it."""

    def __init__(self, converter: Converter) -> None:
        self._converter = converter
        self._lock = threading.RLock()
        self._epochs: set[Epoch] = set()
        self._idle: Scheduler | None = None
        self._pid = os.getpid()
        self.latest: Epoch | None = None
        _all.add(self)

    def take_idle(self) -> Scheduler | None:
        self._disown_if_forked()
        with self._lock:
            idle, self._idle = self._idle, None
        return idle

    def add(self, epoch: Epoch) -> BatchIterator:
        self._epochs.add(epoch)
        self.latest = epoch
        return BatchIterator(epoch)

    def remove(self, epoch: Epoch) -> None:
        self._epochs.discard(epoch)
        if self.latest is epoch:
            self.latest = None
        with self._lock:
            surplus, self._idle = self._idle, epoch.scheduler
        if surplus is not None:
            surplus.close()

    def close(self) -> None:
        self._disown_if_forked()
        for epoch in list(self._epochs):
            epoch.close()
        if (idle := self.take_idle()) is not None:
            idle.close()
        self._converter.close()

    def _disown_if_forked(self) -> None:
        if self._pid != os.getpid():  # Those workers are the parent's.
            self.__init__(self._converter)  # type: ignore[misc]


_all: WeakBag[LiveEpochs] = WeakBag()


def live_epochs() -> list[Epoch]:
    """Those of all the loaders in this process."""
    return [epoch for staff in _all if staff._pid == os.getpid() for epoch in list(staff._epochs)]


@atexit.register
def _close_all() -> None:
    for staff in list(_all):
        staff.close()
