"""`feedline.DataLoader` with JAX's words for where a batch goes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from feedline._api import loader

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from feedline._api.keywords import ForJax


class DataLoader(loader.DataLoader):
    """Batches as pytrees of `jax.Array`. Strings stay on the host.

    Args:
        sharding: How batches are laid out: a `jax.sharding.Sharding`, or several, nested as the
            batch is. One that spans processes gives global arrays, of which each process loads
            `batch_size` rows; pass `shard="auto"` with it.
        device: One device for everything, in place of `sharding`. JAX's default if neither is set.
        **options: Any other argument of `feedline.DataLoader` but `framework`.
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
            raise ValueError("sharding excludes device: it names the devices itself")
        layout = device if sharding is None else sharding
        super().__init__(dataset, batch_size, shuffle, framework="jax", device=layout, **options)
