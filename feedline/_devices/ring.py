"""Copies batches to a CUDA device without making the host wait: with torch, on a side stream.

The ring's buffers come from the framework's caching allocator, which hands a few blocks round and
round, and never one that the user still holds. Three rules make reuse safe:

- A copy waits for the work queued so far on the loop's stream, which may still read that block.
- The loop's stream waits for the copy before it is given the batch.
- Both ends of a copy are held until it has finished, so neither is recycled under it.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from typing import Any, NamedTuple

from feedline._batches.tree import map_leaves
from feedline._devices.backends import Backend, Event, moves_itself
from feedline._devices.converters import Converter
from feedline._devices.pins import Pins, default_cap

_MOST_IN_FLIGHT = 4  # The host waits here if it runs further ahead of the device.


class _Flight(NamedTuple):
    done: Event
    copies: list[tuple[Any, Any]]
    staged: int  # bytes, in the framework's pinned memory


class _Flights(deque[_Flight]):
    """Copies that may be under way, oldest first. They finish in that order."""

    def land(self, most: int) -> None:
        """Let go of those that have finished, waiting until at most `most` are left."""
        while self and (len(self) > most or self[0].done.query()):
            self[0].done.synchronize()
            self.popleft()

    def drain(self) -> None:
        for flight in list(self):
            flight.done.synchronize()


class RingConverter(Converter):
    def __init__(self, host: Converter, backend: Backend, cap: int | None = None) -> None:
        self._host, self._backend, self.ahead = host, backend, backend.ahead
        self._flights = _Flights()
        self._pins = Pins(backend, default_cap() if cap is None else cap, self._flights.drain)
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def begin(self, batch: Any) -> Any:
        backend, pins = self._backend, self._pins
        batch = self._host.finish(self._host.begin(batch))
        copies: list[tuple[Any, Any]] = []
        staged = 0

        def send(part: Any) -> Any:
            nonlocal staged
            if (span := backend.span(part)) is None:
                return backend.move(part)
            address, size = span
            if not pins.cover(address):
                if size > pins.room:
                    return backend.move(part)
                staged += size
                pins.staged += size
                part = backend.pin(part)
            copies.append((backend.empty_like(part), part))
            return copies[-1][0]

        with self._lock:
            self._flights.land(_MOST_IN_FLIGHT - 1)
            pins.staged = sum(flight.staged for flight in self._flights)
            batch = map_leaves(send, batch, moves_itself)
            if not copies:
                return batch, None, []
            done = backend.copy_aside(copies)
            self._flights.append(_Flight(done, copies, staged))
        return batch, done, [target for target, _ in copies]

    def finish(self, begun: Any) -> Any:
        batch, done, targets = begun
        if done is not None:
            self._backend.wait(done, targets)
        return batch

    def close(self) -> None:
        if os.getpid() == self._pid:  # CUDA can't be used in a forked child.
            with self._lock:
                self._flights.land(0)
                self._pins.close()
        self._host.close()
