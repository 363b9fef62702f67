"""Batches as pytrees of `jax.Array`, refusing what JAX would damage without a word."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from feedline._batches.tensors import as_array, framework_of, is_numeric, unmasked
from feedline._batches.tree import map_leaves
from feedline._devices.converters import Converter
from feedline._devices.jax_processes import ShapeCheck, agree_on_split
from feedline._system.attributes import reachable

Array = np.ndarray[Any, Any]


class _Unfit(Exception):
    """The type of the error to raise, and what to say after the field's name."""


class JaxConverter(Converter):
    """JAX holds on to a host array for as long as it needs it, and so to the array's slot."""

    def __init__(self, device: Any) -> None:
        # With no device, JAX's backend isn't started yet, so the first workers can still fork.
        self._layout = jax.tree.map(_as_sharding, device, is_leaf=_is_spec)
        shardings = jax.tree.leaves(self._layout)
        self._per_field = device is not None and not isinstance(self._layout, jax.sharding.Sharding)
        self._global = [sharding for sharding in shardings if not sharding.is_fully_addressable]
        self._shapes = ShapeCheck() if self._global else None
        self._platform_known = False

    def split(self, shard: Any, seed: Any) -> tuple[Any, Any]:
        return agree_on_split(self._global, shard, seed) if self._global else (shard, seed)

    def begin_pass(self) -> None:
        if self._shapes is not None:
            self._shapes.begin_pass()

    def begin(self, batch: Any) -> Any:
        if not self._platform_known:
            self._platform_known = True
            self.ahead = 0 if jax.default_backend() == "cpu" else 2
        place = functools.partial(self._place_tree, batch)
        if not self._per_field:
            return place(self._layout, batch)
        try:
            jax.tree.structure(self._layout, is_leaf=_is_none).flatten_up_to(batch)
        except ValueError as error:
            reason = str(error).partition(";")[0][:200]
            raise ValueError(f"The shardings aren't nested as the batch is: {reason}") from None
        return jax.tree.map(place, self._layout, batch, is_leaf=_is_none)

    def finish(self, begun: Any) -> Any:
        if self._shapes is not None:
            self._shapes.compare(begun)
        return begun

    def _place_tree(self, batch: Any, sharding: Any, tree: Any) -> Any:
        def place(leaf: Any) -> Any:
            if not isinstance(leaf, (np.ndarray, np.generic)) and framework_of(leaf) is None:
                if isinstance(leaf, str) or jax.tree_util.all_leaves([leaf]):
                    return leaf
                return jax.tree.map(place, leaf)  # A class that is registered as a pytree.
            try:
                return _place(leaf, sharding)
            except _Unfit as unfit:
                kind, problem = unfit.args
                paths = (path for path, value in reachable(batch, "batch") if value is leaf)
                raise kind(f"{next(paths, 'An array')} {problem}") from None

        return map_leaves(place, tree)


def _place(value: Any, sharding: Any) -> Any:
    local = sharding is None or sharding.is_fully_addressable
    if not (local and isinstance(value, jax.Array)):
        array = as_array(unmasked(value))
        if not is_numeric(array.dtype):
            return value
        value = _narrowed(array)
    if sharding is not None:
        _check_division(value.shape, sharding)
    if local:
        return jax.device_put(value, sharding)
    return jax.make_array_from_process_local_data(sharding, value)


def _narrowed(array: Array) -> Array:
    """The array in the type that JAX will give it: 32 bits, unless 64 are enabled."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    if dtype.kind in "iu":
        narrow = array.astype(dtype)
        lost = narrow != array
    else:
        with np.errstate(over="ignore"):
            narrow = array.astype(dtype)
        lost = np.isinf(narrow) & np.isfinite(array)
    if lost.any():
        raise _Unfit(
            OverflowError,
            f"holds the {array.dtype} {array[lost].flat[0]}, which doesn't fit JAX's default "
            f'{dtype}. Call jax.config.update("jax_enable_x64", True), or narrow it in the dataset',
        )
    return narrow


@functools.lru_cache(maxsize=256)
def _check_division(shape: tuple[int, ...], sharding: Any) -> None:
    if len(getattr(sharding, "spec", ())) > len(shape):
        raise _Unfit(
            ValueError,
            f"has shape {shape}, too few dimensions for {sharding.spec}. Give each field its own "
            "sharding, in a dict or tuple nested as the batch is",
        )
    # Every axis divides by the number of devices, which shows how each is cut here.
    even = (len(sharding.device_set),) * len(shape)
    pieces = sharding.addressable_devices_indices_map(even).values()
    for axis, length in enumerate(shape):
        if length % (ways := len({piece[axis].start for piece in pieces})):
            advice = f"Use drop_last=True and a batch_size that is a multiple of {ways}"
            raise _Unfit(
                ValueError,
                f"has shape {shape}, and axis {axis} doesn't divide over {ways} devices. "
                + (f"Pad that axis to a multiple of {ways}" if axis else advice),
            )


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
