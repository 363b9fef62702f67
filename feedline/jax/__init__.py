"""A loader that yields pytrees of `jax.Array`."""

from feedline.jax._loader import DataLoader

__all__ = ["DataLoader"]
