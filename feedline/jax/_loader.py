"""The subclass of `feedline.DataLoader` that gives JAX arrays and takes a `sharding`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from feedline._api import loader

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from feedline._api.keywords import ForJax


class DataLoader(loader.DataLoader):
    """A `feedline.DataLoader` whose batches are pytrees of `jax.Array`.

    Strings in a batch stay on the host. If you pass neither `sharding` nor `device`, the arrays
    are on JAX's default device, and are not committed to it.

    Args:
        dataset: Any dataset that `feedline.DataLoader` takes.
        batch_size: The number of samples that this process loads for each batch. None yields the
            samples one by one.
        shuffle: Whether each epoch has a new random order.
        sharding: A `jax.sharding.Sharding` that says how every array is laid out over the devices.
            To give each field its own, pass several in a dict or tuple that is nested as the batch
            is. A sharding that spans processes gives global arrays, and needs `shard="auto"`.
        device: One `jax.Device` for all the arrays, in place of `sharding`. It may be a name such
            as "gpu:1", whose number counts the devices of this process.
        **options: Any other argument of `feedline.DataLoader`, except `framework`.

    Examples:
        >>> import jax
        >>> from feedline.jax import DataLoader
        >>> arrays = ArrayDataset(x=np.ones((100, 8), np.float32), y=np.arange(100))
        >>> loader = DataLoader(arrays, batch_size=32, shuffle=True, seed=0)
        >>> batch = next(iter(loader))
        >>> isinstance(batch["x"], jax.Array), batch["x"].shape
        (True, (32, 8))
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        sharding: Any = None,
        device: Any = None,
        **options: Unpack[ForJax],
    ) -> None:
        if "framework" in options:
            raise TypeError("feedline.jax.DataLoader takes no framework: it always gives jax.Array")
        if sharding is not None and device is not None:
            raise ValueError("Pass sharding or device, not both. A sharding names its own devices.")
        layout = device if sharding is None else sharding
        super().__init__(dataset, batch_size, shuffle, framework="jax", device=layout, **options)
