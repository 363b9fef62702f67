"""Parquet files as a table whose splits are row groups."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import pyarrow as pa

from feedline.datasets._storage import File, Paths, find
from feedline.datasets._tables import filters, footers, hive, petastorm, rowgroups, schemas
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.footer_layout import FooterLayout
from feedline.datasets._tables.pandas_index import UNNAMED, RangeIndex, range_index
from feedline.datasets._tables.pruning import Pruner, possible
from feedline.datasets._tables.selection import Selection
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
    layout: FooterLayout | None


class ParquetFiles(TableAdapter):
    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None,
        filter: Any,
        storage_options: StorageOptions,
    ) -> None:
        files = _parquet_files(paths, storage_options)
        self.codecs, scalars = _petastorm_schema(files[0], storage_options)
        partitions = hive.partitions(files, scalars)
        kept = _files_to_open(files, partitions, filter)
        self._files, self._partitions = [files[at] for at in kept], partitions.of_files(kept)
        self._filtered = filter is not None
        self.read_ahead = rowgroups.READ_AHEAD if files[0].remote else 0

        described = _describe(self._files)
        self._counts = [entry.counts for entry in described]
        self._indexes = [entry.range_index for entry in described]
        self._layouts = [entry.layout for entry in described]
        # An empty part's types are often its writer's guess.
        filled = [entry for entry in described if any(entry.counts)] or described[:1]
        schema = schemas.unify(
            [(entry.name, entry.schema) for entry in filled], filters.may_need(columns, filter)
        )
        folders = partitions.schema
        fields = [*schema, *(field for field in folders if field.name not in schema.names)]
        self.schema = pa.schema([(f.name, scalars.get(f.name, f.type)) for f in fields])
        self._chosen_fields = _chosen_fields(self.schema, columns, filter)
        if filter is not None:
            self._filter_types = partitions.filter_types(filter, self.schema) or {}
        # The statistics of a stored column say nothing about its values as another type.
        self._has_statistics = self._filter_types.keys().isdisjoint(schema.names)

    def splits(self, filter: Any) -> Iterator[Split]:
        pruner = None
        if filter is not None and self._has_statistics:
            pruner = Pruner(filter, filters.retyped(self.schema, self._filter_types))

        def groups_of(number: int) -> Sequence[int]:
            if pruner is None or not any(self._counts[number]):
                return range(len(self._counts[number]))
            values = self._partitions.for_filter(number, self._filter_types)
            return pruner.groups(self._files[number], values)

        for number, groups in enumerate(footers.for_each(self._files, groups_of)):
            yield from ((number, group, self._counts[number][group]) for group in groups)

    def count(self, split: Split) -> int:
        return split[2]

    def read(self, split: Split, columns: Sequence[str]) -> Iterator[Any]:
        return self._read(split, columns, _FILTERED_STEP if self._filtered else split[2], False)

    def head(self, split: Split, columns: Sequence[str], rows: int) -> Iterator[Any]:
        return self._read(split, columns, rows, True)

    def name(self, split: Split) -> str:
        return f"row group {split[1]} of {self._files[split[0]].name}"

    def _filter_values(self, split: Split) -> dict[str, Any]:
        values = self._partitions.as_in_pyarrow[split[0]]
        return {key: values[key] for key in self._filter_types}

    def _read(self, split: Split, columns: Sequence[str], step: int, head: bool) -> Iterator[Any]:
        number, group, _ = split
        index, constants = self._indexes[number], self._partitions.values[number]
        stored = rowgroups.RowGroup(self._files[number], self._layouts[number], group)
        present = set(stored.schema.names)
        names = [name for name in columns if name in present]
        paths = [path for name in names for path in self._paths_to_read(name, stored.schema)]
        tables = (
            rowgroups.completed({n: chunk[n] for n in names}, len(chunk), columns, constants)
            for chunk in stored.read(paths, step, head)
        )
        if index is None or index.name not in columns:
            return tables
        return index.filled_in(tables, sum(self._counts[number][:group]))

    def _paths_to_read(self, name: str, schema: Any) -> list[str]:
        """Only the chosen fields of a struct, if this file has them all."""
        fields = self._chosen_fields.get(name)
        if not fields or not pa.types.is_struct(kind := schema.field(name).type):
            return [name]
        has_all = fields <= {field.name for field in kind}
        return [f"{name}.{field}" for field in sorted(fields)] if has_all else [name]


def _chosen_fields(schema: Any, columns: Sequence[str] | None, filter: Any) -> dict[str, set[str]]:
    """For each column of which only some fields are used, the names of those."""
    paths = Selection(schema, columns).paths.values()
    whole = {path[0] for path in paths if len(path) == 1}
    tested = "" if filter is None else str(filter)
    fields: dict[str, set[str]] = {}
    for name, *inner in paths:
        if name not in whole and name not in tested:
            fields.setdefault(name, set()).add(inner[0])
    return fields


def _describe(files: list[File]) -> list[_Described]:
    """Read the files' footers. Neighbours with equal schemas share one, to save memory."""

    def look(number: int) -> _Described:
        file = files[number]
        footer = footers.whole(file)
        schema, counts = footer.schema, footer.row_counts()
        index = range_index(schema, sum(counts))
        # An unnamed range is no data. It is read only beside files that have it as a column.
        if index is not None and index.name != UNNAMED:
            schema = schema.append(pa.field(index.name, pa.int64()))
        return _Described(
            file.name, schema, counts, index, footers.layout_of(file, footer, len(files))
        )

    entries: list[_Described] = []
    for entry in footers.for_each(files, look):
        same = entries and entry.schema.equals(entries[-1].schema)
        entries.append(entry._replace(schema=entries[-1].schema) if same else entry)
    return entries


def _parquet_files(paths: Paths, options: StorageOptions) -> list[File]:
    """Find the Parquet files. Those with another suffix, as in Hive, are known by their start."""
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

    if not (files := list(compress(found, footers.for_each(found, holds_data)))):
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


def _petastorm_schema(file: File, options: StorageOptions) -> tuple[dict[str, Any], dict[str, Any]]:
    folders = file.name.replace(os.sep, "/").split("/")[:-1]
    while len(folders) > 1 and "=" in folders[-1]:
        folders.pop()
    for common in files_at("/".join([*folders, "_common_metadata"]), options):
        metadata = common.size and footers.whole(common).schema.metadata
        if metadata and petastorm.KEY in metadata:
            return petastorm.parse(metadata[petastorm.KEY], common.name)
    return {}, {}


def _files_to_open(files: list[File], partitions: hive.Partitions, filter: Any) -> list[int]:
    """A filter that is about the folders alone rules files out before they are opened."""
    folders, every = partitions.schema, list(range(len(files)))
    if filter is None or not len(folders):
        return every
    if (types := partitions.filter_types(filter, folders)) is None:
        return every
    guarantees = (hive.guarantee(partitions.for_filter(number, types)) for number in every)
    # One file is needed for its schema.
    kept = possible(guarantees, filter, filters.retyped(folders, types)) or [0]
    if len(kept) < len(files):
        stored = footers.whole(files[kept[0]]).schema
        for field in folders:
            own = stored.field(field.name).type if field.name in stored.names else field.type
            # The folder may only round a column that the files hold: to its day, say.
            may_round = pa.types.is_timestamp(own) or pa.types.is_floating(own)
            if own != field.type and (may_round or field.name in types):
                return every
    return kept
