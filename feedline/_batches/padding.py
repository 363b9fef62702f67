"""Padding sequences to a batch's longest, and trimming those that were padded further."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._batches import tree
from feedline._batches.collate import Allocate, default_collate, extras
from feedline._batches.exact import as_exact_array, changed_row, common_dtype
from feedline._batches.tensors import as_array, framework_of, is_numeric
from feedline._system.checks import choice, integer

Field = str | int
_NUMBERS = (int, float, np.number, np.bool_)


class PadCollate:
    """A `collate_fn` that pads sequences along their first axis to the longest in the batch.

    A sample is one sequence, or a dict, tuple or dataclass of fields. `fields` names those to pad
    (by position in a tuple); by default, all arrays and lists of numbers. The rest are collated
    as usual. `value` fills the gaps: one number, or a dict by field in which the default is 0.

    A boolean mask, true at the real entries of the first padded field, is added under the name
    `mask`, or as a tuple's last item. A dict of names to fields adds several, and None adds none.
    """

    def __init__(
        self,
        value: float | Mapping[Any, float] = 0,
        *,
        fields: Collection[Field] | None = None,
        side: str = "right",
        multiple_of: int = 1,
        mask: str | Mapping[str, Field] | None = "mask",
    ) -> None:
        self.values = dict(value) if isinstance(value, Mapping) else {}
        self.value = 0 if isinstance(value, Mapping) else value
        if not all(isinstance(fill, _NUMBERS) for fill in (self.value, *self.values.values())):
            raise TypeError(f"value must be a number, or a dict of numbers by field, got {value!r}")
        if not (mask is None or isinstance(mask, (str, Mapping))):
            raise TypeError(f"mask must be a name, a dict of names to fields or None, got {mask!r}")
        self.fields = _field_list(fields)
        self.side = choice("side", side, ("right", "left"))
        self.multiple_of = integer("multiple_of", multiple_of, 1)
        self.mask = mask

    def __call__(self, samples: Iterable[Any]) -> Any:
        return self._into(samples, np.empty, None)

    def _into(self, samples: Iterable[Any], allocate: Allocate, keys: Sequence[Any] | None) -> Any:
        if not (samples := list(samples)):
            raise ValueError("Cannot collate an empty list of samples")
        rows = [{0: sample} if _is_sequence(sample) else _split(sample) for sample in samples]
        first = rows[0]
        padded = self.fields or [field for field, value in first.items() if _is_sequence(value)]
        if not padded:
            raise ValueError(f"found nothing to pad in a sample with fields {list(first)}")
        masks = {self.mask: padded[0]} if isinstance(self.mask, str) else dict(self.mask or {})
        _require_fields(padded, first, "a sample")
        _require_fields([*self.values, *masks.values()], padded, "what is padded")

        rest = [{field: row[field] for field in row if field not in padded} for row in rows]
        batch, real = default_collate._into(rest, allocate, keys), {}
        for field in padded:
            # A sample's own mask must stay false in the padding, whatever the pad token is.
            default = 0 if field in masks or field == "attention_mask" else self.value
            arrays = _sequences(rows, field, keys)
            batch[field], real[field] = self._pad(arrays, self.values.get(field, default), allocate)
        batch = {field: batch[field] for field in first}
        batch.update({name: real[field] for name, field in masks.items() if name not in first})
        return _joined(samples[0], batch, extras(samples))

    def _pad(
        self, arrays: list[NDArray[Any]], value: float, allocate: Allocate
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        lengths = np.array([len(array) for array in arrays])
        width = _rounded_up(int(lengths.max()), self.multiple_of)
        filled = [array for array in arrays if len(array)] or arrays  # [] has no dtype of its own
        dtype = common_dtype(filled)
        with np.errstate(invalid="ignore"):
            if dtype.kind in "biu" and np.array(value).astype(dtype) != value:
                dtype = np.result_type(dtype, np.min_scalar_type(value))
        if changed_row(filled, dtype) is not None:
            raise ValueError(f"Cannot pad with {value!r}: as {dtype}, some values would change")
        batch = allocate((len(arrays), width, *filled[0].shape[1:]), dtype)
        batch[...] = value
        left = self.side == "left"
        for row, array in zip(batch, arrays, strict=True):
            if size := len(array):
                row[slice(width - size, None) if left else slice(size)] = array
        places = np.arange(width)
        return batch, (places[::-1] if left else places) < lengths[:, None]


def trim_padding(
    batch: Any,
    by: Field | None = None,
    *,
    value: float = 0,
    fields: Collection[Field] | None = None,
    side: str = "right",
    multiple_of: int = 1,
) -> Any:
    """Cut a collated batch of already padded sequences down to its longest.

    Columns on that `side` go where field `by` (a mask, or tokens) equals `value` in every row.
    They go from `fields`: by default, all whose first two axes match those of `by`. A batch that
    is a single array needs no `by`. Arrays and tensors both work, and come back contiguous.
    """
    choice("side", side, ("right", "left"))
    columns: dict[Any, Any] = {by: batch} if _is_array(batch) else _split(batch)
    _require_fields([by], columns, "the batch")
    guide = as_array(columns[by])
    if guide.ndim < 2:
        raise ValueError(f"field {by!r} must have rows of sequences, but has shape {guide.shape}")
    real = ~np.isnan(guide) if value != value else guide != value
    used = real.any(axis=(0, *range(2, guide.ndim)))
    spare = int(np.argmax(used if side == "left" else used[::-1])) if used.any() else len(used)
    width = min(_rounded_up(len(used) - spare, integer("multiple_of", multiple_of, 1)), len(used))
    kept = slice(len(used) - width, None) if side == "left" else slice(width)

    alike = [
        field
        for field, column in columns.items()
        if _is_array(column) and tuple(column.shape[:2]) == guide.shape[:2]
    ]
    chosen = _field_list(fields) or alike
    _require_fields(chosen, alike, f"what has the shape of field {by!r}")
    for field in chosen:
        cut = columns[field][:, kept]
        if isinstance(cut, np.ndarray):
            cut = np.ascontiguousarray(cut)
        columns[field] = cut.contiguous() if hasattr(cut, "contiguous") else cut
    return _joined(batch, columns, tree.extras_of(batch))


def _sequences(
    rows: list[dict[Any, Any]], field: Field, keys: Sequence[Any] | None
) -> list[NDArray[Any]]:
    arrays: list[NDArray[Any]] = []
    item_shape = None
    for number, row in enumerate(rows):
        try:
            if field not in row:
                raise ValueError("it is missing")
            array = as_exact_array(row[field])
            if np.ma.is_masked(array):
                raise ValueError("it has masked values; fill them in first")
            if not (array.ndim and is_numeric(array.dtype)):
                raise ValueError(f"{row[field]!r:.60} is no sequence of numbers")
            if len(array) and item_shape not in (None, array.shape[1:]):
                raise ValueError(f"its items have shape {array.shape[1:]}, others {item_shape}")
        except ValueError as error:
            sample = f"row {number}" if keys is None else f"index {keys[number]!r}"
            raise ValueError(f"Cannot pad field {field!r} of {sample}: {error}") from None
        item_shape = array.shape[1:] if len(array) else item_shape
        arrays.append(array)
    return arrays


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or framework_of(value) is not None


def _is_sequence(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(issubclass(kind, _NUMBERS) for kind in set(map(type, value)))
    return _is_array(value) and value.ndim > 0


def _split(record: Any) -> dict[Any, Any]:
    if isinstance(record, Mapping):
        return dict(record)
    if isinstance(record, (tuple, list)):
        return dict(enumerate(record))
    if dataclasses.is_dataclass(record):
        return tree.fields_of(record)
    raise TypeError(f"expected an array, dict, tuple or dataclass, got {record!r:.60}")


def _joined(model: Any, fields: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """A record like `model`, or the nearest plain one if that has no room for a mask."""
    if isinstance(model, Mapping):
        return tree.like_mapping(model, fields, attributes)
    if _is_sequence(model):
        return tuple(fields.values()) if len(fields) > 1 else next(iter(fields.values()))
    grown = len(fields) > len(_split(model))
    if isinstance(model, (tuple, list)):
        return tree.like_sequence(() if grown else model, list(fields.values()))
    return fields if grown else tree.like_dataclass(model, fields, attributes)


def _field_list(fields: Collection[Field] | None) -> list[Field]:
    return [fields] if isinstance(fields, (str, int)) else list(fields or ())


def _require_fields(wanted: Iterable[Any], present: Collection[Any], where: str) -> None:
    for field in wanted:
        if field not in present:
            raise ValueError(f"there is no field {field!r} in {where}, only {list(present)}")


def _rounded_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
