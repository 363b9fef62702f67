"""A data loader for PyTorch, PaddlePaddle and JAX that tunes itself."""

from feedline import datasets, samplers
from feedline._autotune.config import set_autotune_config
from feedline._base import Dataset, IterableDataset
from feedline._collate import default_collate
from feedline._context import get_worker_info, rng
from feedline._loader.loader import DataLoader
from feedline._loader.stepper import Stepper
from feedline._padding import PadCollate, trim_padding
from feedline._tune import tune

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
