"""Collates samples into a batch, which is written once, into memory that the caller provides."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline._batches import tree
from feedline._batches.digest import digest
from feedline._batches.exact import as_exact_array, changed_row, common_dtype
from feedline._batches.tensors import as_array, framework_of, from_array

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray[Any, Any]]
Rule = Callable[[Sequence[Any]], Any]

_SCALARS = (bool, int, float, complex, np.generic)
_NUMPY = (np.ndarray, *_SCALARS)
_PLAIN_ARRAYS = (np.ndarray, np.memmap)
_LISTED = (str, bytes, bytearray, memoryview, os.PathLike, type(None))
_SMALL_ROW_BYTES = 1024


class Mismatch(Exception):
    """A field can't be collated. Each enclosing container adds its step to `path`."""

    def __init__(self, kind: type[Exception], *findings: tuple[int, str]) -> None:
        self.kind, self.findings, self.path = kind, findings, ""

    def explain(self, keys: Sequence[Any] | None) -> Exception:
        where = f"field {self.path}" if self.path else "the samples"
        found = [f"{name_row(row, keys)} {text}" for row, text in self.findings]
        return self.kind(f"Cannot collate {where}: {', but '.join(found)}")


class Collator:
    """Turns a list of samples into one batch that has the same structure as a sample.

    Arrays, tensors and numbers are stacked into a NumPy array, with the dtype that `numpy.stack`
    would give. Strings, bytes, paths and None are put in a list. Dicts, tuples, lists, namedtuples
    and dataclasses are collated field by field. Use `register` for any other type.

    Args:
        samples: The samples of one batch. They must all have the same fields, and each field must
            have the same shape in all of them.

    Examples:
        >>> feedline.default_collate([{"x": 1, "name": "a"}, {"x": 2, "name": "b"}])
        {'x': array([1, 2]), 'name': ['a', 'b']}
    """

    def __init__(self) -> None:
        self._rules: dict[type, Rule] = {}

    def __call__(self, samples: Iterable[Any]) -> Any:
        return self._into(samples, np.empty, None)

    def register(self, cls: type, rule: Rule) -> None:
        """Add a rule for collating another type. It applies to every loader in the program.

        Args:
            cls: The type. The rule also applies to its subclasses.
            rule: A function that takes a list with one value from each sample, and returns what
                the batch should hold.

        Examples:
            >>> from fractions import Fraction
            >>> feedline.default_collate.register(Fraction, lambda values: np.array(values, float))
            >>> feedline.default_collate([Fraction(1, 2), Fraction(1, 4)]).tolist()
            [0.5, 0.25]
        """
        if not isinstance(cls, type) or not callable(rule):
            raise TypeError(f"register takes a class and a function, got {cls!r} and {rule!r}")
        self._rules[cls] = rule

    def _into(self, samples: Iterable[Any], allocate: Allocate, keys: Sequence[Any] | None) -> Any:
        if not (values := samples if isinstance(samples, list) else list(samples)):
            raise ValueError("Cannot collate an empty list of samples")
        try:
            return self._collate(values, allocate)
        except Mismatch as mismatch:
            raise mismatch.explain(keys) from None

    def _collate(self, values: Sequence[Any], allocate: Allocate) -> Any:
        first = values[0]
        kinds = set(map(type, values))
        if self._rules and (rule := self._rule_for(type(first))):
            return rule(list(values))
        if isinstance(first, _NUMPY) and not isinstance(first, (str, bytes)):
            return stack(values, kinds, allocate)
        if isinstance(first, (tuple, list)):
            _require(values, kinds, (tuple, list))
            return tree.like_sequence(first, self._columns(values, allocate))
        if isinstance(first, _LISTED):
            _require(values, kinds, _LISTED)
            return list(values)
        if isinstance(first, Mapping):
            _require(values, kinds, Mapping)
            items = self._fields(values, allocate, "[{!r}]")
            return items if kinds == {dict} else tree.rebuild(first, items, extras(values))
        if dataclasses.is_dataclass(first):
            _require(values, kinds, type(first))
            fields = [tree.fields_of(value) for value in values]
            return tree.rebuild(first, self._fields(fields, allocate, ".{}"), extras(values))
        if _is_array_like(type(first)):
            return stack(values, kinds, allocate)
        advice = "add a rule with default_collate.register, or pass collate_fn"
        raise Mismatch(TypeError, (0, f"{_describe_type(first)}; {advice}"))

    def _rule_for(self, kind: type) -> Rule | None:
        return next((self._rules[base] for base in kind.__mro__ if base in self._rules), None)

    def _columns(self, values: Sequence[Any], allocate: Allocate) -> list[Any]:
        try:
            columns = list(zip(*values, strict=True))
        except ValueError:
            raise _differing(values, lambda value: f"has length {len(value)}") from None
        collated = []
        try:
            for column in columns:
                collated.append(self._collate(column, allocate))
        except Mismatch as mismatch:
            names, at = getattr(values[0], "_fields", None), len(collated)
            mismatch.path = (f".{names[at]}" if names else f"[{at}]") + mismatch.path
            raise
        return collated

    def _fields(self, values: Sequence[Any], allocate: Allocate, step: str) -> dict[Any, Any]:
        keys = values[0].keys()
        if any(value.keys() != keys for value in values):
            raise _differing(values, lambda value: f"has keys {sorted(value, key=repr)}")
        collated = {}
        try:
            for key in keys:
                collated[key] = self._collate([value[key] for value in values], allocate)
        except Mismatch as mismatch:
            mismatch.path = step.format(key) + mismatch.path
            raise
        return collated


