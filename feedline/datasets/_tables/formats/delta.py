"""Delta Lake. Its own scan has no fixed order, so it lists the files and we read them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urlparse
from urllib.request import url2pathname

import pyarrow as pa
from deltalake import DeltaTable

from feedline.datasets._storage import File
from feedline.datasets._storage.local import LocalFile
from feedline.datasets._tables import rowgroups, schemas
from feedline.datasets._tables.adapter import TableAdapter


def open_table(path: str) -> Any:
    return DeltaTable(path)


class Split(NamedTuple):
    file: File
    group: int
    rows: int
    partition: dict[str, Any]
    live: Any  # a mask, if the file has a deletion vector


class Adapter(TableAdapter):
    def __init__(self, table: Any) -> None:
        if (uri := urlparse(table.table_uri)).scheme != "file":
            raise ValueError(f"A Delta table must be in a local folder, not at a {uri.scheme} URL")
        self._folder, self.snapshot = url2pathname(uri.path), table.version()
        self.schema = pa.schema(table.schema().to_arrow())
        mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
        self._stored = {f.name: _physical(f) if mapped else f for f in self.schema}

        vectors = pa.table(table.deletion_vectors())
        masks = {
            unquote(uri).rpartition("/")[2]: mask.values
            for uri, mask in zip(vectors[0].to_pylist(), vectors[1], strict=True)
        }
        actions = pa.table(table.get_add_actions()).sort_by("path")
        self._splits: list[Split] = []
        for number, path in enumerate(map(unquote, actions["path"].to_pylist())):
            file = LocalFile(os.path.join(self._folder, path.removeprefix("file:")))
            values = actions["partition"][number] if "partition" in actions.column_names else {}
            partition = {self._stored_name(key): values[key] for key in values}
            self._splits += _row_groups(file, partition, masks.pop(path.rpartition("/")[2], None))
        if masks:
            raise ValueError(f"found no file for the deletion vector of {next(iter(masks))}")

    def splits(self, filter: Any) -> list[Split]:
        return self._splits

    def count(self, split: Split) -> int:
        return split.rows

    def read(self, split: Split, columns: Sequence[str]) -> list[Any]:
        return self.head(split, columns, split.rows)

    def head(self, split: Split, columns: Sequence[str], rows: int) -> list[Any]:
        fields = [self._stored[name] for name in columns]
        stored = pa.schema([(field.name, schemas.plain(field.type)) for field in fields])
        head = rows if split.live is None else None
        table = rowgroups.read(split.file, split.group, stored.names, split.partition, head)
        table = schemas.conform(table if split.live is None else table.filter(split.live), stored)
        named = {
            name: schemas.joined(column).view(schemas.plain(self.schema.field(name).type))
            for name, column in zip(columns, table.columns, strict=True)
            if self._stored[name].name != name
        }
        return [pa.table({n: named[n] if n in named else table[n] for n in columns})]

    def at(self, snapshot: Any) -> Adapter:
        return Adapter(DeltaTable(self._folder, snapshot))

    def name(self, split: Split) -> str:
        return f"row group {split.group} of {split.file.name}"

    def _stored_name(self, name: str) -> str:
        return str(self._stored[name].name) if name in self._stored else name


def _row_groups(file: File, partition: Any, mask: Any) -> Iterator[Split]:
    start = 0
    for group, rows in enumerate(rowgroups.row_counts(file)):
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
