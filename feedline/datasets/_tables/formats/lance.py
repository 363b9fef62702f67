"""Lance. Fragments can be huge but can be read from any row, so splits are stretches of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import lance

from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.stores import StorageOptions, for_object_store

_SPLIT_BYTES = 8 << 20
_MOST_ROWS = 1 << 16

Split = tuple[int, int, int]  # fragment, first live row, rows


def open_table(path: str, options: StorageOptions) -> Any:
    return lance.dataset(path, storage_options=for_object_store(path, options) or None)


def options_of(table: Any) -> StorageOptions:
    return table._storage_options or {}


class Adapter(TableAdapter):
    fork_safe = False

    def __init__(self, table: Any) -> None:
        self._table = table.checkout_version(table.version)  # Writing would change the user's own.
        self.schema, self.snapshot = table.schema, table.version
        self._storage_options = options_of(table)
        self.read_ahead = 3 if "://" in table.uri else 0

    def splits(self, filter: Any) -> Iterator[Split]:
        for fragment in self._table.get_fragments():
            size = sum(file.file_size_bytes or 0 for file in fragment.data_files())
            step = max(1, min(_MOST_ROWS, _SPLIT_BYTES * fragment.physical_rows // max(size, 1)))
            rows = fragment.count_rows()
            for start in range(0, rows, step):
                yield fragment.fragment_id, start, min(step, rows - start)

    def count(self, split: Split) -> int:
        return split[2]

    def read(self, split: Split, columns: Sequence[str]) -> list[Any]:
        return self.head(split, columns, split[2])

    def head(self, split: Split, columns: Sequence[str], rows: int) -> list[Any]:
        fragment = self._table.get_fragment(split[0])
        # Lance reads a name as a path into structs, unless it is quoted.
        names = [f"`{name}`" if "." in name else name for name in columns]
        return [fragment.to_table(names, offset=split[1], limit=rows).rename_columns(list(columns))]

    def at(self, snapshot: Any) -> Adapter:
        return Adapter(self._table.checkout_version(snapshot))

    def name(self, split: Split) -> str:
        return f"the rows from {split[1]} of Lance fragment {split[0]}"
