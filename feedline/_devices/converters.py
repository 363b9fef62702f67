"""A batch's arrays as a framework's values, where the user wants them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._batches.tensors import (
    as_array,
    framework_of,
    from_array,
    is_numeric,
    paddle_tensor,
    unmasked,
)
from feedline._batches.tree import map_leaves
from feedline._system.checks import require

FRAMEWORKS = ("numpy", "torch", "paddle", "jax")

_USUAL_DTYPES = frozenset(map(np.dtype, ["?", "u1", "i4", "i8", "f2", "f4", "f8"]))


class Converter:
    """The last stage before the loop. This one leaves batches as they are.

    A loader's iterators share one. A batch that is begun may never be finished.
    """

    ahead = 0  # How many batches beyond the one asked for to `begin`, if they are loaded.

    def split(self, shard: Any, seed: Any) -> tuple[Any, Any]:
        """The loader's `shard` and `seed`, amended if the device spans several processes."""
        return shard, seed

    def begin_pass(self) -> None:
        """A new iterator is about to start."""

    def begin(self, batch: Any) -> Any:
        """Start on a batch, and return whatever `finish` needs."""
        return batch

    def finish(self, begun: Any) -> Any:
        return begun

    def close(self) -> None:
        """Release what is held. It may be used again afterwards."""


class FrameworkConverter(Converter):
    """torch's or Paddle's CPU tensors, over the same memory."""

    def __init__(self, framework: str) -> None:
        module = require(framework, framework)
        self._framework = framework
        self._wrap = module.from_numpy if framework == "torch" else paddle_tensor

    def begin(self, batch: Any) -> Any:
        return map_leaves(self._convert, batch)

    def _convert(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype in _USUAL_DTYPES and value.flags.carray:
            return self._wrap(value)
        if not isinstance(value, np.ndarray):
            if framework_of(value) in (None, self._framework):
                return value
            value = as_array(value)
        if not is_numeric(value.dtype):
            return value
        if self._framework == "paddle" and value.dtype == np.uint16:
            value = value.astype(np.int32)  # Paddle would read its bits as bfloat16.
        return from_array(unmasked(value), self._framework)


class CopyingConverter(Converter):
    """Follows another handover with a copy that is over when it returns."""

    def __init__(self, host: Converter, copy: Callable[[Any], Any]) -> None:
        self._host, self._copy = host, copy

    def begin(self, batch: Any) -> Any:
        return self._copy(self._host.finish(self._host.begin(batch)))

    def close(self) -> None:
        self._host.close()


def make_converter(framework: str, device: Any, pin_memory: bool) -> Converter:
    if framework == "numpy":
        if pin_memory or not (device is None or device == "cpu"):
            name = "pin_memory" if pin_memory else "device"
            raise ValueError(f'{name} needs framework="torch", "paddle" or "jax", not "numpy"')
        return Converter()
    if framework == "jax":
        require("jax", "jax")
        from feedline._devices.jax_arrays import JaxConverter

        return JaxConverter(device)
    host = FrameworkConverter(framework)
    converter = placed(host, framework, device, pin_memory)
    if pin_memory and converter is host and framework == "torch":  # Paddle's loader says nothing.
        message = "pin_memory=True, but no accelerator is found that can use pinned memory"
        warnings.warn(message, stacklevel=3)
    return converter


def placed(host: Converter, framework: str, device: Any, pin_memory: bool) -> Converter:
    """`host`, followed by whatever puts its tensors on the device or in pinned memory."""
    if device is None and not pin_memory:
        return host
    from feedline._devices.backends import PaddleBackend, TorchBackend
    from feedline._devices.ring import RingConverter

    backend = (TorchBackend if framework == "torch" else PaddleBackend)(device)
    if backend.kind == "cuda":
        return RingConverter(host, backend)
    if backend.kind != "cpu":
        return CopyingConverter(host, backend.move)
    # Never the slot itself: we can't see the user's own copy, and would recycle the slot under it.
    return CopyingConverter(host, backend.pin) if pin_memory and backend.can_pin() else host
