"""Pads sequences to a common length, and trims batches that were padded further than needed."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline._batches import tree
from feedline._batches.collate import Allocate, Mismatch, default_collate, extras, name_row
from feedline._batches.exact import as_exact_array, changed_row, common_dtype
from feedline._batches.fields import (
    NUMBERS,
    Field,
    Path,
    by_path,
    field_list,
    fields_in,
    is_array,
    is_sequence,
    joined,
    merged_back,
    name_of,
    padded_in,
    paths_to_pad,
    value_at,
    without,
)
from feedline._batches.tensors import as_array, framework_of, is_numeric, to_tensor
from feedline._system.checks import choice, integer, optional_integer

_MOST_AXES = 64  # This is NumPy's limit.


class PadCollate:
    """A `collate_fn` that pads sequences to a common length, and collates other fields as usual.

    A sample is one sequence, or a dict, tuple or dataclass of fields.

    If the samples hold torch or Paddle tensors, the whole batch comes as tensors of that framework.
    Padded tensors are on the CPU and have no gradient. Other samples give NumPy arrays. In
    `feedline.DataLoader`, the loader's `framework` argument decides instead.

    Args:
        value: The number that fills the gaps. A dict such as `{"labels": -100}` gives a number for
            each field, and 0 for the others. A dtype that can't hold the number is widened. A field
            named `attention_mask` is padded with 0, unless the dict names it.
        fields: The names or positions of the fields to pad. By default, all arrays and lists of
            numbers at the sample's top level are padded, so pass this if samples also hold images
            or one-hot labels. Name a nested field as "target.boxes".
        axis: The axis of each sequence that is padded, or a dict with an axis for each field. Use
            -1 for audio of the shape (channels, time). The other axes must have the same size in
            every sample.
        length: A fixed length to pad to, or a dict with a length for each field. All batches then
            have the same width, so `jax.jit` and `torch.compile` needn't compile again for each
            length. A longer sequence is an error. By default, the length is that of the batch's
            longest sequence.
        side: With "right", the padding comes after each sequence. With "left", it comes before.
        multiple_of: A field that has no fixed `length` is padded to a multiple of this number.
        mask: The name of a boolean mask that is added to the batch. It has the shape (samples,
            length), and is false where the first padded field holds padding. A tuple gets the mask
            as its last item, and samples that are bare sequences give `(padded, mask)`. A dict such
            as `{"source_mask": "source", "target_mask": "target"}` adds a mask for each of several
            fields. None adds no mask.

    Examples:
        >>> samples = [{"tokens": [7, 8, 9], "label": 1}, {"tokens": [5], "label": 0}]
        >>> loader = feedline.DataLoader(samples, batch_size=2, collate_fn=feedline.PadCollate())
        >>> batch = next(iter(loader))
        >>> batch["tokens"].tolist()
        [[7, 8, 9], [5, 0, 0]]
        >>> batch["mask"].tolist()
        [[True, True, True], [True, False, False]]

        Nested fields, padded to a fixed length:

        >>> photos = [{"target": {"boxes": np.ones((n, 4)), "labels": [5] * n}} for n in (2, 1)]
        >>> collate = feedline.PadCollate({"target.labels": -1}, fields=["target"], length=3)
        >>> target = collate(photos)["target"]
        >>> target["boxes"].shape, target["labels"].tolist()
        ((2, 3, 4), [[5, 5, -1], [5, -1, -1]])
    """

    _keeps_tensors = False

    def __init__(
        self,
        value: float | Mapping[Any, float] = 0,
        *,
        fields: Collection[Field] | None = None,
        axis: int | Mapping[Any, int] = 0,
        length: int | Mapping[Any, int] | None = None,
        side: Literal["left", "right"] = "right",
        multiple_of: int = 1,
        mask: str | Mapping[str, Field] | None = "mask",
    ) -> None:
        self.value, self.values = _default_and_by_field(value, 0)
        if not all(isinstance(fill, NUMBERS) for fill in (self.value, *self.values.values())):
            raise TypeError(f"value must be a number, or a dict of numbers by field, got {value!r}")
        self.axis, self.axes = _default_and_by_field(axis, 0)
        for each in (self.axis, *self.axes.values()):
            integer("axis", each, -_MOST_AXES)
        self.length, self.lengths = _default_and_by_field(length, None)
        for each in (self.length, *self.lengths.values()):
            optional_integer("length", each, 1)
        if not (mask is None or isinstance(mask, (str, Mapping))):
            raise TypeError(f"mask must be a name, a dict of names to fields or None, got {mask!r}")
        self.fields = field_list(fields)
        self.side = choice("side", side, ("right", "left"))
        self.multiple_of = integer("multiple_of", multiple_of, 1)
        self.mask = mask

    def __call__(self, samples: Iterable[Any]) -> Any:
        return self._keeping_tensors()._into(samples, np.empty, None)

    def _keeping_tensors(self) -> PadCollate:
        """Return a copy whose `_into` gives tensors for tensors, as a direct call does."""
        clone = copy.copy(self)
        clone._keeps_tensors = True
        return clone

    def _into(self, samples: Iterable[Any], allocate: Allocate, keys: Sequence[Any] | None) -> Any:
        if not (samples := list(samples)):
            raise ValueError("Cannot collate an empty list of samples")
        rows = [{0: sample} if is_sequence(sample) else fields_in(sample) for sample in samples]
        first = {0: samples[0]} if is_sequence(samples[0]) else samples[0]
        paths = paths_to_pad(first, self.fields)
        values = by_path(self.values, first, paths)
        axes, lengths = by_path(self.axes, first, paths), by_path(self.lengths, first, paths)
        if isinstance(self.mask, Mapping):
            masks = {name: padded_in(field, first, paths)[0] for name, field in self.mask.items()}
        else:
            masks = {} if self.mask is None else {self.mask: paths[0]}

        padded, real = {}, {}
        for path in paths:
            # A sample's own mask must stay false in the padding, whatever the pad token is.
            is_mask = path[-1] in masks or path[-1] == "attention_mask"
            value = values.get(path, 0 if is_mask else self.value)
            axis, length = axes.get(path, self.axis), lengths.get(path, self.length)
            arrays = _sequences(rows, path, axis, length, keys)
            padded[path], real[path] = self._pad(arrays, value, axis, length, allocate)
        try:
            rest = default_collate._collate([without(row, paths) for row in rows], allocate)
        except Mismatch as mismatch:
            advice = f"PadCollate pads only {list(map(name_of, paths))}. Name others in `fields`."
            raise mismatch.kind(f"{mismatch.explain(keys)}. {advice}") from None
        fields = merged_back(rows, rest, padded)
        fields.update({name: real[path] for name, path in masks.items() if name not in fields})
        batch = joined(samples[0], fields, extras(samples))
        if not self._keeps_tensors:
            return batch

        # The first sample's sequence may be an empty list where the others have tensors.
        framework = _framework_in([samples[0], *(value_at(row, paths[0]) for row in rows)])
        if framework is None:
            return batch
        return tree.map_leaves(
            lambda leaf: to_tensor(leaf, framework) if type(leaf) is np.ndarray else leaf, batch
        )

    def _pad(
        self,
        arrays: list[NDArray[Any]],
        value: float,
        axis: int,
        length: int | None,
        allocate: Allocate,
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the batch and its mask. The given arrays have the padded axis first."""
        sizes = np.array([len(array) for array in arrays])
        width = length or _rounded_up(int(sizes.max()), self.multiple_of)
        filled = [array for array in arrays if len(array)] or arrays  # [] has no dtype of its own.
        shape, axis = list(filled[0].shape[1:]), axis % filled[0].ndim
        shape.insert(axis, width)
        batch = allocate((len(arrays), *shape), _dtype_for(filled, value))
        batch[...] = value
        left = self.side == "left"
        for row, array in zip(np.moveaxis(batch, axis + 1, 1), arrays, strict=True):
            if size := len(array):
                row[slice(width - size, None) if left else slice(size)] = array
        places = np.arange(width)
        return batch, (places[::-1] if left else places) < sizes[:, None]


