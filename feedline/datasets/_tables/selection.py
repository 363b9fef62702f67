"""What `columns=` names: whole columns, or fields inside them such as `features.values`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from feedline.datasets._tables import schemas

Path = tuple[str, ...]  # a column, and then a field at each depth


class Selection:
    """The chosen columns of a table.

    Attributes:
        schema: The chosen columns, under the names that the user gave.
        paths: Where each of them lies in the table.
        sources: The table's own columns that hold them.
    """

    def __init__(self, schema: Any, columns: Sequence[str] | None) -> None:
        if not (names := schema.names if columns is None else names_in(columns)):
            raise ValueError("there are no columns to read")
        fields = {field.name: field for field in schema}
        self.paths: dict[str, Path] = {}
        for name in names:
            if (path := _find(name, fields)) is None:
                raise ValueError(_not_found(name, schema))
            self.paths[name] = path
        if len(self.paths) < len(names):
            raise ValueError(f"column {max(names, key=names.count)!r} appears more than once")
        sources = dict.fromkeys(path[0] for path in self.paths.values())
        kinds = {name: schemas.plain(schema.field(name).type) for name in sources}
        self.sources = pa.schema(kinds.items())
        self.schema = pa.schema(
            [(name, _type_at(kinds[path[0]], path[1:])) for name, path in self.paths.items()]
        )
        self._is_nested = any(len(path) > 1 for path in self.paths.values())

    def take(self, table: Any) -> Any:
        """The chosen columns of a table that has the `sources`."""
        if not self._is_nested:
            return table.select(self.schema.names)
        columns = [
            pa.chunked_array([_values_at(part, inner) for part in table[name].chunks], field.type)
            for field, (name, *inner) in zip(self.schema, self.paths.values(), strict=True)
        ]
        return pa.Table.from_arrays(columns, schema=self.schema)


def names_in(columns: Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)


def _find(name: Any, fields: dict[str, Any]) -> Path | None:
    """Names may hold dots themselves, so the longest one that matches is tried first."""
    if name in fields:
        return (name,)
    outer = name
    while isinstance(outer, str) and "." in outer:
        outer = outer.rpartition(".")[0]
        inner = _fields_of(fields[outer].type) if outer in fields else {}
        if path := _find(name[len(outer) + 1 :], inner):
            return (outer, *path)
    return None


def _fields_of(kind: Any) -> dict[str, Any]:
    """The fields of a struct, or of the structs in a list."""
    while schemas.is_list(kind):
        kind = kind.value_type
    return {field.name: field for field in kind} if pa.types.is_struct(kind) else {}


def _not_found(name: Any, schema: Any) -> str:
    for field in schema:
        if str(name).startswith(f"{field.name}.") and _fields_of(field.type):
            return f"columns names {name!r}, but column {field.name!r} is {field.type}"
    return f"columns names {name!r}, but the columns are {schema.names}"


def _type_at(kind: Any, path: Sequence[str]) -> Any:
    if not path:
        return kind
    if pa.types.is_struct(kind):
        return _type_at(kind.field(path[0]).type, path[1:])
    return schemas.list_like(kind, _type_at(kind.value_type, path))


def _values_at(array: Any, path: Sequence[str]) -> Any:
    """A field is null wherever its struct is."""
    if not path:
        return array
    if pa.types.is_struct(array.type):
        return _values_at(array.flatten()[array.type.get_field_index(path[0])], path[1:])
    items = _values_at(array.flatten(), path)
    lists = schemas.lists_like(array, items, large=not pa.types.is_list(array.type))
    return lists.cast(schemas.list_like(array.type, items.type))
