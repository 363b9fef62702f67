"""Converts batches to pytrees of `jax.Array`, and refuses values that JAX would change."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from typing import Any

import jax
import numpy as np

from feedline._batches.tensors import as_array, framework_of, is_numeric, unmasked
from feedline._batches.tree import map_leaves
from feedline._devices.base import Converter
from feedline._devices.jax_processes import agree_on_split, compare_shapes
from feedline._system.attributes import reachable

Array = np.ndarray[Any, Any]

_loaders = itertools.count()  # Every process makes its loaders in the same order.


class JaxConverter(Converter):
    """Puts batches on JAX's devices. JAX keeps an array, and so its slot, while it needs it."""

    copies_to = "the device"

    def __init__(self, device: Any) -> None:
        # With no device, JAX's backend isn't started yet, so the first workers can still fork.
        self._layout = jax.tree.map(_as_sharding, device, is_leaf=_is_spec)
        shardings = jax.tree.leaves(self._layout)
        self._per_field = device is not None and not isinstance(self._layout, jax.sharding.Sharding)
        self._global = [sharding for sharding in shardings if not sharding.is_fully_addressable]
        self._loader = next(_loaders) if self._global else None
        self._pass = self._batch = 0
        self._written_keys: deque[str] = deque()
        self._platform_known = False

    def split(self, shard: Any, seed: Any) -> tuple[Any, Any]:
        return agree_on_split(self._global, shard, seed) if self._global else (shard, seed)

    def begin_pass(self) -> None:
        self._pass, self._batch = self._pass + 1, 0

    def begin(self, batch: Any) -> Any:
        if not self._platform_known:
            self._platform_known = True
            self.ahead = 0 if jax.default_backend() == "cpu" else 2
        place = functools.partial(_place_tree, batch)
        if not self._per_field:
            return place(self._layout, batch)
        try:
            jax.tree.structure(self._layout, is_leaf=_is_none).flatten_up_to(batch)
        except ValueError as error:
            reason = str(error).partition(";")[0][:200]
            raise ValueError(f"The shardings aren't nested as the batch is: {reason}") from None
        return jax.tree.map(place, self._layout, batch, is_leaf=_is_none)

    def finish(self, begun: Any) -> Any:
        if self._global:
            key = f"feedline/{self._loader}/{self._pass}/{self._batch}"
            self._batch += 1
            compare_shapes(begun, key, self._written_keys)
        return begun


def _place_tree(batch: Any, sharding: Any, tree: Any) -> Any:
    """Put `tree`, which is all or a part of `batch`, on the sharding's devices."""

    def place(leaf: Any) -> Any:
        if isinstance(leaf, (np.ndarray, np.generic)) or framework_of(leaf):
            return _place(leaf, sharding, batch)
        if isinstance(leaf, str) or jax.tree_util.all_leaves([leaf]):
            return leaf
        return jax.tree.map(place, leaf)  # Its class is registered as a pytree.

    return map_leaves(place, tree)


def _place(leaf: Any, sharding: Any, batch: Any) -> Any:
    value, local = leaf, sharding is None or sharding.is_fully_addressable
    if not (local and isinstance(leaf, jax.Array)):
        array = as_array(unmasked(leaf))
        if not is_numeric(array.dtype):
            return leaf
        value, lost = _narrowed(array)
        if lost is not None:
            raise OverflowError(
                f"{_name(leaf, batch)} holds the {lost.dtype} {lost}, which doesn't fit JAX's "
                f'default {value.dtype}. Call jax.config.update("jax_enable_x64", True), or make '
                "the dataset give values that fit."
            )
    if sharding is not None and (problem := _division_problem(value.shape, sharding)):
        raise ValueError(f"{_name(leaf, batch)} has shape {value.shape}, {problem}")
    if local:
        return jax.device_put(value, sharding)
    return jax.make_array_from_process_local_data(sharding, value)


def _name(leaf: Any, batch: Any) -> str:
    return next((path for path, value in reachable(batch, "batch") if value is leaf), "An array")


def _narrowed(array: Array) -> tuple[Array, Any]:
    """Return the array in the dtype that JAX gives it, and any one value that doesn't fit that."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array, None
    if dtype.kind in "iu":
        narrow = array.astype(dtype)
        lost = narrow != array
    else:
        with np.errstate(over="ignore"):
            narrow = array.astype(dtype)
        lost = np.isinf(narrow) & np.isfinite(array)
    return narrow, array[lost].flat[0] if lost.any() else None


@functools.lru_cache(maxsize=256)
def _division_problem(shape: tuple[int, ...], sharding: Any) -> str | None:
    """Say why the sharding can't divide an array of this shape, if it can't."""
    if len(getattr(sharding, "spec", ())) > len(shape):
        return (
            f"too few dimensions for {sharding.spec}. Give each field its own sharding, in a dict "
            "or tuple nested as the batch is"
        )
    # A shape whose axes all divide by the number of devices shows how each axis is cut.
    even = (len(sharding.device_set),) * len(shape)
    pieces = sharding.addressable_devices_indices_map(even).values()
    for axis, length in enumerate(shape):
        if length % (ways := len({piece[axis].start for piece in pieces})):
            advice = "Pad that axis to" if axis else "Use drop_last=True and a batch_size that is"
            problem = f"and axis {axis} doesn't divide over {ways} devices"
            return f"{problem}. {advice} a multiple of {ways}"
    return None


def _as_sharding(device: Any) -> Any:
    if isinstance(device, str):
        platform, _, number = device.partition(":")
        try:
            device = jax.local_devices(backend=platform or "?")[int(number or 0)]
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(f"device={device!r} is not available to JAX: {error}") from None
    if isinstance(device, jax.Device):
        device = jax.sharding.SingleDeviceSharding(device)
    if not isinstance(device, jax.sharding.Sharding):
        raise TypeError(
            "device or sharding must be a jax.Device, or a Sharding such as "
            f"NamedSharding(mesh, PartitionSpec(...)), got {device!r:.80}"
        )
    if not device.addressable_devices:
        raise ValueError(f"device or sharding has no device in this process: {device}")
    return device


def _is_spec(value: Any) -> bool:
    return isinstance(value, jax.sharding.PartitionSpec)


def _is_none(value: Any) -> bool:
    return value is None
