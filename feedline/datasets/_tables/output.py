"""Makes batches from a decoded window, in the form that the user asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline._batches.collate import Allocate
from feedline._random.permutation import Indices
from feedline._system.checks import choice
from feedline.datasets._blocks import Batcher, Places
from feedline.datasets._tables import convert, schemas
from feedline.datasets._tables.codecs import Codec, chosen_codecs
from feedline.datasets._tables.nesting import Array, Rule

_CACHE_LINE = 64
_MOST_JOINED_BYTES = (1 << 31) - 1  # Arrow's usual offsets have 32 bits.
_NOT_DENSE = ("pad", "ragged")


class Output:
    def __init__(
        self,
        schema: Any,
        *,
        transform: Callable[[Any], Any] | None,
        batch_format: str,
        to_tensor_fn: Callable[[Any], Any] | None,
        lists: str | Mapping[str, str],
        pad_value: Any,
        mask_nulls: bool | Collection[str],
        fill_nulls: Any,
        codecs: Mapping[str, Any] | None,
        stored_codecs: Mapping[str, Codec],
    ) -> None:
        choice("batch_format", batch_format, ("numpy", "pyarrow", "row"))
        for name, function in (("transform", transform), ("to_tensor_fn", to_tensor_fn)):
            if not (function is None or callable(function)):
                raise TypeError(f"{name} must be callable, got {function!r:.80}")
        if to_tensor_fn is not None and batch_format == "row":
            raise ValueError(
                'to_tensor_fn takes a RecordBatch, so it can\'t be used with batch_format="row"'
            )
        self._format = "pyarrow" if to_tensor_fn is not None else batch_format
        self._steps = [step for step in (to_tensor_fn, transform) if step is not None]
        self._rules = _rules(schema, lists, pad_value, mask_nulls, fill_nulls)
        if self._format != "numpy" and any(rule != Rule() for rule in self._rules.values()):
            raise ValueError(
                "lists, pad_value, mask_nulls and fill_nulls apply only to the conversion to "
                'NumPy. Use them with batch_format="numpy", and without to_tensor_fn.'
            )
        if self._format == "pyarrow" and codecs:
            raise ValueError(
                "codecs make NumPy arrays, which a RecordBatch can't hold. Leave out codecs, or "
                'use batch_format="numpy" without to_tensor_fn.'
            )
        self._codecs = chosen_codecs(schema, stored_codecs, codecs)

        self.by_row = self._format == "row"
        self.users_functions = [*self._steps, *filter(callable, (codecs or {}).values())]
        pads = any(rule.lists == "pad" for rule in self._rules.values())
        self.costly = bool(self._steps or self._codecs or pads or self.by_row)
        if self._format == "numpy":  # Finds clashing names now.
            nothing = [(field.name, pa.nulls(0, field.type)) for field in schema]
            self._columns(nothing, np.empty(0, np.int64), slice(0), np.empty)

    def batcher(self, chunks: list[Any], order: Indices | None) -> Batcher:
        table = pa.concat_tables(chunks)
        pending = dict(zip(table.column_names, table.columns, strict=True))
        rows = np.arange(len(table)) if order is None else order
        del table, chunks[:]  # Each column is freed as soon as it has been copied.
        arrays = ((name, _for_taking(pending.pop(name))) for name in list(pending))
        if self._format != "numpy":
            make = functools.partial(self._records, _record_taker(dict(arrays)), rows)
        else:
            columns = [(name, self._fastest_form(name, array, order)) for name, array in arrays]
            make = functools.partial(self._columns, columns, rows)
        return functools.partial(self._transformed, make) if self._steps else make

    def _fastest_form(self, name: str, array: Any, order: Indices | None) -> Any:
        if type(array) is _Chunks:
            return array
        rule = self._rules[name]
        adds_or_splits = rule.mask or (schemas.is_list(array.type) and rule.lists in _NOT_DENSE)
        view = None if adds_or_splits or name in self._codecs else convert.dense_view(array)
        if view is None:
            return array
        if order is None:
            return _Shuffled(view)
        # One narrow column stays in the cache while it is shuffled. All of them in turn don't.
        return _Shuffled(view.take(order, 0, mode="clip")) if view[0].nbytes < _CACHE_LINE else view

    def _columns(
        self, columns: list[tuple[str, Any]], order: Indices, places: Places, allocate: Allocate
    ) -> Any:
        batch: dict[str, Any] = {}
        rows = order[places]
        for name, column in columns:
            if type(column) is _Shuffled:
                values = column.values[places]
                batch[name] = out = allocate(values.shape, values.dtype)
                out[...] = values
                continue
            if type(column) is np.ndarray:
                out = allocate((len(rows), *column.shape[1:]), column.dtype)
                # With the default mode, NumPy would gather into a buffer and then copy.
                batch[name] = column.take(rows, 0, out, "clip")
                continue
            array, rule = column.take(rows), self._rules[name]
            if (codec := self._codecs.get(name)) is not None:
                entries = codec.column(array, name, rule, allocate)
            else:
                entries = convert.column(array, name, rule, allocate)
            convert.merge(batch, entries)
        return batch

    def _records(self, take: Any, order: Indices, places: Places, allocate: Allocate) -> Any:
        batch = take(order[places])
        if not self.by_row:
            return batch
        dicts = batch.to_pylist()
        for name, codec in self._codecs.items():
            for row in dicts:
                row[name] = codec.value(row[name], name)
        return dicts

    def _transformed(self, make: Batcher, places: Places, allocate: Allocate) -> Any:
        batch = make(places, allocate)
        for step in self._steps:
            batch = [_applied(step, row) for row in batch] if self.by_row else _applied(step, batch)
        return batch


class _Shuffled(NamedTuple):
    """A column that is already in the window's order."""

    values: Array


