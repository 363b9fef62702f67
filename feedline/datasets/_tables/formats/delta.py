"""Delta Lake. Its own scan has no fixed order, so it lists the files and we read them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urlparse
from urllib.request import url2pathname

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.fs import DeltaStorageHandler

from feedline.datasets._storage import File, redact
from feedline.datasets._storage.local import LocalFile
from feedline.datasets._tables import rowgroups, schemas
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.pruning import Pruner
from feedline.datasets._tables.stores import StorageOptions, for_object_store


def open_table(path: str, options: StorageOptions) -> Any:
    return DeltaTable(path, storage_options=for_object_store(path, options) or None)


def options_of(table: Any) -> StorageOptions:
    return table._storage_options or {}


class Split(NamedTuple):
    file: File
    group: int
    rows: int
    partition: dict[str, Any]
    live: Any  # a mask, if the file has a deletion vector


class Adapter(TableAdapter):
    def __init__(self, table: Any) -> None:
        self._uri, self.snapshot = table.table_uri.rstrip("/"), table.version()
        self._storage_options = options_of(table)
        self.fork_safe = self._uri.startswith("file:")  # Its client for stores isn't.
        self.read_ahead = 0 if self.fork_safe else rowgroups.READ_AHEAD
        self.schema = pa.schema(table.schema().to_arrow())
        mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        self._mapped = mapped = mapping != "none"
        self._stored = {f.name: _physical(f) if mapped else f for f in self.schema}

        vectors = pa.table(table.deletion_vectors())
        masks = {
            unquote(uri).rpartition("/")[2]: mask.values
            for uri, mask in zip(vectors[0].to_pylist(), vectors[1], strict=True)
        }
        actions = pa.table(table.get_add_actions()).sort_by("path")
        paths = [unquote(path) for path in actions["path"].to_pylist()]
        files = self._files(paths, actions["size_bytes"].to_pylist())
        self._splits: list[Split] = []
        counts = rowgroups.for_each(files, lambda number: rowgroups.row_counts(files[number]))
        for number, rows in enumerate(counts):
            values = actions["partition"][number] if "partition" in actions.column_names else {}
            partition = {self._stored_name(key): values[key] for key in values}
            mask = masks.pop(paths[number].rpartition("/")[2], None)
            self._splits += _row_groups(files[number], rows, partition, mask)
        if masks:
            raise ValueError(f"found no file for the deletion vector of {next(iter(masks))}")

    def splits(self, filter: Any) -> list[Split]:
        if filter is None or self._mapped:  # The statistics go by other names.
            return self._splits
        partitions = {split.file: split.partition for split in self._splits}
        files, pruner = list(partitions), Pruner(filter, self.schema)

        def groups_of(number: int) -> set[int]:
            file = files[number]
            return set(pruner.groups(file, partitions[file]))

        kept = dict(zip(files, rowgroups.for_each(files, groups_of), strict=True))
        return [split for split in self._splits if split.group in kept[split.file]]

    def count(self, split: Split) -> int:
        return split.rows

    def read(self, split: Split, columns: Sequence[str]) -> Iterator[Any]:
        return self.head(split, columns, split.rows)

    def head(self, split: Split, columns: Sequence[str], rows: int) -> Iterator[Any]:
        fields = [self._stored[name] for name in columns]
        stored = pa.schema([(field.name, schemas.plain(field.type)) for field in fields])
        file, group, _, partition, live = split
        step = rows if live is None else len(live)
        for table in rowgroups.read(file, group, stored.names, partition, step, True):
            table = schemas.conform(table if live is None else table.filter(live), stored)
            named = {
                name: schemas.joined(column).view(schemas.plain(self.schema.field(name).type))
                for name, column in zip(columns, table.columns, strict=True)
                if self._stored[name].name != name
            }
            yield pa.table({n: named[n] if n in named else table[n] for n in columns})

    def at(self, snapshot: Any) -> Adapter:
        return Adapter(DeltaTable(self._uri, snapshot, self._storage_options or None))

    def name(self, split: Split) -> str:
        return f"row group {split.group} of {split.file.name}"

    def _stored_name(self, name: str) -> str:
        return str(self._stored[name].name) if name in self._stored else name

    def _files(self, paths: list[str], sizes: list[int]) -> list[File]:
        if self._uri.startswith("file:"):
            folder = url2pathname(urlparse(self._uri).path)
            return [LocalFile(os.path.join(folder, path.removeprefix("file:"))) for path in paths]
        known = dict(zip(paths, sizes, strict=True))
        store = DeltaStorageHandler(self._uri, self._storage_options, known)
        return [_StoredFile(store, self._uri, path, size) for path, size in known.items()]


class _StoredFile(File):
    """Read by the table's own client, which has its credentials. Delta never rewrites a file."""

    remote = True

    def __init__(self, store: Any, uri: str, path: str, size: int) -> None:
        super().__init__(redact(f"{uri}/{path}"), size, str(size), path)
        self._store = store

    def read(self, offset: int, length: int) -> bytes:
        with self._store.open_input_file(self.relative) as stream:
            data: bytes = stream.read_at(length, offset)
        if len(data) != length:
            raise OSError(f"got {len(data)} of {length} bytes at offset {offset} of {self.name}")
        return data


def _row_groups(file: File, counts: list[int], partition: Any, mask: Any) -> Iterator[Split]:
    start = 0
    for group, rows in enumerate(counts):
        if mask is None:
            yield Split(file, group, rows, partition, None)
            continue
        # A vector may end with its last deleted row.
        live = mask.slice(min(start, len(mask)), rows)
        live = pa.concat_arrays([live, pa.repeat(True, rows - len(live))])
        yield Split(file, group, live.true_count, partition, live)
        start += rows


def _physical(field: Any) -> Any:
    """The field as the files name it, at every depth, in a table with column mapping."""
    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_physical, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_physical(kind.key_field), _physical(kind.item_field))
    elif schemas.is_list(kind):
        kind = pa.list_(_physical(kind.value_field))
    name = (field.metadata or {}).get(b"delta.columnMapping.physicalName")
    return pa.field(field.name if name is None else name.decode(), kind, field.nullable)
