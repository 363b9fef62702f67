"""Copies batches to a CUDA device without making the host wait. torch does it on a side stream.

The device buffers come from the framework's caching allocator. It reuses a few blocks in turn, like
a ring, but never one that the user still holds. Three rules make that reuse safe:

- A copy waits for the work queued so far on the loop's stream, which may still read that block.
- The loop's stream waits for the copy before it is given the batch.
- Both ends of a copy are held until it has finished, so neither is recycled under it.
"""

from __future__ import annotations

import functools
import os
import threading
from collections import deque
from typing import Any

from feedline._batches.tree import map_leaves
from feedline._devices.backends import Backend, Event, moves_itself
from feedline._devices.base import Converter
from feedline._devices.pins import Pins

_MOST_PENDING = 4  # The host waits for the device when this many batches are still being copied.

# For each batch that may still be being copied, oldest first: the event that marks the end, the
# (target, source) pairs, and how many of their bytes are in the framework's pinned memory.
_Pending = deque[tuple[Event, list[tuple[Any, Any]], int]]


class RingConverter(Converter):
    """Copies the CPU tensors from `host` to the device, and pins at most `cap` bytes to do so."""

    copies_to = "the device"

    def __init__(self, host: Converter, backend: Backend, cap: int | None = None) -> None:
        self._host, self._backend, self.ahead = host, backend, backend.ahead
        self._pending: _Pending = deque()
        self._pins = Pins(backend, cap, functools.partial(_wait_for, self._pending))
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def begin(self, batch: Any) -> Any:
        backend, pins = self._backend, self._pins
        batch = self._host.finish(self._host.begin(batch))
        copies: list[tuple[Any, Any]] = []

        def send(part: Any) -> Any:
            if (span := backend.span(part)) is None:
                return backend.move(part)
            address, size = span
            if not pins.cover(address):
                if size > pins.room:
                    return backend.move(part)
                pins.staged += size
                part = backend.pin(part)
            copies.append((backend.empty_like(part), part))
            return copies[-1][0]

        with self._lock:
            self._release_finished(_MOST_PENDING - 1)
            pins.staged = earlier = sum(staged for _, _, staged in self._pending)
            batch = map_leaves(send, batch, moves_itself)
            if not copies:
                return batch, None, []
            done = backend.copy_aside(copies)
            self._pending.append((done, copies, pins.staged - earlier))
        return batch, done, [target for target, _ in copies]

    def finish(self, begun: Any) -> Any:
        batch, done, targets = begun
        if done is not None:
            self._backend.wait(done, targets)
        return batch

    def close(self) -> None:
        if os.getpid() == self._pid:  # CUDA can't be used in a forked child.
            with self._lock:
                self._release_finished(0)
                self._pins.close()
        self._host.close()

    def _release_finished(self, most: int) -> None:
        """Let go of the copies that have finished, and wait until at most `most` are left."""
        pending = self._pending
        while pending and (len(pending) > most or pending[0][0].query()):
            pending[0][0].synchronize()
            pending.popleft()


def _wait_for(pending: _Pending) -> None:
    for done, _, _ in list(pending):
        done.synchronize()
