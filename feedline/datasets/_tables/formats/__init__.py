"""An adapter for each kind of table. Each imports its library, so it is imported on demand."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from feedline._system.checks import require
from feedline.datasets._storage import find, redact
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.filters import may_need
from feedline.datasets._tables.formats.memory import ArrowTable
from feedline.datasets._tables.selection import names_in
from feedline.datasets._tables.stores import StorageOptions, files_at, redacting_errors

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
# What pyarrow calls the format of a file with each suffix.
_FILE_FORMATS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("arrow", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    "orc": "orc",
}


def adapter_for(
    table: Any, columns: Sequence[str] | None, filter: Any, options: StorageOptions
) -> TableAdapter:
    if isinstance(table, (str, os.PathLike)):
        table = _open(os.fspath(table), options)
    elif options is not None:
        raise ValueError(
            "storage_options applies only if table is a URL. A table that is already open uses the "
            "options that it was opened with."
        )
    if isinstance(table, TableAdapter):
        if not isinstance(getattr(table, "schema", None), pa.Schema):
            raise TypeError(f"{type(table).__name__}.schema must be a pyarrow.Schema")
        return table
    for (module, kind), name in _CLASSES.items():
        if _is(table, module, kind):
            with redacting_errors(_module(name).options_of(table)):
                adapter: TableAdapter = _module(name).Adapter(table)
            return adapter
    if _is(table, "pyarrow.dataset", "Dataset"):
        from feedline.datasets._tables.formats import arrow_dataset

        return arrow_dataset.Adapter(table, may_need(columns, filter))
    if _is(table, "dask.dataframe", "DataFrame"):
        from feedline.datasets._tables.formats import dask

        return dask.Adapter(_narrowed(table, columns, filter))
    if _is(table, "pandas", "DataFrame"):
        frame, named = _narrowed(table, columns, filter), any(table.index.names)
        return ArrowTable(pa.Table.from_pandas(frame, preserve_index=named, nthreads=1))
    if hasattr(table, "__arrow_c_stream__"):
        return ArrowTable(table if isinstance(table, pa.Table) else pa.table(table))
    raise TypeError(
        "table must be a Paimon, Lance, Delta, Iceberg or Arrow table, a pyarrow dataset, a "
        f"pandas, Polars or Dask frame, or a TableAdapter, not a {type(table).__name__}"
    )


def _is(table: Any, module: str, kind: str) -> bool:
    return isinstance(table, getattr(sys.modules.get(module), kind, ()))


def _narrowed(frame: Any, columns: Sequence[str] | None, filter: Any) -> Any:
    """Without the columns that nothing asks for, which may be costly or not convert at all."""
    if columns is None:
        return frame
    starts = tuple(f"{name}." for name in frame.columns)
    if not all(f"{name}.".startswith(starts) for name in names_in(columns)):
        return frame  # The error about the unknown name should list all the columns.
    needed = may_need(columns, filter)
    return frame[[name for name in frame.columns if needed(str(name))]]


def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _open(path: str, options: StorageOptions) -> Any:
    if "://" not in (path := path.removeprefix("file://")):
        path = os.path.abspath(os.path.expanduser(path))
    name = _format_at(path := path.rstrip("/"), options)
    require(_FORMATS[name][0], name)
    with redacting_errors({"secrets": options}):
        return _module(name).open_table(path, options)


def _format_at(path: str, options: StorageOptions) -> str:
    if redact(path).endswith(".metadata.json"):
        return "iceberg"
    is_http = path.startswith(("http://", "https://"))
    if os.path.isfile(path) or (is_http and _file_format(path)):
        raise ValueError(f"{redact(path)} is a file, not a table. {_advice([path])}")
    if is_http:
        raise ValueError(
            "A table's folder can't be listed over HTTP. Give its s3:// or gs:// URL, or the URL "
            "of an Iceberg table's .metadata.json file"
        )
    if "://" in path and re.search(r"://[^/]*[:@]|\?", path):
        raise ValueError("A table's URL can't hold a login or a query: use storage_options")
    for name, (_, folder) in _FORMATS.items():
        if files_at(f"{path}/{folder}", options):
            return name
    files = find(path, (), options, "table")  # It tells a missing folder from a refusal.
    advice = _advice([file.name for file in files])
    raise ValueError(f"{path} is not a Delta, Lance, Paimon or Iceberg table. {advice}")


def _file_format(name: str) -> str | None:
    stem = re.sub(r"\.(gz|bz2|zst|lz4)$", "", name.partition("?")[0].lower())
    return _FILE_FORMATS.get(stem.rpartition(".")[2])


def _advice(names: list[str]) -> str:
    """Names the call that reads these files."""
    kinds = set(map(_file_format, names)) - {None}
    if "parquet" in kinds:
        return "Read Parquet with ParquetDataset(path)"
    call = "TableDataset(pyarrow.dataset.dataset(path, format={}))"
    if len(kinds) != 1:
        others = call.format("...")
        return f"Read Parquet with ParquetDataset(path), and CSV, JSON, ORC or Arrow with {others}"
    kind = f'"{kinds.pop()}"'
    if any(re.search(r"\.tsv\b", name, re.IGNORECASE) for name in names):
        kind = r'pyarrow.dataset.CsvFileFormat(pyarrow.csv.ParseOptions(delimiter="\t"))'
    return f"Read it with {call.format(kind)}"