def trim_padding(
    batch: Any,
    by: str | int | None = None,
    *,
    value: float = 0,
    fields: Collection[str | int] | None = None,
    side: Literal["left", "right"] = "right",
    multiple_of: int = 1,
) -> Any:
    """Remove the columns that hold only padding from a batch of sequences.

    Use it for data that was stored padded to a fixed length, in a `collate_fn` or in the training
    loop. It works on arrays and on tensors, and the trimmed ones are contiguous.

    Args:
        batch: A collated batch. It is one array, or a dict, tuple or dataclass of arrays.
        by: The name or position of the field that shows where the padding is, such as the tokens
            or the mask. Leave it out if the batch is one array.
        value: The number that stands for padding in that field. A column is removed if it holds
            this number in every row, and so do all the columns between it and the padded end.
        fields: The fields to trim. By default, these are all the fields whose first two axes have
            the same sizes as those of `by`.
        side: The end of the sequences at which the padding is.
        multiple_of: The new width is rounded up to a multiple of this number, but is never more
            than the old width.

    Returns:
        A new batch with the same fields.

    Examples:
        >>> batch = {"tokens": np.array([[7, 8, 1, 1], [9, 1, 1, 1]]), "label": np.array([0, 1])}
        >>> feedline.trim_padding(batch, "tokens", value=1)["tokens"].tolist()
        [[7, 8], [9, 1]]
    """
    choice("side", side, ("right", "left"))
    columns: dict[Any, Any] = {by: batch} if is_array(batch) else fields_in(batch)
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
        if is_array(column) and tuple(column.shape[:2]) == guide.shape[:2]
    ]
    chosen = field_list(fields) or alike
    _require_fields(chosen, alike, f"the fields that are shaped like {by!r}")
    for field in chosen:
        cut = columns[field][:, kept]
        if isinstance(cut, np.ndarray):
            cut = np.ascontiguousarray(cut)
        columns[field] = cut.contiguous() if hasattr(cut, "contiguous") else cut
    return joined(batch, columns, tree.extras_of(batch))


