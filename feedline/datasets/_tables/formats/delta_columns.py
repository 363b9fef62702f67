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
        wanted = {key: field for field in fields for key in self._keys_in_table(field)}
        return {
            own.name: own.with_name(field.name).with_type(self._renamed(own.type, field.type))
            for own in stored
            if (field := wanted.get(self._key_in_file(own))) is not None
        }

    def check(self, stored: Any, schema: Any, file: str) -> None:
        """Refuses a file whose columns would all come as nulls for want of ids."""
        if (
            self.mode == "id"
            and not any(map(_id_in_file, stored))
            and not self.match(stored, schema)
        ):
            raise ValueError(
                f"The Delta table finds its columns by id, but the columns of {file} have no ids"
            )

    def _keys_in_table(self, field: Any) -> list[bytes | str]:
        """The field's name in the files, and its id if the table maps by id."""
        physical = (field.metadata or {}).get(_PHYSICAL_NAME) if self.mode != "none" else None
        name = field.name if physical is None else physical.decode()
        name = name.lower()  # Delta's names are not case sensitive.
        return [name, field.metadata[_ID]] if self.mode == "id" else [name]

    def _key_in_file(self, field: Any) -> bytes | str:
        """As in deltalake, a field that has no id is found by its name."""
        name: str = field.name.lower()
        return (_id_in_file(field) or name) if self.mode == "id" else name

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


def _id_in_file(field: Any) -> bytes | None:
    number: bytes | None = (field.metadata or {}).get(_PARQUET_ID)
    return number
