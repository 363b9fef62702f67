"""Chooses the converter for the framework and the device that the user asked for."""

from __future__ import annotations

import warnings
from typing import Any

from feedline._devices.base import Converter as Converter
from feedline._devices.base import FrameworkConverter
from feedline._system.checks import require

FRAMEWORKS = ("numpy", "torch", "paddle", "jax")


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
    """Return a converter that puts the CPU tensors from `host` on a device or in pinned memory."""
    if device is None and not pin_memory:
        return host
    from feedline._devices.backends import PaddleBackend, TorchBackend
    from feedline._devices.ring import RingConverter

    backend = (TorchBackend if framework == "torch" else PaddleBackend)(device)
    if backend.kind == "cuda":
        return RingConverter(host, backend)
    if backend.kind == "cpu" and not (pin_memory and backend.can_pin()):
        return host
    # Pinning copies the batch out of its slot. If we pinned the slot itself, we could not see when
    # the user's own copy to the device had finished, and might recycle the slot too early.
    copy = backend.pin if backend.kind == "cpu" else backend.move
    target = "pinned memory" if backend.kind == "cpu" else "the device"
    return Converter(lambda batch: copy(host.finish(host.begin(batch))), target)
