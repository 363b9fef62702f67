"""An Arrow table in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from feedline.datasets._tables.adapter import TableAdapter

# Rows to a split. Checkpoints depend on it, so it can't follow the table's chunks or its bytes.
_ROWS = 4096


class ArrowTable(TableAdapter):
    def __init__(self, table: Any) -> None:
        self._table, self.schema = table, table.schema

    def splits(self, filter: Any) -> range:
        return range(0, len(self._table), _ROWS)

    def count(self, split: int) -> int:
        return min(_ROWS, len(self._table) - split)

    def read(self, split: int, columns: Sequence[str]) -> list[Any]:
        return [self._table.select(columns).slice(split, _ROWS)]

    def name(self, split: int) -> str:
        return f"the table's rows from {split}"
