"""Parquet files as a table whose splits are row groups."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import pyarrow as pa

from feedline.datasets._storage import File, Paths, find
from feedline.datasets._tables import hive, petastorm, rowgroups, schemas
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.pandas_index import UNNAMED, RangeIndex, range_index
from feedline.datasets._tables.pruning import Pruner, possible
from feedline.datasets._tables.scan import binds, may_need
from feedline.datasets._tables.stores import StorageOptions, files_at

_SUFFIXES = (".parquet", ".parq", ".pq")
_FILTERED_STEP = 1 << 16  # rows; a window that needs only a few matches can stop early
_TABLE_FILES = {"Iceberg": r"metadata/.*\.metadata\.json", "Paimon": r"snapshot/snapshot-\d+"}

Split = tuple[int, int, int]  # file, row group, rows


class _Described(NamedTuple):
    name: str
    schema: Any
    counts: list[int]  # by row group
    range_index: RangeIndex | None


class ParquetFiles(TableAdapter):
    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None,
        filter: Any,
        storage_options: StorageOptions,
    ) -> None:
        files = _parquet_files(paths, storage_options)
        stored = _petastorm_schema(files[0], storage_options)
        values = hive.partitions(files, stored.scalars)
        folders = pa.schema([(key, value.type) for key, value in values[0].items()])
        kept = _matching(values, folders, filter) or [0]  # One is needed for its schema.
        if len(kept) < len(files) and _coarser(folders, rowgroups.footer(files[kept[0]])[1]):
            kept = list(range(len(files)))
        self._files, self._values = [files[at] for at in kept], [values[at] for at in kept]
        self.codecs, self._filtered = stored.codecs, filter is not None
        self.read_ahead = rowgroups.READ_AHEAD if files[0].remote else 0

        described = _describe(self._files)
        self._counts = [entry.counts for entry in described]
        self._indexes = [entry.range_index for entry in described]
        # An empty part's types are often its writer's guess.
        filled = [entry for entry in described if any(entry.counts)] or described[:1]
        schema = schemas.unify(
            [(entry.name, entry.schema) for entry in filled], may_need(columns, filter)
        )
        fields = [*schema, *(field for field in folders if field.name not in schema.names)]
        self.schema = pa.schema([(f.name, stored.scalars.get(f.name, f.type)) for f in fields])

    def splits(self, filter: Any) -> Iterator[Split]:
        pruner = None if filter is None else Pruner(filter, self.schema)

        def groups_of(number: int) -> Sequence[int]:
            if pruner is None or not any(self._counts[number]):
                return range(len(self._counts[number]))
            return pruner.groups(self._files[number], self._values[number])

        for number, groups in enumerate(rowgroups.for_each(self._files, groups_of)):
            yield from ((number, group, self._counts[number][group]) for group in groups)

    def count(self, split: Split) -> int:
        return split[2]

    def read(self, split: Split, columns: Sequence[str]) -> Iterator[Any]:
        return self._read(split, columns, _FILTERED_STEP if self._filtered else split[2], False)

    def head(self, split: Split, columns: Sequence[str], rows: int) -> Iterator[Any]:
        return self._read(split, columns, rows, True)

    def name(self, split: Split) -> str:
        return f"row group {split[1]} of {self._files[split[0]].name}"

    def _read(self, split: Split, columns: Sequence[str], step: int, head: bool) -> Iterator[Any]:
        number, group, _ = split
        file, index = self._files[number], self._indexes[number]
        tables = rowgroups.read(file, group, columns, self._values[number], step, head)
        if index is None or index.name not in columns:
            return tables
        return index.filled_in(tables, sum(self._counts[number][:group]))


def _describe(files: list[File]) -> list[_Described]:
    """A schema that many repeat is kept once."""

    def look(number: int) -> _Described:
        file = files[number]
        schema, counts = rowgroups.footer(file)[1], rowgroups.row_counts(file)
        index = range_index(schema, sum(counts))
        # An unnamed range is no data. It is read only beside files that have it as a column.
        if index is not None and index.name != UNNAMED:
            schema = schema.append(pa.field(index.name, pa.int64()))
        return _Described(file.name, schema, counts, index)

    entries: list[_Described] = []
    for entry in rowgroups.for_each(files, look):
        same = entries and entry.schema.equals(entries[-1].schema)
        entries.append(entry._replace(schema=entries[-1].schema) if same else entry)
    return entries


def _parquet_files(paths: Paths, options: StorageOptions) -> list[File]:
    """Hive gives its parts no suffix, and people leave notes and checksums beside theirs."""
    paths = list(paths) if isinstance(paths, Iterator) else paths
    found = find(paths, (), options)
    given = [paths] if isinstance(paths, (str, bytes, os.PathLike)) else paths
    named = {os.path.basename(os.fsdecode(path).partition("?")[0]) for path in given}
    if found[0].relative not in named:
        _refuse_tables(found, options)

    def holds_data(number: int) -> bool:
        file = found[number]
        if file.name.lower().endswith(_SUFFIXES) or file.relative in named:
            return file.size > 0
        return file.read(0, min(4, file.size)) in (b"PAR1", b"PARE")

    if not (files := list(compress(found, rowgroups.for_each(found, holds_data)))):
        raise FileNotFoundError(f"found no Parquet data, only files such as {found[0].name}")
    return files


def _refuse_tables(found: list[File], options: StorageOptions) -> None:
    root = found[0].name.removesuffix(found[0].relative)
    kinds = [
        kind
        for kind, pattern in _TABLE_FILES.items()
        if any(re.fullmatch(pattern, file.relative) for file in found)
    ]
    if kinds or files_at(f"{root}_delta_log", options):
        raise ValueError(
            f"{root} holds a table in {kinds[0] if kinds else 'Delta'} format, whose files "
            "include deleted rows: use TableDataset"
        )


def _petastorm_schema(file: File, options: StorageOptions) -> petastorm.Unischema:
    folders = file.name.replace(os.sep, "/").split("/")[:-1]
    while len(folders) > 1 and "=" in folders[-1]:
        folders.pop()
    for common in files_at("/".join([*folders, "_common_metadata"]), options):
        metadata = common.size and rowgroups.footer(common)[1].metadata
        if metadata and petastorm.KEY in metadata:
            return petastorm.parse(metadata[petastorm.KEY], common.name)
    return petastorm.Unischema({}, {})


def _coarser(folders: Any, stored: Any) -> bool:
    """Whether a folder's name only rounds a column that the files hold: its day, say."""
    kinds = ((f.type, stored.field(f.name).type) for f in folders if f.name in stored.names)
    return any(
        own != named and (pa.types.is_timestamp(own) or pa.types.is_floating(own))
        for named, own in kinds
    )


def _matching(values: list[dict[str, Any]], folders: Any, filter: Any) -> list[int]:
    """The files to open at all, when the filter is about their folders alone."""
    if filter is None or not len(folders) or not binds(filter, folders):
        return list(range(len(values)))
    return possible(map(hive.guarantee, values), filter, folders)
