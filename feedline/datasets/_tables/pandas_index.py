"""The index that pandas keeps in a file's metadata, not in a column, when it is a range."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

UNNAMED = "__index_level_0__"  # as a column, which any other index is


class RangeIndex(NamedTuple):
    name: str
    values: range

    def filled_in(self, tables: Iterable[Any], first_row: int) -> Iterator[Any]:
        """Consecutive rows of the file, with the index in place of its column of nulls."""
        for table in tables:
            part = self.values[first_row : first_row + len(table)]
            column = pa.array(np.arange(len(part), dtype=np.int64) * part.step + part.start)
            yield table.set_column(table.column_names.index(self.name), self.name, column)
            first_row += len(table)


def range_index(schema: Any, rows: int) -> RangeIndex | None:
    try:
        (index,) = schema.pandas_metadata["index_columns"]
        name = UNNAMED if index["name"] is None else str(index["name"])
        values = range(index["start"], index["stop"], index["step"])
    except (TypeError, ValueError, KeyError):
        return None
    # A part of a frame may carry the whole frame's metadata.
    return RangeIndex(name, values) if len(values) == rows and name not in schema.names else None
