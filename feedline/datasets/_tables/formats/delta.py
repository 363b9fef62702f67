"""Delta Lake. deltalake reads the log and the deletion vectors, and we read the files it lists.

Its own scan can't be used for the rows: it has no fixed order, and can't read just one file.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote
from urllib.request import url2pathname

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.fs import DeltaStorageHandler

from feedline.datasets._storage import File, redact
from feedline.datasets._storage.local import LocalFile
from feedline.datasets._tables import footers, rowgroups
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.footer_layout import FooterLayout
from feedline.datasets._tables.formats.delta_columns import ColumnMapping
from feedline.datasets._tables.pruning import Pruner
from feedline.datasets._tables.stores import StorageOptions, for_object_store

# Any other feature may change what a data file means, even if deltalake knows it.
_READER_FEATURES = {
    "catalogManaged",
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}


def open_table(path: str, options: StorageOptions) -> Any:
    return DeltaTable(path, storage_options=for_object_store(path, options) or None)


def options_of(table: Any) -> StorageOptions:
    return table._storage_options or {}


class Split(NamedTuple):
    file: File
    layout: FooterLayout | None
    group: int
    rows: int
    partition: dict[str, Any]
    live: Any  # a mask, if the file has a deletion vector


class Adapter(TableAdapter):
    def __init__(self, table: Any) -> None:
        _check_features(table)
        self._uri, self.snapshot = table.table_uri.rstrip("/"), table.version()
        self._storage_options = options_of(table)
        self.fork_safe = self._uri.startswith("file:")  # Its client for stores can't be forked.
        self.read_ahead = 0 if self.fork_safe else rowgroups.READ_AHEAD
        self.schema = pa.schema(table.schema().to_arrow())
        self._mapping = ColumnMapping(table)

        actions = pa.table(table.get_add_actions()).sort_by("path")
        places = [_resolved(self._uri, path) for path in actions["path"].to_pylist()]
        files = self._files(places, actions["size_bytes"].to_pylist())
        masks = _deletion_masks(table, self._uri, places, actions)
        partitions = self._partitions(table, actions)

        def splits_of(number: int) -> list[Split]:
            file = files[number]
            footer = footers.whole(file)
            self._mapping.check(footer.schema, self.schema, file.name)
            layout = footers.layout_of(file, footer, len(files))
            groups = _live_rows(file, footer.row_counts(), masks[number])
            return [
                Split(file, layout, group, rows, partitions[number], live)
                for group, (rows, live) in enumerate(groups)
            ]

        self._splits = [split for found in footers.for_each(files, splits_of) for split in found]

    def splits(self, filter: Any) -> list[Split]:
        if filter is None or self._mapping.mode != "none":  # The statistics go by other names.
            return self._splits
        partitions = {split.file: split.partition for split in self._splits}
        files, pruner = list(partitions), Pruner(filter, self.schema, partitions_win=True)

        def groups_of(number: int) -> set[int]:
            file = files[number]
            return set(pruner.groups(file, partitions[file]))

        kept = dict(zip(files, footers.for_each(files, groups_of), strict=True))
        return [split for split in self._splits if split.group in kept[split.file]]

    def count(self, split: Split) -> int:
        return split.rows

    def read(self, split: Split, columns: Sequence[str]) -> Iterator[Any]:
        return self.head(split, columns, split.rows)

    def head(self, split: Split, columns: Sequence[str], rows: int) -> Iterator[Any]:
        file, layout, group, _, partition, live = split
        stored = rowgroups.RowGroup(file, layout, group)
        wanted = [self.schema.field(name) for name in columns if name not in partition]
        fields = self._mapping.match(stored.schema, wanted)
        start = 0
        for chunk in stored.read(list(fields), rows if live is None else len(live), True):
            arrays = {field.name: _as_type(chunk[own], field.type) for own, field in fields.items()}
            table = rowgroups.completed(arrays, len(chunk), columns, partition)
            yield table if live is None else table.filter(live.slice(start, len(chunk)))
            start += len(chunk)

    def at(self, snapshot: Any) -> Adapter:
        return Adapter(DeltaTable(self._uri, snapshot, self._storage_options or None))

    def name(self, split: Split) -> str:
        return f"row group {split.group} of {split.file.name}"

    def _partitions(self, table: Any, actions: Any) -> list[dict[str, Any]]:
        """Each file's partition values, under the table's names for the columns."""
        names = table.metadata().partition_columns
        if not names or not len(actions):
            return [{}] * len(actions)
        return [{name: row[name] for name in names} for row in actions["partition"]]

    def _files(self, places: list[str], sizes: list[int]) -> list[File]:
        root = _resolved(self._uri, "").rstrip("/") + "/"
        is_local = root.startswith("file:")
        for place in places:
            if not place.startswith("file:" if is_local else root):
                raise ValueError(
                    f"The Delta table lists {redact(place)}, which is outside its own storage, as "
                    "in a shallow clone. Read the original table, or make a deep clone"
                )
        if is_local:
            return [LocalFile(url2pathname(quote(p.removeprefix("file:"), "/:"))) for p in places]
        known = {place.removeprefix(root): size for place, size in zip(places, sizes, strict=True)}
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


def _check_features(table: Any) -> None:
    features = table.protocol().reader_features or ()
    if unknown := [f for f in features if f.removesuffix("-preview") not in _READER_FEATURES]:
        raise ValueError(
            f"The Delta table at {redact(table.table_uri)} needs the reader features {unknown}, "
            "which feedline doesn't support"
        )


def _resolved(root: str, path: str) -> str:
    """One spelling for each file. The log names it by a URI, which may be relative to the table."""
    if not re.match(r"[A-Za-z][\w+.-]*:/", path):
        path = f"file:{path}" if path.startswith("/") else f"{root}/{path}"
    scheme, _, rest = path.partition(":")
    slashes = "/" if scheme == "file" else "//"
    return f"{scheme}:{slashes}{posixpath.normpath(unquote(rest).lstrip('/'))}"


def _deletion_masks(table: Any, root: str, places: list[str], actions: Any) -> list[Any]:
    """For each file, a mask that is true at its live rows, or None if none is deleted."""
    vectors = pa.table(table.deletion_vectors())
    uris = vectors["filepath"].to_pylist()
    found = {_resolved(root, uri): mask.values for uri, mask in zip(uris, vectors[1], strict=True)}
    masks = [found.pop(place, None) for place in places]
    if found:
        raise ValueError(f"found no file for the deletion vector of {redact(next(iter(found)))}")
    if "deletion_vector" in actions.column_names:
        listed = actions["deletion_vector"].to_pylist()
        for place, mask, vector in zip(places, masks, listed, strict=True):
            expected = vector["cardinality"] if vector else 0
            if (deleted := 0 if mask is None else mask.false_count) != expected:
                raise ValueError(
                    f"The Delta log says that {expected} rows of {redact(place)} are deleted, but "
                    f"its deletion vector has {deleted}"
                )
    return masks


def _live_rows(file: File, counts: list[int], mask: Any) -> Iterator[tuple[int, Any]]:
    """For each row group, its number of live rows and its part of the mask."""
    if mask is None:
        yield from ((rows, None) for rows in counts)
        return
    if mask.slice(min(sum(counts), len(mask))).false_count:
        raise ValueError(f"The deletion vector of {file.name} names rows that the file lacks")
    start = 0
    for rows in counts:
        # A vector may end with its last deleted row.
        live = mask.slice(min(start, len(mask)), rows)
        live = pa.concat_arrays([live, pa.repeat(True, rows - len(live))])
        yield live.true_count, live
        start += rows


def _as_type(column: Any, kind: Any) -> Any:
    """The same values, under a type that differs only in the names of its fields."""
    if column.type == kind:
        return column
    parts = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    return pa.chunked_array([part.view(kind) for part in parts], kind)