def name_row(row: int, keys: Sequence[Any] | None) -> str:
    """Name a sample for an error message, by its index in the dataset if that is known."""
    return f"row {row}" if keys is None else f"index {keys[row]!r}"


def extras(samples: Sequence[Any]) -> dict[str, Any]:
    """Collate the attributes that all these dataclasses or dicts have besides their fields.

    Numbers and arrays are stacked, and the rest are listed. The exception is a private flag or
    setting that all the samples share, which the class's own methods may need as it is.
    """
    each, found = list(map(tree.extras_of, samples)), {}
    for name in [name for name in each[0] if all(name in own for own in each)]:
        values = [own[name] for own in each]
        kinds = set(map(type, values))
        are_arrays = all(map(_is_array_like, kinds))
        is_data = kinds != {bool} and (are_arrays or kinds <= {str, list, tuple})
        is_setting = name.startswith("_") and not is_data and len(set(map(digest, values))) == 1
        found[name] = values[0] if is_setting else values
        if are_arrays and not is_setting:
            with suppress(Mismatch):
                found[name] = stack(values, kinds, np.empty)
    return found


def is_plain(collate: Any) -> bool:
    """Whether this collate function, or the lack of one, is known to run no code of the user's."""
    return collate is None or (isinstance(collate, Collator) and not collate._rules)


def stack(values: Sequence[Any], kinds: set[type], allocate: Allocate) -> Any:
    """`numpy.stack` for arrays, tensors and numbers, whose types are `kinds`."""
    if len(kinds) == 1 and (batch := stack_alike(values, allocate)) is not None:
        return batch
    if kinds == {int, float} and np.abs(batch := np.array(values)).max() < 2**53:
        return batch
    if not all(map(_is_array_like, kinds)):
        raise _differing(values, _describe_type, lambda value: _is_array_like(type(value)))
    arrays = []
    for row, value in enumerate(values):
        try:
            arrays.append(as_exact_array(value))
        except ValueError as error:
            raise Mismatch(ValueError, (row, str(error))) from None
    if len({array.shape for array in arrays}) > 1:
        raise _differing(arrays, lambda array: f"has shape {array.shape}")
    real = [array for array in arrays if array is not np.ma.masked] or arrays
    try:
        dtype = common_dtype(real)
    except TypeError:
        raise _differing(arrays, lambda array: f"has dtype {array.dtype}") from None
    if (odd := changed_row(arrays, dtype)) is not None:
        problem = f"holds {arrays[odd].dtype} values that would change in a batch of {dtype}"
        raise Mismatch(ValueError, (odd, problem))
    batch = allocate((len(arrays), *arrays[0].shape), dtype)
    for row, array in enumerate(arrays):
        batch[row, ...] = np.asarray(array)
    if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
        return np.ma.MaskedArray(np.array(batch), list(map(np.ma.getmaskarray, arrays)))
    return batch


