"""Arrow arrays as NumPy arrays, with their masks and lengths."""

from __future__ import annotations

from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._batches.collate import Allocate
from feedline.datasets._tables import nesting
from feedline.datasets._tables.nesting import Array, Level, NullError, Rule
from feedline.datasets._tables.schemas import is_list, lengths_of

types = pa.types


def dense_view(array: Any) -> Array | None:
    """The array as one of NumPy's, if it holds numbers in even lists and nothing is null."""
    shape = [len(array)]
    while is_list(array.type) and not array.null_count:
        lengths = lengths_of(array)
        if not len(lengths) or (lengths != lengths[0]).any():
            return None
        shape.append(int(lengths[0]))
        array = array.flatten()
    values = None if array.null_count else _values(array)
    return None if values is None else values.reshape(shape)


def column(array: Any, name: str, rule: Rule, allocate: Allocate) -> dict[str, Any]:
    """The column under its name, and any masks and lengths under theirs."""
    try:
        return _Converter(rule, allocate).entries(array, name, name, ())
    except NullError as error:
        raise ValueError(f"{error}{_other_fields(array, name, rule)}") from None


def _other_fields(array: Any, name: str, rule: Rule) -> str:
    """Advice for a struct of which some fields can be read, such as one of Spark's vectors."""
    readable = []
    if types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            with suppress(ValueError):
                _Converter(rule, np.empty).entries(child, name, name, ())
                readable.append(f"{name}.{field.name}")
    return f". Or choose only the fields that you need: columns={readable}" if readable else ""


def merge(batch: dict[str, Any], entries: dict[str, Any]) -> None:
    if not batch.keys().isdisjoint(entries):
        name = next(name for name in entries if name in batch)
        raise ValueError(
            f"Column {name!r} has the name that another column's mask or lengths would get. Leave "
            "one of the two columns out of columns=, or don't mask or pad the other."
        )
    batch.update(entries)


def validity(array: Any) -> Array | None:
    """None if there is no null."""
    if not array.null_count:
        return None
    valid: Array = array.is_valid().to_numpy(zero_copy_only=False)
    return valid


def mask_of(array: Any, valid: Array | None) -> Array:
    return np.ones(len(array), bool) if valid is None else valid


class _Converter:
    def __init__(self, rule: Rule, allocate: Allocate) -> None:
        self._rule, self._allocate = rule, allocate

    def entries(self, array: Any, name: str, path: str, above: tuple[Level, ...]) -> dict[str, Any]:
        rule, kind = self._rule, array.type
        while isinstance(array, pa.ExtensionArray):
            array = array.storage
        valid = validity(array)
        if isinstance(kind, pa.FixedShapeTensorType) and kind.shape:
            entries = self._tensors(array, kind, name, path, above, valid)
        elif is_list(array.type):
            level = Level(lengths_of(array), valid, getattr(array.type, "list_size", None))
            entries = self.entries(array.flatten(), name, path, (*above, level))
            if rule.lists == "pad":
                depth = f"_{len(above) + 1}" if above else ""
                entries[f"{name}_lengths{depth}"] = self._arrange(level.lengths, above, path, int)
        elif types.is_struct(array.type):
            fields: dict[str, Any] = {}
            for field, child in zip(array.type, array.flatten(), strict=True):
                merge(fields, self.entries(child, field.name, f"{path}.{field.name}", above))
            entries = {name: fields}
        else:
            entries = {name: self._leaves(array, path, above, valid)}
            if rule.mask and above:
                entries[f"{name}_item_mask"] = self._arrange(
                    mask_of(array, valid), above, path, bool
                )
        if rule.mask and not above:
            entries[f"{name}_mask"] = mask_of(array, valid)
        return entries

    def _tensors(
        self, array: Any, kind: Any, name: str, path: str, above: Any, valid: Array | None
    ) -> dict[str, Any]:
        levels, present = [], mask_of(array, valid)
        for size in kind.shape:
            levels.append(Level(present * size, valid, size))
            present, valid = np.ones(int(present.sum()) * size, np.int64), None
        entries = self.entries(array.flatten(), name, path, (*above, *levels))
        if kind.permutation and not above:
            axes = [0, *(axis + 1 for axis in kind.permutation)]
            entries = {key: value.transpose(axes) for key, value in entries.items()}
        return entries

    def _leaves(self, array: Any, path: str, above: tuple[Level, ...], valid: Array | None) -> Any:
        rule, values = self._rule, _values(array)
        if values is None:
            return nesting.ragged(self._objects(array, path), above, rule)
        dtype = values.dtype
        has_null_lists = any(level.valid is not None for level in above)
        if valid is not None or (has_null_lists and nesting.is_dense(above, rule, path)):
            rule.allow_nulls(path)
        if valid is not None:
            values = np.where(valid, values, rule.stand_in(dtype, path))
        gap = rule.padding if rule.lists == "pad" else rule.stand_in
        return self._arrange(values, above, path, lambda: gap(dtype, path))

    def _objects(self, array: Any, path: str) -> list[Any]:
        objects: list[Any] = array.to_pylist()
        if not array.null_count or (fill := self._rule.fill) is None:
            return objects
        kind = array.type
        try:
            if isinstance(fill, str) != (types.is_string(kind) or types.is_large_string(kind)):
                raise TypeError
            fill = pa.scalar(Decimal(str(fill)) if types.is_decimal(kind) else fill, kind).as_py()
        except (TypeError, ValueError, ArithmeticError, pa.ArrowException):
            if not (self._rule.mask or types.is_null(kind)):
                raise self._rule.misfit(kind, path) from None
            fill = fill if types.is_null(kind) else None
        return [fill if value is None else value for value in objects]

    def _arrange(self, values: Array, above: tuple[Level, ...], path: str, gap: Any) -> Any:
        if nesting.is_dense(above, self._rule, path):
            return nesting.dense(values, above, gap, self._allocate)
        return nesting.ragged(values.copy(), above, self._rule)  # Arrow's memory is read-only.


def _values(array: Any) -> Array | None:
    """Whatever lies under a null is left there. None if NumPy has no such type."""
    kind = array.type
    if types.is_boolean(kind):
        flags = array.fill_null(False) if array.null_count else array
        return np.asarray(flags.to_numpy(zero_copy_only=False))
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return _buffer(array, letter)
    if types.is_date(kind) or types.is_timestamp(kind):
        unit = getattr(kind, "unit", "D" if types.is_date32(kind) else "ms")
        return _buffer(array, "i").astype(np.int64, copy=False).view(f"M8[{unit}]")
    if types.is_time(kind) or types.is_duration(kind):
        return _buffer(array, "i").astype(np.int64, copy=False).view(f"m8[{kind.unit}]")
    return None


def _buffer(array: Any, letter: str) -> Array:
    dtype = np.dtype(f"{letter}{array.type.byte_width}")
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
