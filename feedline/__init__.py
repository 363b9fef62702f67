"""A data loader for PyTorch, PaddlePaddle and JAX that tunes itself."""

import importlib
from typing import TYPE_CHECKING, Any

# Each name is imported on first use: a dataset's module that only wants rng() loads no loader.
_HOMES = {
    "DataLoader": "._api.loader",
    "Dataset": ".datasets._base",
    "IterableDataset": ".datasets._base",
    "PadCollate": "._batches.padding",
    "Report": "._report.report",
    "Stepper": "._api.stepper",
    "default_collate": "._batches.collate",
    "get_worker_info": "._random.context",
    "rng": "._random.context",
    "set_autotune_config": "._tune.config",
    "trim_padding": "._batches.padding",
    "tune": "._api.tune",
}

__all__ = [
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "PadCollate",
    "Report",
    "Stepper",
    "datasets",
    "default_collate",
    "get_worker_info",
    "images",
    "rng",
    "samplers",
    "set_autotune_config",
    "trim_padding",
    "tune",
]

if TYPE_CHECKING:
    from feedline import datasets, images, samplers
    from feedline._api.loader import DataLoader
    from feedline._api.stepper import Stepper
    from feedline._api.tune import tune
    from feedline._batches.collate import default_collate
    from feedline._batches.padding import PadCollate, trim_padding
    from feedline._random.context import get_worker_info, rng
    from feedline._report.report import Report
    from feedline._tune.config import set_autotune_config
    from feedline.datasets._base import Dataset, IterableDataset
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
