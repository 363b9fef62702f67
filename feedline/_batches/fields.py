"""Finds the fields of a sample that are to be padded, takes them out, and puts them back."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._batches import tree
from feedline._batches.collate import extras
from feedline._batches.tensors import framework_of

Path = tuple[Any, ...]  # The keys that lead from a sample to one of its fields.
Field = str | int | Path
NUMBERS = (int, float, np.number, np.bool_)


def paths_to_pad(sample: Any, fields: list[Field]) -> list[Path]:
    """Find the fields. A nested dict or dataclass stands for the sequences directly inside it."""
    paths = []
    for path in [_find(sample, field) for field in fields] or [()]:
        value = value_at(sample, path)
        is_array_like = isinstance(value, (tuple, list)) or hasattr(type(value), "__array__")
        if path and (is_array_like or tree.children(value) is None):
            paths.append(path)
        elif inside := [
            (*path, key) for key, item in fields_in(value).items() if is_sequence(item)
        ]:
            paths += inside
        else:
            raise ValueError(
                f"found nothing to pad among the fields {list(fields_in(value))}. "
                'Name nested sequences in `fields`, as in fields=["target.boxes"]'
            )
    return list(dict.fromkeys(paths))


def _find(sample: Any, field: Field) -> Path:
    """Return a field's path. A key that the sample really has wins over a nested reading of it."""
    path: list[Any] = []
    steps = list(field) if type(field) is tuple and field not in fields_in(sample) else [field]
    while steps:
        step, inside = steps.pop(0), tree.children(sample) or {}
        # In a dotted name, a position is written as a number, or as a namedtuple's name for it.
        names: dict[Any, Any] = {str(key): key for key in inside}
        names.update(zip(getattr(type(sample), "_fields", ()), inside, strict=False))
        if step not in inside and step not in names:
            starts = [name for name in names if str(step).startswith(f"{name}.")]
            if not starts:
                where = f"field {name_of(path)!r}" if path else "a sample"
                raise ValueError(f"there is no field {step!r} in {where}, only {list(inside)}")
            start = max(starts, key=len)
            steps.insert(0, str(step).removeprefix(f"{start}."))
            step = start
        path.append(step if step in inside else names[step])
        sample = inside[path[-1]]
    return tuple(path)


def padded_in(field: Field, sample: Any, paths: list[Path]) -> list[Path]:
    """Return the padded paths that a field stands for: its own, or those nested in it."""
    start = _find(sample, field)
    if not (found := [path for path in paths if path[: len(start)] == start]):
        names = list(map(name_of, paths))
        raise ValueError(f"there is no field {field!r} among the padded fields, which are {names}")
    return found


def by_path(settings: dict[Any, Any], sample: Any, paths: list[Path]) -> dict[Path, Any]:
    """Key the settings by path. A field's own setting wins over that of the dict around it."""
    fields = sorted(settings, key=lambda field: len(_find(sample, field)))
    return {path: settings[field] for field in fields for path in padded_in(field, sample, paths)}


def name_of(path: Sequence[Any]) -> Any:
    return path[0] if len(path) == 1 else ".".join(map(str, path))


def value_at(value: Any, path: Path) -> Any:
    for key in path:
        inside = value if type(value) is dict else tree.children(value) or {}
        if key not in inside:
            raise ValueError("it is missing")
        value = inside[key]
    return value


def without(row: dict[Any, Any], paths: list[Path]) -> dict[Any, Any]:
    """Return the row without the padded fields. The containers around those become dicts."""
    rest = {key: value for key, value in row.items() if (key,) not in paths}
    for key in {path[0] for path in paths if len(path) > 1} & rest.keys():
        rest[key] = without(fields_in(row[key]), [path[1:] for path in paths if path[0] == key])
    return rest


def merged_back(rows: list[Any], rest: dict[Any, Any], padded: dict[Path, Any]) -> dict[Any, Any]:
    """Undo `without` for a batch: put the padded fields back, in containers like the rows' own."""
    fields = {}
    for key, model in rows[0].items():
        inside = {path[1:]: array for path, array in padded.items() if path[0] == key}
        if not inside or () in inside:
            fields[key] = inside[()] if inside else rest[key]
        else:
            records = [row[key] for row in rows]
            merged = merged_back(list(map(fields_in, records)), rest[key], inside)
            fields[key] = tree.rebuild(model, merged, extras(records))
    return fields


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or framework_of(value) is not None


def is_sequence(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(issubclass(kind, NUMBERS) for kind in set(map(type, value)))
    return is_array(value) and value.ndim > 0


def fields_in(record: Any) -> dict[Any, Any]:
    if (fields := tree.children(record)) is None:
        raise TypeError(f"expected an array, dict, tuple or dataclass, got {record!r:.60}")
    return fields


def joined(model: Any, fields: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """Return a record like `model`, or a plain tuple or dict if that has no room for a mask."""
    if is_sequence(model):
        return tuple(fields.values()) if len(fields) > 1 else next(iter(fields.values()))
    if isinstance(model, Mapping) or len(fields) == len(fields_in(model)):
        return tree.rebuild(model, fields, attributes)
    return tuple(fields.values()) if isinstance(model, (tuple, list)) else fields


def field_list(fields: Collection[Field] | None) -> list[Field]:
    return [fields] if isinstance(fields, (str, int)) else list(fields or ())
