"""What `filter=` means, which columns it needs, and which rows pass it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import acero

from feedline.datasets._tables.selection import names_in


def expression(filter: Any) -> Any:
    if filter is None or isinstance(filter, pc.Expression):
        return filter
    if isinstance(filter, tuple) and filter and isinstance(filter[0], str):
        filter = [filter]
    try:
        if isinstance(filter, (str, bytes)):
            raise TypeError("a string of SQL or Python isn't accepted")
        return pq.filters_to_expression(filter)
    except (TypeError, ValueError, IndexError) as error:
        raise TypeError(
            'filter must be a pyarrow expression, or tuples such as [("year", ">=", 2020)], '
            f"got {filter!r:.80}: {error}"
        ) from None


def may_need(columns: Sequence[str] | None, filter: Any) -> Callable[[str], bool]:
    """Tells, before there is a schema, whether a column is chosen or may be in the filter."""
    if columns is None:
        return lambda name: True
    chosen = [f"{name}." for name in names_in(columns)]
    tested = "" if filter is None else str(expression(filter))
    return lambda name: name in tested or any(path.startswith(f"{name}.") for path in chosen)


def binds(filter: Any, schema: Any) -> bool:
    """Whether these columns are enough to evaluate the filter."""
    try:
        _filtered(schema.empty_table(), filter)
    except pa.ArrowException:
        return False
    return True


def tested_by(filter: Any, schema: Any) -> Any:
    """The columns that the filter needs, which pyarrow has no way to list."""
    if filter is None:
        return pa.schema([])
    try:
        _filtered(schema.empty_table(), filter)
    except pa.ArrowException as error:
        why = str(error).partition("\n")[0]
        raise ValueError(
            f"filter {filter} doesn't suit the columns {schema.names}: {why}"
        ) from None
    text = str(filter)
    named = [field for field in schema if field.name in text]
    if not binds(filter, pa.schema(named)):
        return schema
    return pa.schema(
        [f for f in named if not binds(filter, pa.schema([g for g in named if g is not f]))]
    )


def retyped(schema: Any, types: Mapping[str, Any]) -> Any:
    return pa.schema([(field.name, types.get(field.name, field.type)) for field in schema])


def passing(table: Any, filter: Any, constants: Mapping[str, Any]) -> Any:
    """The rows that pass. The filter sees the `constants` in place of the columns so named."""
    if not constants:
        return _filtered(table, filter)
    names = table.column_names
    table = table.rename_columns([f"\0{name}" if name in constants else name for name in names])
    for name, value in constants.items():
        table = table.append_column(name, pa.repeat(value, len(table)))
    return _filtered(table, filter).select(range(len(names))).rename_columns(names)


def _filtered(table: Any, filter: Any) -> Any:
    """On this thread alone, which also keeps the rows in order."""
    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("filter", acero.FilterNodeOptions(filter)),
    ]
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False)
