"""A data loader for PyTorch, PaddlePaddle and JAX that tunes itself."""

from feedline._autotune.config import set_autotune_config

__all__ = ["set_autotune_config"]