def stack_alike(values: Sequence[Any], allocate: Allocate) -> Any:
    """Stack values of one type quickly. Return None if their shapes or dtypes differ."""
    first = values[0]
    if isinstance(first, np.ndarray):
        return _stack_alike_arrays(values, allocate) if type(first) in _PLAIN_ARRAYS else None
    if isinstance(first, _SCALARS):
        batch = np.array(values)
        # NumPy turns integers into floats if some fit only int64 and others only uint64.
        return None if isinstance(first, int) and batch.dtype.kind == "f" else batch
    return _stack_alike_tensors(values, allocate) if framework_of(first) == "torch" else None


def _stack_alike_arrays(arrays: Sequence[Any], allocate: Allocate) -> Any:
    count, shape, dtype = len(arrays), arrays[0].shape, arrays[0].dtype
    if not dtype.isnative or [array.shape for array in arrays].count(shape) != count:
        return None
    if [array.dtype for array in arrays].count(dtype) != count:
        return None
    if 0 < arrays[0].nbytes <= _SMALL_ROW_BYTES and dtype.kind in "biufc":
        try:  # For small rows, `join` is faster than NumPy because its cache misses overlap.
            joined = b"".join(arrays)
        except TypeError:  # Some aren't contiguous.
            pass
        else:
            batch = allocate((count, *shape), dtype)
            batch[...] = np.ndarray(batch.shape, dtype, joined)
            return batch
    if not shape:
        return None
    batch = allocate((count, *shape), dtype)
    np.concatenate(arrays, out=batch.reshape(count * shape[0], *shape[1:]))
    return batch


def _stack_alike_tensors(tensors: Sequence[Any], allocate: Allocate) -> Any:
    torch, first = sys.modules["torch"], tensors[0]
    with suppress(RuntimeError):
        if not first.is_cpu or first.layout != torch.strided:
            return torch.stack(tensors)  # A NumPy array can't hold these.
        if len({tensor.dtype for tensor in tensors}) == 1:
            batch = allocate((len(tensors), *first.shape), as_array(first).dtype)
            torch.stack(tensors, out=from_array(batch, "torch"))
            return batch
    return None


def _is_array_like(kind: type) -> bool:
    if issubclass(kind, (str, bytes)):  # NumPy's strings would otherwise count as scalars.
        return False
    protocols = ("__array__", "__array_interface__")
    return issubclass(kind, _SCALARS) or any(hasattr(kind, name) for name in protocols)


def _describe_type(value: Any) -> str:
    return "is None" if value is None else f"is of type {type(value).__name__}"


def _require(values: Sequence[Any], kinds: set[type], family: Any) -> None:
    if len(kinds) > 1 and not all(issubclass(kind, family) for kind in kinds):
        raise _differing(values, _describe_type, lambda value: isinstance(value, family))


def _differing(
    values: Sequence[Any], describe: Callable[[Any], str], key: Callable[[Any], Any] | None = None
) -> Mismatch:
    """Contrast the first value with the first one that has another `key` or description."""
    key = key or describe
    row = next((i for i, value in enumerate(values) if key(value) != key(values[0])), 0)
    return Mismatch(ValueError, (0, describe(values[0])), (row, describe(values[row])))


default_collate = Collator()
"""Call this as `default_collate(samples)`, with a list of samples, to get one batch."""