def _default_and_by_field(setting: Any, default: Any) -> tuple[Any, dict[Any, Any]]:
    return (default, dict(setting)) if isinstance(setting, Mapping) else (setting, {})


def _sequences(
    rows: list[Any], path: Path, axis: int, length: int | None, keys: Sequence[Any] | None
) -> list[NDArray[Any]]:
    """Return each row's sequence as an array that has the padded axis first."""
    arrays: list[NDArray[Any]] = []
    item_shape = None
    for number, row in enumerate(rows):
        try:
            array = as_exact_array(value := value_at(row, path))
            if np.ma.is_masked(array):
                raise ValueError("it has masked values; fill them in first")
            if not (array.ndim and is_numeric(array.dtype)):
                raise ValueError(f"{value!r:.60} is not a sequence of numbers")
            if axis and array.shape != (0,):  # [] is an empty sequence along any axis.
                if not -array.ndim <= axis < array.ndim:
                    raise ValueError(f"it has shape {array.shape}, so it has no axis {axis}")
                array = np.moveaxis(array, axis, 0)
            if len(array) and item_shape not in (None, array.shape[1:]):
                raise ValueError(
                    f"its items have shape {array.shape[1:]}, but earlier ones have {item_shape}"
                )
            if length and len(array) > length:
                raise ValueError(f"its length is {len(array)}, which is more than length={length}")
        except ValueError as error:
            sample = name_row(number, keys)
            raise ValueError(f"Cannot pad field {name_of(path)!r} of {sample}: {error}") from None
        item_shape = array.shape[1:] if len(array) else item_shape
        arrays.append(array)
    return arrays


def _dtype_for(arrays: list[NDArray[Any]], value: float) -> np.dtype[Any]:
    """Return the arrays' common dtype, widened if it can't hold `value`."""
    dtype = common_dtype(arrays)
    if dtype.names and value:
        raise ValueError(f"Padding {dtype.names[0]} with {value!r} needs the ml_dtypes package")
    with np.errstate(invalid="ignore", over="ignore"):
        is_changed = dtype.kind in "biu" and np.array(value).astype(dtype) != value
        overflows = dtype.kind == "f" and np.isinf(dtype.type(value)) and not np.isinf(value)
        if is_changed or overflows:
            dtype = np.result_type(dtype, np.min_scalar_type(value))
    if changed_row(arrays, dtype) is not None:
        raise ValueError(f"Cannot pad with {value!r}: as {dtype}, some values would change")
    return dtype


def _framework_in(value: Any) -> str | None:
    """Return "torch" or "paddle" if the value is or holds one of their tensors."""
    if (framework := framework_of(value)) in ("torch", "paddle"):
        return framework
    inside = None if is_sequence(value) else tree.children(value)
    return next(filter(None, map(_framework_in, inside.values())), None) if inside else None


def _require_fields(wanted: Iterable[Any], present: Collection[Any], where: str) -> None:
    for field in wanted:
        if field not in present:
            raise ValueError(f"there is no field {field!r} in {where}, only {list(present)}")


def _rounded_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
