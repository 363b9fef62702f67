"""Matches the columns of a Delta data file to the table's, by name or by the column mapping."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from feedline.datasets._tables import schemas

_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_ID = b"delta.columnMapping.id"
_PARQUET_ID = b"PARQUET:field_id"


class ColumnMapping:
    def __init__(self, table: Any) -> None:
        setting = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        self.mode = setting.lower()
        if self.mode not in ("none", "name", "id"):
            raise ValueError(f"The Delta table has an unknown column mapping mode, {setting!r}")

    def match(self, stored: Iterable[Any], fields: Iterable[Any]) -> dict[str, Any]:
        """For each of the file's fields that is one of these, the same field under table names."""
        wanted = {self._key_in_table(field): field for field in fields}
        return {
            own.name: own.with_name(field.name).with_type(self._renamed(own.type, field.type))
            for own in stored
            if (field := wanted.get(self._key_in_file(own))) is not None
        }

    def check(self, stored: Any, file: str) -> None:
        if self.mode == "id" and all(self._key_in_file(field) is None for field in stored):
            raise ValueError(
                f"The Delta table finds its columns by id, but the columns of {file} have no ids"
            )

    def _key_in_table(self, field: Any) -> Any:
        if self.mode == "id":
            return field.metadata[_ID]
        physical = (field.metadata or {}).get(_PHYSICAL_NAME) if self.mode == "name" else None
        name = field.name if physical is None else physical.decode()
        return name.lower()  # Delta's names are not case sensitive.

    def _key_in_file(self, field: Any) -> Any:
        return (field.metadata or {}).get(_PARQUET_ID) if self.mode == "id" else field.name.lower()

    def _renamed(self, stored: Any, kind: Any) -> Any:
        """The file's type, with the table's names at every depth."""
        if pa.types.is_struct(stored) and pa.types.is_struct(kind):
            known = self.match(stored, kind)
            # A dropped field must not be taken for a later one that has its name.
            return pa.struct([known.get(f.name, f.with_name(f"\0{f.name}")) for f in stored])
        if pa.types.is_map(stored) and pa.types.is_map(kind):
            key = self._renamed(stored.key_type, kind.key_type)
            item = self._renamed(stored.item_type, kind.item_type)
            return pa.map_(stored.key_field.with_type(key), stored.item_field.with_type(item))
        if schemas.is_list(stored) and schemas.is_list(kind):
            item = self._renamed(stored.value_type, kind.value_type)
            if item != stored.value_type:
                return schemas.list_like(stored, stored.value_field.with_type(item))
        return stored
