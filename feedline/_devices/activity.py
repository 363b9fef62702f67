"""Finds out whether the training device is still working while the loop waits for a batch.

JAX and CUDA queue a step and return at once, so the loop runs ahead of the device. Time that the
loop then spends in `next()` costs nothing, as long as the device has queued work left.
"""

from __future__ import annotations

import functools
import logging
import math
import sys
import threading
from collections.abc import Callable
from time import thread_time
from typing import Any

from feedline._system.libraries.jax import has_backend

IsRunning = Callable[[], bool]  # says whether some work that was queued earlier is still going on
Probe = Callable[[], IsRunning | None]  # returns None if no work is queued

# The most that asking may cost, as shares of the loop's time. JAX has to list all its arrays.
_SHARES = {"delivery": 0.003, "wait": 0.02}
_MOST_SAVED = 2.0  # seconds
_SEARCH_INTERVAL = 5.0  # seconds; torch gathers all its statistics of each GPU for one search

_log = logging.getLogger("feedline")


class DeviceActivity:
    """Asks the frameworks that this process has started about their devices. It starts none.

    Whatever is in doubt counts as an idle device, such as work on any stream but the current one.
    A framework's error never reaches the loop: it only makes the device `unreadable`.
    """

    def __init__(self) -> None:
        self.is_watched = False
        self.unreadable = ""  # the name of a device that is in use and can't be asked
        self.was_busy_at_delivery = False  # when a delivery was last sampled
        self._probes: list[Probe] = []
        self._search_at = 0.0
        self._ask_at = dict.fromkeys(_SHARES, 0.0)

    def begin_epoch(self, now: float) -> None:
        self._search_at = 0.0
        self.find_devices(now)

    def find_devices(self, now: float) -> None:
        """Look for the devices in use. A script may start its device at any time."""
        if now < self._search_at:
            return
        try:
            self._probes = [*_jax_probes(), *_torch_probes(), *_paddle_probes()]
            self.is_watched, self.unreadable = bool(self._probes), _unreadable_device()
        except Exception:  # For example, torch has no statistics for RMM's allocator.
            self._give_up()
        self._search_at = now + _SEARCH_INTERVAL if self._probes or self.unreadable else now

    def queued_work(self, now: float, occasion: str) -> IsRunning | None:
        """Note the work that is queued now. Return None if it is too soon to ask again."""
        if now < self._ask_at[occasion]:
            return None
        before = thread_time()
        try:
            queued = [work for probe in self._probes if (work := probe())]
        except Exception:
            self._give_up()
            return None
        # Unused time is saved up. Otherwise we would only see the first batch after each long
        # wait for a result, which is the one time that the device has nothing to do.
        pause = (thread_time() - before) / _SHARES[occasion]
        self._ask_at[occasion] = max(self._ask_at[occasion], now - _MOST_SAVED) + pause
        return functools.partial(self._is_running, queued)

    def _is_running(self, queued: list[IsRunning]) -> bool:
        try:
            return any(is_running() for is_running in queued)
        except Exception:  # If a kernel has failed, the step's next call will say so too.
            self._give_up()
            return False

    def _give_up(self) -> None:
        _log.debug("The device can't be asked whether it is busy.", exc_info=True)
        self._probes, self._search_at, self.unreadable = [], math.inf, "the device"
        self.is_watched = self.was_busy_at_delivery = False


def _jax_probes() -> list[Probe]:
    return [_unfinished_arrays] if has_backend() else []


def _unfinished_arrays() -> IsRunning | None:
    """JAX has no queue to look at, but a step's results are not ready until it has run."""
    unfinished = list(filter(_is_unfinished, sys.modules["jax"].live_arrays()))
    return (lambda: any(map(_is_unfinished, unfinished))) if unfinished else None


def _is_unfinished(array: Any) -> bool:
    try:
        return not array.is_ready()
    except RuntimeError:  # It was deleted, or its computation failed.
        return False


def _torch_probes() -> list[Probe]:
    # Asking about a device that holds no memory would create a context on it.
    return [
        functools.partial(_unfinished_stream, module, index)
        for name in ("torch.cuda", "torch.xpu")
        if (module := sys.modules.get(name)) and module.is_initialized()
        for index in range(module.device_count())
        if module.memory_reserved(index)
    ]


def _paddle_probes() -> list[Probe]:
    if not (name := _paddle_device()).startswith("gpu"):
        return []
    module = sys.modules["paddle.device"]
    is_in_use = module.cuda.memory_reserved(name)
    return [functools.partial(_unfinished_stream, module, name)] if is_in_use else []


def _paddle_device() -> str:
    module = sys.modules.get("paddle.device")
    return str(module.get_device()) if module else "cpu"


def _unfinished_stream(module: Any, device: Any) -> IsRunning | None:
    # A query makes the capture of a CUDA graph fail, even from another thread. We can see only
    # this thread's captures, so we keep out of background threads, such as a prefetcher's.
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("The loader is iterated outside the main thread.")
    if getattr(module, "is_current_stream_capturing", bool)():  # Older versions may lack it.
        return None
    if (stream := module.current_stream(device)).query():
        return None
    event = stream.record_event()
    return lambda: not event.query()


def _unreadable_device() -> str:
    if "torch_xla" in sys.modules:
        return "torch_xla's device"
    if not (name := _paddle_device()).startswith(("cpu", "gpu")):
        return f"Paddle's {name}"
    torch: Any = sys.modules.get("torch")
    is_on_mps = torch and sys.platform == "darwin" and torch.backends.mps.is_available()
    return "the MPS device" if is_on_mps and torch.mps.current_allocated_memory() else ""
