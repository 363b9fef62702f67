"""Makes chunks from different files and libraries agree on their columns and types."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

types = pa.types


def is_list(kind: Any) -> bool:
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
    return isinstance(kind, (*lists, pa.LargeListViewType)) and not types.is_map(kind)


def width(kind: Any) -> float | None:
    """Bytes for each value, if they all take the same."""
    try:
        return float(kind.bit_width / 8)
    except ValueError:
        return None


def plain(kind: Any, large: bool = False) -> Any:
    """The type without encodings, which differ between writers and chunks, or `not null`."""
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain(kind.value_type, large)
    if types.is_string_view(kind) or (large and types.is_string(kind)):
        return pa.large_string()
    if types.is_binary_view(kind) or (large and types.is_binary(kind)):
        return pa.large_binary()
    if types.is_struct(kind):
        return pa.struct([(field.name, plain(field.type, large)) for field in kind])
    if not is_list(kind):
        return kind
    item = plain(kind.value_type, large)
    return pa.large_list(item) if large and types.is_list(kind) else list_like(kind, item)


def list_like(kind: Any, item: Any) -> Any:
    """The same kind of list, with another type of item."""
    if types.is_fixed_size_list(kind):
        return pa.list_(item, kind.list_size)
    return pa.list_(item) if types.is_list(kind) else pa.large_list(item)


def require_columns(argument: str, names: Iterable[Any], schema: Any) -> None:
    present = set(schema.names)
    for name in names:
        if name in present:
            continue
        is_field = any(str(name).startswith(f"{column}.") for column in present)
        advice = ". A field is a column of its own only if columns= names it" if is_field else ""
        raise ValueError(f"{argument} names {name!r}, but the columns are {schema.names}{advice}")


def unify(
    schemas: Sequence[tuple[str, Any]], needed: Callable[[str], bool] = lambda name: True
) -> Any:
    """One schema for files with these names and schemas: every column, at its widest type.

    A column that has no such type is an error if it is `needed`, and otherwise left out.
    """
    merged: dict[str, tuple[Any, str]] = {}  # with the file that last changed it
    left_out = set()
    before = None
    for file, schema in schemas:
        if before is not None and schema.equals(before):
            continue
        before = schema
        if len(set(schema.names)) < len(schema):
            raise ValueError(f"{file} has two columns of the same name: {schema.names}")
        for field in schema:
            kind = plain(field.type)
            old, origin = merged.setdefault(field.name, (kind, file))
            if (new := _wider(old, kind)) is None:
                if needed(field.name):
                    raise ValueError(
                        f"Column {field.name!r} is {old} in {origin}, but {kind} in {file}"
                    )
                left_out.add(field.name)
            elif new != old:
                merged[field.name] = new, file
    return pa.schema([(name, kind) for name, (kind, _) in merged.items() if name not in left_out])


def _wider(one: Any, other: Any) -> Any:
    if one == other:
        return one
    for pair in ((one, other), (_in_utc(one), _in_utc(other))):
        with suppress(pa.ArrowException):
            both = [pa.schema([("", kind)]) for kind in pair]
            return pa.unify_schemas(both, promote_options="permissive").field(0).type
    return None


def _in_utc(kind: Any) -> Any:
    """A timestamp with a zone is stored in UTC, so this changes no value."""
    if types.is_timestamp(kind) and kind.tz is not None:
        return pa.timestamp(kind.unit, "UTC")
    if types.is_struct(kind):
        return pa.struct([field.with_type(_in_utc(field.type)) for field in kind])
    if types.is_map(kind):
        return pa.map_(_in_utc(kind.key_type), _in_utc(kind.item_type))
    return list_like(kind, _in_utc(kind.value_type)) if is_list(kind) else kind


def conform(chunk: Any, schema: Any) -> Any:
    """A table of just these columns and types. A cast that would change a value is an error."""
    table = pa.table(chunk)
    if table.schema.equals(schema):
        return table
    require_columns("the dataset", schema.names, table.schema)
    columns = []
    for field in schema:
        try:
            chunks = [_cast(array, field.type) for array in table[field.name].chunks]
        except pa.ArrowException as error:
            raise ValueError(f"Column {field.name!r} doesn't fit {field.type}: {error}") from None
        columns.append(pa.chunked_array(chunks, field.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _cast(array: Any, kind: Any) -> Any:
    if array.type == kind:
        return array
    if types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if types.is_run_end_encoded(array.type):
        return _cast(pc.run_end_decode(array), kind)
    if types.is_dictionary(array.type):
        return _cast(array.dictionary, kind).take(array.indices)
    nulls = array.is_null() if array.null_count else None
    # Arrow's own casts of these depend on its version, and on the order of a struct's fields.
    if types.is_struct(array.type) and types.is_struct(kind):
        found = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        fields = [_cast(found.get(f.name, pa.nulls(len(array))), f.type) for f in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=nulls)
    if is_list(array.type) and (types.is_list(kind) or types.is_large_list(kind)):
        items = _cast(array.flatten(), kind.value_type)
        return lists_like(array, items, types.is_large_list(kind))
    if types.is_map(array.type) and types.is_map(kind):
        return _cast_map(array, kind)
    return array.cast(kind)


def _cast_map(array: Any, kind: Any) -> Any:
    """Cast the map as a list of structs. Their fields match by name, so they keep their names."""
    names = array.type.key_field.name, array.type.item_field.name
    entry = pa.struct(zip(names, (kind.key_type, kind.item_type), strict=True))
    lists = _cast(array.cast(pa.list_(array.type.field(0))), pa.list_(entry))
    nulls = np.append(array.is_null().to_numpy(zero_copy_only=False), False)
    offsets = pa.array(lists.offsets.to_numpy(), mask=nulls)
    return pa.MapArray.from_arrays(offsets, *lists.values.flatten(), type=kind)


def lists_like(lists: Any, items: Any, large: bool) -> Any:
    """Lists of these items, with the same lengths and nulls as `lists`."""
    offsets = pa.array(np.r_[0, np.cumsum(lengths_of(lists))], pa.int64() if large else pa.int32())
    nulls = lists.is_null() if lists.null_count else None
    return (pa.LargeListArray if large else pa.ListArray).from_arrays(offsets, items, mask=nulls)


def lengths_of(lists: Any) -> np.ndarray[Any, Any]:
    """The length of each list. A null list has length 0."""
    lengths = pc.list_value_length(lists)
    return np.asarray(lengths.fill_null(0) if lengths.null_count else lengths, np.int64)


def joined(column: Any) -> Any:
    """A chunked array as one array."""
    if column.num_chunks == 1:
        return column.chunk(0)
    if not column.num_chunks:
        return pa.nulls(0, column.type)
    try:
        return pa.concat_arrays(column.chunks)
    except pa.ArrowInvalid:  # Its offsets have outgrown 32 bits.
        return pa.concat_arrays([_cast(part, plain(part.type, True)) for part in column.chunks])