class _Chunks:
    """A column that is too large to join. pyarrow's own `take` would join it for every batch."""

    def __init__(self, column: Any) -> None:
        self._chunks = column.chunks
        self._starts = np.cumsum([0, *map(len, self._chunks)])

    def take(self, rows: Indices) -> Any:
        owners = np.searchsorted(self._starts, rows, "right") - 1
        parts = [
            self._chunks[n].take(rows[owners == n] - self._starts[n]) for n in np.unique(owners)
        ]
        places = np.argsort(np.argsort(owners, kind="stable"))
        return schemas.joined(pa.chunked_array(parts, self._chunks[0].type)).take(places)


def _record_taker(columns: dict[str, Any]) -> Callable[[Indices], Any]:
    """Return a function that takes the given rows of the columns, as a RecordBatch."""
    if any(type(column) is _Chunks for column in columns.values()):
        return lambda rows: pa.record_batch({name: c.take(rows) for name, c in columns.items()})
    take: Callable[[Indices], Any] = pa.record_batch(columns).take
    return take


def _for_taking(column: Any) -> Any:
    has_offsets = schemas.width(column.type) is None
    is_too_large = column.num_chunks > 1 and has_offsets and column.nbytes > _MOST_JOINED_BYTES
    return _Chunks(column) if is_too_large else schemas.joined(column)


def _applied(function: Callable[[Any], Any], value: Any) -> Any:
    if (result := function(value)) is None:
        raise TypeError(f"{getattr(function, '__name__', function)} returned None, not a batch")
    return result


def _rules(schema: Any, lists: Any, pad: Any, mask: Any, fill: Any) -> dict[str, Rule]:
    if isinstance(mask, str):
        mask = [mask]
    if not isinstance(mask, (bool, Collection)):
        raise TypeError(f"mask_nulls must be True, False or column names, got {mask!r:.80}")
    if not isinstance(mask, (bool, Mapping)):
        mask = dict.fromkeys(mask, True)
    rules = dict.fromkeys(schema.names, Rule())
    given = {
        "lists": ("lists", lists),
        "pad_value": ("pad", pad),
        "mask_nulls": ("mask", mask),
        "fill_nulls": ("fill", fill),
    }
    for argument, (field, value) in given.items():
        by_column = value if isinstance(value, Mapping) else dict.fromkeys(rules, value)
        schemas.require_columns(argument, by_column, schema)
        for name, setting in by_column.items():
            rules[name] = replace(rules[name], **{field: setting})
    for rule in rules.values():
        choice("lists", rule.lists, ("auto", "dense", *_NOT_DENSE))
    return rules
