"""Converts tensors to NumPy arrays and back, sharing their memory where that is possible."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import numpy as np

from feedline._system.libraries.paddle import paddle_tensor

_TENSOR_TYPES = {"torch": "Tensor", "paddle": "Tensor", "jax": "Array"}


def framework_of(value: Any) -> str | None:
    """The framework whose tensor this is, if it is one."""
    for name, attribute in _TENSOR_TYPES.items():
        if issubclass(type(value), getattr(sys.modules.get(name), attribute, ())):
            return name
    return None


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a torch tensor that a NumPy array can stand for."""
    torch: Any = sys.modules.get("torch")
    if type(value) is not getattr(torch, "Tensor", None):
        return False
    special = value.requires_grad or value.is_quantized or value.is_nested
    return bool(value.is_cpu and value.layout is torch.strided and not special)


def on_accelerator(value: Any) -> bool:
    framework = framework_of(value)
    if framework == "torch":
        return not value.is_cpu
    if framework == "paddle":
        return not (value.place.is_cpu_place() or value.place.is_cuda_pinned_place())
    return framework == "jax" and any(device.platform != "cpu" for device in value.devices())


def as_array(value: Any) -> np.ndarray[Any, Any]:
    """Return the value as an array, which shares its memory if that is on the host."""
    framework = None if type(value) is np.ndarray else framework_of(value)
    if framework == "torch":
        return _from_torch(value)
    if framework == "paddle":
        array: np.ndarray[Any, Any] = value.numpy()
        if value.dtype == sys.modules["paddle"].bfloat16:
            return array.view(_extended_dtype("bfloat16", 2))
        return array
    return np.asarray(value)


def unmasked(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Return the array, after checking that it has no masked values."""
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise ValueError("A tensor can't hold masked values. Fill them in, with numpy.ma.filled.")
    return array


def from_array(array: np.ndarray[Any, Any], framework: str) -> Any:
    """Return the array as a CPU tensor, which shares its memory if the framework allows that."""
    module = sys.modules.get(framework) or importlib.import_module(framework)
    if framework == "jax":
        return module.device_put(array)
    if not (array.flags.carray or _is_wrappable(array)):
        array = array.copy()
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    wrap = module.from_numpy if framework == "torch" else paddle_tensor
    if name := extended_name(array.dtype):
        return wrap(array.view(f"i{array.itemsize}")).view(getattr(module, name))
    return wrap(array)


def to_tensor(array: np.ndarray[Any, Any], framework: str) -> Any:
    """Return one of a batch's arrays as a tensor, or unchanged if it doesn't hold numbers."""
    if not is_numeric(array.dtype):
        return array
    if framework == "paddle" and array.dtype == np.uint16:
        array = array.astype(np.int32)  # Paddle would read its bits as bfloat16.
    return from_array(unmasked(array), framework)


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Whether the frameworks have tensors of this type."""
    return dtype.kind in "biufc" or extended_name(dtype) is not None


def extended_name(dtype: np.dtype[Any]) -> str | None:
    """The name of a float type that NumPy itself lacks, such as bfloat16."""
    if dtype.isbuiltin == 1:
        return None
    name = dtype.names[0] if dtype.names and len(dtype.names) == 1 else dtype.name
    return name if name.startswith(("bfloat16", "float8_")) else None


def _is_wrappable(array: np.ndarray[Any, Any]) -> bool:
    flags = array.flags
    return flags.writeable and flags.aligned and min(array.strides, default=0) >= 0


def _from_torch(tensor: Any) -> np.ndarray[Any, Any]:
    try:
        return np.asarray(tensor.numpy(force=True))
    except TypeError:
        name, size = str(tensor.dtype).removeprefix("torch."), tensor.element_size()
        if not name.startswith(("bfloat16", "float8_")):
            raise
        bits = tensor.detach().view(getattr(sys.modules["torch"], f"int{8 * size}"))
        return np.asarray(bits.numpy(force=True)).view(_extended_dtype(name, size))


@functools.cache
def _extended_dtype(name: str, size: int) -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError:  # A structured dtype can carry the bits, though not compute with them.
        return np.dtype([(name, f"u{size}")])
    return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
