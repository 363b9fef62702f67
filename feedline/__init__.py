"""A data loader for PyTorch, PaddlePaddle and JAX that tunes itself."""

import importlib
from typing import TYPE_CHECKING, Any

# Each name is imported on first use: a dataset's module that only wants rng() loads no loader.
_HOMES = {
    "DataLoader": "._loader.loader",
    "Dataset": "._base",
    "IterableDataset": "._base",
    "PadCollate": "._padding",
    "Stepper": "._loader.stepper",
    "default_collate": "._collate",
    "get_worker_info": "._context",
    "rng": "._context",
    "set_autotune_config": "._autotune.config",
    "trim_padding": "._padding",
    "tune": "._tune",
}

__all__ = [
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "PadCollate",
    "Stepper",
    "datasets",
    "default_collate",
    "get_worker_info",
    "rng",
    "samplers",
    "set_autotune_config",
    "trim_padding",
    "tune",
]

if TYPE_CHECKING:
    from feedline import datasets, samplers
    from feedline._autotune.config import set_autotune_config
    from feedline._base import Dataset, IterableDataset
    from feedline._collate import default_collate
    from feedline._context import get_worker_info, rng
    from feedline._loader.loader import DataLoader
    from feedline._loader.stepper import Stepper
    from feedline._padding import PadCollate, trim_padding
    from feedline._tune import tune
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'feedline' has no attribute {name!r}")
        if name not in _HOMES:
            return importlib.import_module(f".{name}", __name__)
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return __all__
