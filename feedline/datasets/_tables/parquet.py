"""Parquet files as a table whose splits are row groups."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from feedline.datasets._storage import File, Paths, find
from feedline.datasets._tables import hive, petastorm, rowgroups, schemas
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.scan import binds

_SUFFIXES = (".parquet", ".parq", ".pq")

Split = tuple[int, int, int]  # file, row group, rows


class ParquetFiles(TableAdapter):
    def __init__(self, paths: Paths, filter: Any) -> None:
        files = _parquet_files(paths)
        stored = _petastorm_schema(files[0])
        values = hive.partitions(files, stored.scalars)
        folders = pa.schema([(key, value.type) for key, value in values[0].items()])
        kept = _matching(values, folders, filter) or [0]  # One is needed for its schema.
        self._files, self._values = [files[at] for at in kept], [values[at] for at in kept]
        self.codecs = stored.codecs

        described = _describe(self._files)
        self._counts = [counts for _, _, counts in described]
        # An empty part's types are often its writer's guess.
        filled = [entry for entry in described if any(entry[2])] or described[:1]
        schema = schemas.unify([(name, schema) for name, schema, _ in filled])
        fields = [*schema, *(field for field in folders if field.name not in schema.names)]
        self.schema = pa.schema([(f.name, stored.scalars.get(f.name, f.type)) for f in fields])

    def splits(self, filter: Any) -> Iterator[Split]:
        for number, counts in enumerate(self._counts):
            groups: Iterable[int] = range(len(counts))
            if filter is not None and any(counts):
                groups = self._may_match(number, filter)
            yield from ((number, group, counts[group]) for group in groups)

    def count(self, split: Split) -> int:
        return split[2]

    def read(self, split: Split, columns: Sequence[str]) -> list[Any]:
        return self.head(split, columns, split[2])

    def head(self, split: Split, columns: Sequence[str], rows: int) -> list[Any]:
        number, group, _ = split
        return [rowgroups.read(self._files[number], group, columns, self._values[number], rows)]

    def name(self, split: Split) -> str:
        return f"row group {split[1]} of {self._files[split[0]].name}"

    def _may_match(self, number: int, filter: Any) -> Iterable[int]:
        """The row groups that the file's partition and statistics don't rule out."""
        file = self._files[number]
        own = rowgroups.footer(file)[1].names
        known = hive.guarantee({k: v for k, v in self._values[number].items() if k not in own})
        with file.open() as stream:
            fragment = ds.ParquetFileFormat().make_fragment(stream, partition_expression=known)
            try:
                return [group.id for group in fragment.subset(filter, self.schema).row_groups]
            except pa.ArrowException:  # The file's own types can't be compared. Its rows will be.
                return range(len(self._counts[number]))


def _describe(files: list[File]) -> list[tuple[str, Any, list[int]]]:
    """Each one's name, schema and row counts. A schema that many repeat is kept once."""
    entries: list[tuple[str, Any, list[int]]] = []
    for file in files:
        schema = rowgroups.footer(file)[1]
        same = entries and schema.equals(entries[-1][1])
        entries.append((file.name, entries[-1][1] if same else schema, rowgroups.row_counts(file)))
    return entries


def _parquet_files(paths: Paths) -> list[File]:
    """Hive gives its parts no suffix, and people leave notes and checksums beside theirs."""
    paths = list(paths) if isinstance(paths, Iterator) else paths
    found = find(paths)
    given = [paths] if isinstance(paths, (str, bytes, os.PathLike)) else paths
    named = {os.path.basename(os.fsdecode(path)) for path in given}
    files = [
        file
        for file in found
        if file.size
        and (
            file.name.lower().endswith(_SUFFIXES)
            or file.relative in named
            or file.read(0, min(4, file.size)) in (b"PAR1", b"PARE")
        )
    ]
    if not files:
        raise FileNotFoundError(f"found no Parquet data, only files such as {found[0].name}")
    root = files[0].name.removesuffix(files[0].relative)
    if files[0].relative not in named and os.path.isdir(os.path.join(root, "_delta_log")):
        raise ValueError(
            f"{root} is a Delta table, whose files hold deleted rows: use TableDataset"
        )
    return files


def _petastorm_schema(file: File) -> petastorm.Unischema:
    folders = file.name.replace(os.sep, "/").split("/")[:-1]
    while len(folders) > 1 and "=" in folders[-1]:
        folders.pop()
    path = "/".join([*folders, "_common_metadata"])
    if os.path.isfile(path) and os.path.getsize(path):
        metadata = rowgroups.footer(find(path)[0])[1].metadata or {}
        if petastorm.KEY in metadata:
            return petastorm.parse(metadata[petastorm.KEY], path)
    return petastorm.Unischema({}, {})


def _matching(values: list[dict[str, Any]], folders: Any, filter: Any) -> list[int]:
    """The files to open at all, when the filter is about their folders alone."""
    if filter is None or not len(folders) or not binds(filter, folders):
        return list(range(len(values)))
    parquet, disk = ds.ParquetFileFormat(), LocalFileSystem()
    stand_ins = [
        parquet.make_fragment(str(number), disk, hive.guarantee(known))
        for number, known in enumerate(values)
    ]
    everything = ds.FileSystemDataset(stand_ins, folders, parquet, disk)
    return sorted(int(fragment.path) for fragment in everything.get_fragments(filter))
