"""An adapter for each kind of table. Each imports its library, so it is imported on demand."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import pyarrow as pa

from feedline._checks import require
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.formats.memory import ArrowTable

# Its library, and a folder by which one of its tables is known.
_FORMATS = {
    "delta": ("deltalake", "_delta_log"),
    "lance": ("lance", "_versions"),
    "paimon": ("pypaimon", "schema"),
    "iceberg": ("pyiceberg", "metadata"),
}
_CLASSES = {
    ("deltalake", "DeltaTable"): "delta",
    ("lance", "LanceDataset"): "lance",
    ("pypaimon.table.file_store_table", "FileStoreTable"): "paimon",
    ("pyiceberg.table", "Table"): "iceberg",
    ("pyiceberg.table", "DataScan"): "iceberg",
}


def adapter_for(table: Any) -> TableAdapter:
    if isinstance(table, (str, os.PathLike)):
        table = _open(os.fspath(table))
    if isinstance(table, TableAdapter):
        if not isinstance(getattr(table, "schema", None), pa.Schema):
            raise TypeError(f"{type(table).__name__}.schema must be a pyarrow.Schema")
        return table
    for (module, kind), name in _CLASSES.items():
        if isinstance(table, getattr(sys.modules.get(module), kind, ())):
            adapter: TableAdapter = _module(name).Adapter(table)
            return adapter
    if isinstance(table, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return ArrowTable(pa.Table.from_pandas(table, nthreads=1))
    if hasattr(table, "__arrow_c_stream__"):
        return ArrowTable(table if isinstance(table, pa.Table) else pa.table(table))
    raise TypeError(
        "table must be a Paimon, Lance, Delta, Iceberg or Arrow table, a pandas or Polars "
        f"frame, or a TableAdapter, not a {type(table).__name__}"
    )


def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _open(path: str) -> Any:
    if "://" in path:
        raise ValueError("table must be a local path, not a URL")
    if not os.path.exists(path := os.path.abspath(os.path.expanduser(path))):
        raise FileNotFoundError(f"found no table at {path}")
    for name, (library, folder) in _FORMATS.items():
        described = name == "iceberg" and path.endswith(".metadata.json")
        if described or os.path.isdir(os.path.join(path, folder)):
            require(library, name)
            return _module(name).open_table(path)
    raise ValueError(f"{path} is no {', '.join(_FORMATS)} table. Plain files need ParquetDataset")
