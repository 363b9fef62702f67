"""The private names of Paddle that feedline uses. All of `paddle.base` counts as private."""

from __future__ import annotations

import functools
import sys
from typing import Any

from feedline._system.libraries import private

CHECKED = "paddlepaddle 3.3"
_WORKER = "paddle.io.dataloader.worker"


@functools.cache
def _core(name: str) -> Any:
    return private("paddle.base.core", name, CHECKED)


def worker_info(**fields: Any) -> Any:
    """Make what Paddle's `get_worker_info` returns. Return None if Paddle isn't imported."""
    is_imported = hasattr(sys.modules.get("paddle.io"), "get_worker_info")
    return private(_WORKER, "WorkerInfo", CHECKED)(**fields) if is_imported else None


def swap_worker_info(info: Any) -> Any:
    """Make Paddle's `get_worker_info` return `info`, and return what it returned before."""
    before = private(_WORKER, "_worker_info", CHECKED)
    vars(sys.modules[_WORKER])["_worker_info"] = info
    return before


def default_generator() -> Any:
    return _core("default_cpu_generator")()


def paddle_tensor(array: Any) -> Any:
    """Return a CPU tensor, which shares the array's memory if that is contiguous.

    `paddle.from_dlpack` would be the public way. But Paddle deadlocks when it frees such a tensor
    after the user has passed it through DLPack again, and NumPy 1.24 exports no booleans.
    """
    paddle, dense = sys.modules["paddle"], array if array.flags.carray else array.copy()
    if paddle.in_dynamic_mode():
        return _core("eager.Tensor")(dense, paddle.CPUPlace(), False, True, "", True)
    tensor = _core("DenseTensor")()
    tensor.set(dense, paddle.CPUPlace(), True)
    return tensor


def place_named(name: str) -> Any:
    """Return the place for a name such as "gpu:0". Raise ValueError if there is none."""
    return private("paddle.device", "_convert_to_place", CHECKED)(name)


def general_place(place: Any) -> Any:
    """Return any kind of place as a `Place`, which can be asked its kind. Others give None."""
    kinds = ("Place", "CPUPlace", "CUDAPlace", "CUDAPinnedPlace", "XPUPlace", "CustomPlace")
    if not isinstance(place, tuple(map(_core, kinds))):
        return None
    general = _core("Place")()
    general.set_place(place)
    return general


def cuda_runtime() -> Any:
    """Return Paddle's binding of the CUDA runtime, or None if this build has none."""
    return getattr(sys.modules.get("paddle.base.libpaddle"), "_cudart", None)


def use_the_trainers_place(_worker: int) -> None:
    """The current device is per thread, and a new thread would otherwise open the first GPU."""
    place = private("paddle.base.framework", "_current_expected_place", CHECKED)()
    private("paddle.base.framework", "_set_expected_place", CHECKED)(place)


def is_host(place: Any) -> bool:
    """In a static graph the default place is undefined, and left to the executor."""
    return bool(place.is_cpu_place() or place._equals(_core("Place")()))


def dense_tensor(array: Any, place: Any) -> Any:
    """Return a copy of the array on that place, in the form that a static graph is fed with."""
    tensor = _core("DenseTensor")()
    tensor.set(array, sys.modules["paddle"].CPUPlace())
    return tensor if is_host(place) else tensor._copy(place)


def dynamic_mode() -> Any:
    """Return a context manager that leaves static mode."""
    return private("paddle.base.dygraph", "guard", CHECKED)(sys.modules["paddle"].CPUPlace())


def set_generator_state(saved: Any) -> None:
    """`paddle.set_rng_state` does the same, but fails in Paddle 3.0."""
    kind = _core("GeneratorState")
    (state := kind.__new__(kind)).__setstate__(saved)
    default_generator().set_state(state)
