"""Ready-made datasets, and ways to combine them with your own."""

import importlib
from typing import TYPE_CHECKING, Any

from feedline.datasets._arrays import ArrayDataset
from feedline.datasets._images import ImageFolder
from feedline.datasets._mapped import MappedDataset
from feedline.datasets._mixed import MixedDataset
from feedline.datasets._shared_list import SharedList
from feedline.datasets._wrappers import ConcatDataset, Subset

if TYPE_CHECKING:
    from feedline.datasets._cache.dataset import CachedDataset
    from feedline.datasets._json_lines.dataset import JsonLinesDataset
    from feedline.datasets._packing.dataset import PackedDataset
    from feedline.datasets._tables import ParquetDataset, TableAdapter, TableDataset
    from feedline.datasets._tar.dataset import TarDataset
    from feedline.datasets._tokens.dataset import TokenDataset

__all__ = [
    "ArrayDataset",
    "CachedDataset",
    "ConcatDataset",
    "ImageFolder",
    "JsonLinesDataset",
    "MappedDataset",
    "MixedDataset",
    "PackedDataset",
    "ParquetDataset",
    "SharedList",
    "Subset",
    "TableAdapter",
    "TableDataset",
    "TarDataset",
    "TokenDataset",
]

# Imported on first use, to keep `import feedline` quick.
_READERS = {
    "CachedDataset": "_cache.dataset",
    "JsonLinesDataset": "_json_lines.dataset",
    "PackedDataset": "_packing.dataset",
    "ParquetDataset": "_tables",
    "TableAdapter": "_tables",
    "TableDataset": "_tables",
    "TarDataset": "_tar.dataset",
    "TokenDataset": "_tokens.dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _READERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_READERS[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
