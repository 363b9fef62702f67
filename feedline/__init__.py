"""A data loader for PyTorch, PaddlePaddle and JAX that tunes itself."""

from feedline._base import Dataset, IterableDataset
from feedline._collate import default_collate
from feedline._context import get_worker_info, rng
from feedline._padding import PadCollate, trim_padding

__all__ = [
    "Dataset",
    "IterableDataset",
    "PadCollate",
    "default_collate",
    "get_worker_info",
    "rng",
    "trim_padding",
]
