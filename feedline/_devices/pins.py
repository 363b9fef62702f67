"""Pins the loader's recycled memory in place, so that a device can copy straight from it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

from feedline._devices.backends import Backend
from feedline._system import forks, machine
from feedline._system.ranks import local_ranks
from feedline._transport.regions import Region, region_at, set_inheritable

_MOST_BYTES = 4 << 30


class Pins:
    """Pins a region when a batch first lies in it, until the region is freed or a fork comes."""

    def __init__(self, backend: Backend, cap: int | None, wait_for_copies: Callable[[], None]):
        if cap is None:  # The system can't reclaim pinned pages, so leave it most of its memory.
            cap = min(_MOST_BYTES, machine.available_memory() // (4 * local_ranks()))
        self.staged = 0  # The caller's bytes in the framework's pinned memory count as well.
        self._unspent = cap
        self._backend, self._wait_for_copies = backend, wait_for_copies
        self._refused = False
        self._pinned: dict[int, tuple[int, weakref.ref[Region], Callable[[], None]]] = {}

    @property
    def room(self) -> int:
        return self._unspent - self.staged

    def cover(self, address: int) -> bool:
        """Pin the region around this address if that is possible, and say whether it is pinned."""
        for start, (size, _, _) in list(self._pinned.items()):
            if start <= address < start + size:
                return True
        region = None if self._refused else region_at(address)
        # A region with a callback was pinned by another loader, and CUDA allows that only once.
        if region is None or region.before_release or region.size > self.room:
            return False
        with forks.lock:
            if not self._backend.register(region.address, region.size):
                self._refused = True
                return False
            unpin = functools.partial(self._unpin, region.address, region.shared)
            region.before_release.append(unpin)
            self._pinned[region.address] = region.size, weakref.ref(region), unpin
            self._unspent -= region.size
            if not region.shared:  # A library that forks from C doesn't let us unpin it first.
                set_inheritable(region.address, region.size, False)
        return True

    def close(self) -> None:
        for _, reference, unpin in list(self._pinned.values()):
            if (region := reference()) is not None and unpin in region.before_release:
                region.before_release.remove(unpin)
                unpin()

    def _unpin(self, address: int, is_shared: bool) -> None:
        self._wait_for_copies()  # A fork replaces a slot's pages even while a copy reads them.
        self._backend.unregister(address)
        size = self._pinned.pop(address)[0]
        self._unspent += size
        if not is_shared:
            set_inheritable(address, size, True)
