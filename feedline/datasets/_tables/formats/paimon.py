"""Apache Paimon. Its own splits, each of which merges the files that share its keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pypaimon.schema.data_types import PyarrowFieldParser
from pypaimon.table.file_store_table import FileStoreTable

from feedline.datasets._tables.adapter import TableAdapter


def open_table(path: str) -> Any:
    return FileStoreTable.from_path(path)


class Adapter(TableAdapter):
    fork_safe = False  # It has native readers and clients with threads of their own.

    def __init__(self, table: Any) -> None:
        plan = table.new_read_builder().new_scan().plan()
        # The splits name their files, so they are the pin.
        self._table, self.snapshot = table, plan.snapshot_id
        self._splits = sorted(plan.splits(), key=lambda split: [f.file_name for f in split.files])
        self.schema = PyarrowFieldParser.from_paimon_schema(table.fields)

    def splits(self, filter: Any) -> list[Any]:
        return self._splits

    def count(self, split: Any) -> int | None:
        rows: int | None = split.merged_row_count()  # Its row_count includes overwritten rows.
        return rows

    def read(self, split: Any, columns: Sequence[str]) -> Any:
        reader = self._table.new_read_builder().with_projection(list(columns)).new_read()
        return reader.to_arrow_batch_reader([split], parallelism=1)

    def at(self, snapshot: Any) -> Adapter:
        return Adapter(self._table.copy({"scan.snapshot-id": str(snapshot)}))

    def name(self, split: Any) -> str:
        return f"the Paimon split of {split.files[0].file_name}"
