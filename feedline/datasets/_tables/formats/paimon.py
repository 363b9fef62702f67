"""Apache Paimon. Its own splits, each of which merges the files that share its keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pypaimon.schema.data_types import PyarrowFieldParser
from pypaimon.table.file_store_table import FileStoreTable

from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.stores import StorageOptions, translated

_OPTIONS = {
    "s3": {
        "key": "fs.s3.accessKeyId",
        "secret": "fs.s3.accessKeySecret",
        "token": "fs.s3.securityToken",
        "endpoint_url": "fs.s3.endpoint",
        "region_name": "fs.s3.region",
    },
    "gs": {"project": "gcs.project-id"},
}


def open_table(path: str, options: StorageOptions) -> Any:
    settings = translated(path, options, _OPTIONS)
    if "fs.s3.endpoint" in settings:  # As s3fs does. Few such servers have a name for each bucket.
        settings["fs.s3.path.style.access"] = "true"
    return FileStoreTable.from_path(path, settings)


def options_of(table: Any) -> StorageOptions:
    properties: Any = getattr(table.file_io, "properties", None)
    return dict(properties.to_map() if hasattr(properties, "to_map") else properties or {})


class Adapter(TableAdapter):
    fork_safe = False  # It has native readers and clients with threads of their own.

    def __init__(self, table: Any) -> None:
        plan = table.new_read_builder().new_scan().plan()
        # The splits name their files, so later writes don't change what is read.
        self._table, self.snapshot = table, plan.snapshot_id
        self._splits = sorted(plan.splits(), key=lambda split: [f.file_name for f in split.files])
        self.schema = PyarrowFieldParser.from_paimon_schema(table.fields)
        self._schema_id = table.table_schema.id
        self._storage_options = options_of(table)
        self.read_ahead = 1 if "://" in table.table_path else 0

    def splits(self, filter: Any) -> list[Any]:
        return self._splits

    def count(self, split: Any) -> int | None:
        rows: int | None = split.merged_row_count()  # Its row_count includes overwritten rows.
        return rows

    def read(self, split: Any, columns: Sequence[str]) -> Any:
        reader = self._table.new_read_builder().with_projection(list(columns)).new_read()
        return reader.to_arrow_batch_reader([split], parallelism=1)

    def at(self, snapshot: Any) -> Adapter:
        """The columns stay, although `copy` would go back to the snapshot's own."""
        return Adapter(self._table.copy_without_time_travel({"scan.snapshot-id": str(snapshot)}))

    def name(self, split: Any) -> str:
        return f"the Paimon split of {split.files[0].file_name}"

    def _with_schema(self, schema_id: int | None) -> Adapter:
        table = self._table
        if schema_id is None:
            # An older checkpoint names no schema. Use the snapshot's if columns were added since.
            then = table.copy({"scan.snapshot-id": str(self.snapshot)})
            is_covered = {f.id for f in table.fields} <= {f.id for f in then.fields}
            return self if is_covered else Adapter(then)
        if schema_id == self._schema_id:
            return self
        if (schema := table.schema_manager.get_schema(schema_id)) is None:
            raise LookupError(f"the table has no schema {schema_id}")
        options = {**table.table_schema.options, "scan.snapshot-id": str(self.snapshot)}
        place = table.file_io, table.identifier, table.table_path
        return Adapter(FileStoreTable(*place, schema.copy(options), table.catalog_environment))
