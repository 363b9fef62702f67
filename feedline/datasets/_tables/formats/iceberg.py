"""Apache Iceberg. A split is a data file, with the delete files that apply to it."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import ArrowScan, schema_to_pyarrow
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan

from feedline.datasets._storage import File, find
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.stores import StorageOptions, files_at


def open_table(path: str, options: StorageOptions) -> Any:
    """Avoids `StaticTable`, which imports whatever class the table's own properties name."""
    if not path.partition("?")[0].endswith(".metadata.json"):
        path = f"{path}/metadata/{_hinted_version(path, options)}"
    files = _Files(options)
    return DataScan(FromInputFile.table_metadata(files.new_input(path)), files)


def options_of(table: Any) -> StorageOptions:
    return dict(table.io.properties)


def _hinted_version(path: str, options: StorageOptions) -> str:
    for file in files_at(f"{path}/metadata/version-hint.text", options):
        hint = file.read(0, file.size).decode().strip().removesuffix(".metadata.json")
        return f"{'v' if hint.isdigit() else ''}{hint}.metadata.json"
    raise ValueError(
        f"Only its catalog knows the current version of the Iceberg table at {path}. Pass "
        "catalog.load_table(...), or the path of a .metadata.json file"
    )


class _Files:
    """As much of pyiceberg's `FileIO` as reading needs, on our own storage layer."""

    def __init__(self, options: StorageOptions) -> None:
        self._options = options
        self.properties: dict[str, str] = {}

    def new_input(self, location: str) -> _Input:
        return _Input(find(re.sub(r"^file:(//)?", "", location), (), self._options, "table")[0])


class _Input:
    def __init__(self, file: File) -> None:
        self._file, self.location = file, file.name

    def open(self, seekable: bool = True) -> Any:
        return self._file.open()


class Adapter(TableAdapter):
    """Of a table, or of a scan of one, whose snapshot, filter and columns then apply."""

    fork_safe = False  # It keeps a pool of threads.

    def __init__(self, table: Any) -> None:
        scan = table if isinstance(table, DataScan) else table.scan()
        if scan.limit is not None:
            raise ValueError("Give limit= to the TableDataset, not to the Iceberg scan")
        snapshot = scan.snapshot()
        self.snapshot = None if snapshot is None else str(snapshot.snapshot_id)  # too long for JSON
        # A scan holds its catalog, which doesn't pickle.
        self._metadata, self._io = scan.table_metadata, scan.io
        self._filter, self._case_sensitive = scan.row_filter, scan.case_sensitive
        self._selected = scan.selected_fields
        pinned = None if scan.snapshot_id is None else snapshot.schema_id
        self._project(self._metadata.current_schema_id if pinned is None else pinned)
        self._tasks = _planned(scan)
        self._storage_options = options_of(scan)
        self.read_ahead = 1 if re.match(r"(?!file)\w+://", self._metadata.location) else 0

    def splits(self, filter: Any) -> list[Any]:
        return self._tasks

    def count(self, split: Any) -> int | None:
        whole = not split.delete_files and split.residual == AlwaysTrue()
        return int(split.file.record_count) if whole else None

    def read(self, split: Any, columns: Sequence[str]) -> Any:
        projection = self._projection.select(*columns)
        scan = ArrowScan(self._metadata, self._io, projection, self._filter, self._case_sensitive)
        return scan.to_record_batches([split])

    def at(self, snapshot: Any) -> Adapter:
        """The columns stay, although pyiceberg would go back to the snapshot's own."""
        scan = DataScan(
            self._metadata, self._io, self._filter, ("*",), self._case_sensitive, int(snapshot)
        )
        if scan.snapshot() is None:
            raise ValueError("the table's metadata doesn't list it")
        older = copy.copy(self)
        older.snapshot, older._tasks = str(snapshot), _planned(scan)
        return older

    def name(self, split: Any) -> str:
        return str(split.file.file_path)

    def _with_schema(self, schema_id: int | None) -> Adapter:
        if schema_id is None:
            # An older checkpoint names no schema. Use the snapshot's if columns were added since.
            schema_id = self._metadata.snapshot_by_id(int(self.snapshot or 0)).schema_id
            if schema_id is None or self._projection.field_ids <= self._schema(schema_id).field_ids:
                return self
        earlier = copy.copy(self)
        with suppress(ValueError):  # The scan selects a column by a newer name.
            earlier._project(schema_id)
        return earlier

    def _schema(self, schema_id: int) -> Any:
        if (schema := self._metadata.schema_by_id(schema_id)) is None:
            raise LookupError(f"the table's metadata has no schema {schema_id}")
        return schema

    def _project(self, schema_id: int) -> None:
        schema = self._schema(schema_id)
        if "*" not in self._selected:
            schema = schema.select(*self._selected, case_sensitive=self._case_sensitive)
        self._schema_id, self._projection = schema_id, schema
        self.schema = schema_to_pyarrow(schema, include_field_ids=False)


def _planned(scan: Any) -> list[Any]:
    return sorted(scan.plan_files(), key=lambda task: task.file.file_path)
