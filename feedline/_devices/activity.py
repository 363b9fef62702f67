"""Finds out whether the training device is still working while the loop waits for a batch.

JAX and CUDA queue a step and return at once, so the loop runs ahead of the device. Time that the
loop then spends in `next()` costs nothing, as long as the device has queued work left.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from time import thread_time
from typing import Any

from feedline._system.libraries.jax import has_backend

IsRunning = Callable[[], bool]  # says whether some work that was queued earlier is still going on

_SAMPLING_SHARE = 0.003  # of the loop's time, for looking at the device when no batch is late
_MOST_SAVED = 2.0  # seconds


class DeviceActivity:
    """Asks the frameworks that this process has started about their devices. It starts none.

    Work on any stream but the current one is not seen, so the loop's wait is never understated
    on that account.
    """

    def __init__(self) -> None:
        self.is_watched = False
        self.unreadable = ""  # the name of a device that is in use and can't be asked
        self.was_busy_at_delivery = False  # when a delivery was last sampled
        self._probes: list[Callable[[], IsRunning | None]] = []
        self._sample_at = 0.0

    def find_devices(self) -> None:
        """Look for the devices in use. A script may start its device at any time."""
        self._probes = [*_jax_probes(), *_torch_probes(), *_paddle_probes()]
        self.is_watched, self.unreadable = bool(self._probes), _unreadable_device()

    def queued_work(self) -> IsRunning:
        """Note the work that is queued now. Later work, such as our own copies, won't count."""
        queued = [work for probe in self._probes if (work := probe())]
        return lambda: any(is_running() for is_running in queued)

    def sample(self, now: float) -> IsRunning | None:
        """Like `queued_work`, but return None if it is too soon to ask again."""
        if now < self._sample_at:
            return None
        before, work = thread_time(), self.queued_work()
        # Unused time is saved up. Otherwise we would only see the first batch after each long
        # wait for a result, which is the one time that the device has nothing to do.
        pause = (thread_time() - before) / _SAMPLING_SHARE
        self._sample_at = max(self._sample_at, now - _MOST_SAVED) + pause
        return work


def _jax_probes() -> list[Callable[[], IsRunning | None]]:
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


def _torch_probes() -> list[Callable[[], IsRunning | None]]:
    # Asking about a device that holds no memory would create a context on it.
    return [
        functools.partial(_unfinished_stream, module.current_stream, index)
        for name in ("torch.cuda", "torch.xpu")
        if (module := sys.modules.get(name)) and module.is_initialized()
        for index in range(module.device_count())
        if module.memory_reserved(index)
    ]


def _paddle_probes() -> list[Callable[[], IsRunning | None]]:
    device: Any = sys.modules.get("paddle.device")
    name = device.get_device() if device and device.is_compiled_with_cuda() else "cpu"
    is_in_use = name.startswith("gpu") and device.cuda.memory_reserved(name)
    return [functools.partial(_unfinished_stream, device.current_stream, name)] if is_in_use else []


def _unfinished_stream(current_stream: Callable[[Any], Any], device: Any) -> IsRunning | None:
    if (stream := current_stream(device)).query():
        return None
    event = stream.record_event()
    return lambda: not event.query()


def _unreadable_device() -> str:
    if "torch_xla" in sys.modules:
        return "torch_xla's device"
    torch: Any = sys.modules.get("torch")
    is_on_mps = torch and sys.platform == "darwin" and torch.backends.mps.is_available()
    return "the MPS device" if is_on_mps and torch.mps.current_allocated_memory() else ""
