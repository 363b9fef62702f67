"""Tells the dataset that filled a folder from other datasets, without reading all of either.

An identity maps each thing that is compared, in the words of the error message, to its checksum.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from feedline._batches.digest import digest
from feedline._batches.tensors import as_array, framework_of, is_plain_tensor
from feedline._system.attributes import CONTAINERS, attributes, reachable
from feedline.datasets._images import ImageFolder
from feedline.datasets._shared_list import SharedList
from feedline.datasets._storage import File
from feedline.datasets._traits import length_of, traits

Identity = dict[str, str]
Rows = list[Any] | NDArray[Any]

_COMPARED_SAMPLES = 8
_CHUNK_BYTES = 1 << 24
_SAMPLE, _LENGTH = "sample ", "the length"
_PATH_TYPES = (str, os.PathLike)


def compared_samples(length: int) -> list[int]:
    """The first sample, the last, and some that are evenly spread between them."""
    steps = _COMPARED_SAMPLES - 1
    return sorted({(length - 1) * step // steps for step in range(steps + 1)}) if length else []


def of_dataset(dataset: Any) -> Identity:
    """What can be told without reading a sample.

    That includes each column, which is a list, dict or array with an item for each sample, such as
    the paths or the labels. It also includes the size and date of the files that can be found.
    """
    fingerprint = json.dumps(traits(dataset).fingerprint(), sort_keys=True)
    identity = {_LENGTH: str(len(dataset)), "the choice of samples": _checksum([fingerprint])}
    parts = dict(reachable(dataset))
    for path, part in list(parts.items()):
        if issubclass(type(part), ImageFolder):  # It makes `samples` on first use, and keeps them.
            parts[f"{path}.samples"] = copy.copy(part).samples
    lengths = {len(dataset), *map(_length_of_dataset, parts.values())} - {0}
    stamp_of = functools.cache(_stamp)  # Two columns may name the same files.
    for path, part in parts.items():
        stamps = []
        if type(part) in (list, tuple) and part and isinstance(part[0], File):
            stamps = [getattr(file, "stamp", None) for file in part]
        elif type(part) is np.memmap and part.filename:
            stamps = [stamp_of(part.filename)]
        elif _is_column(part) and length_of(part) in lengths:
            rows = _rows(part)
            identity[path] = _checksum(rows)
            stamps = list(map(stamp_of, _file_names(rows)))
        if stamps:
            identity[f"the size or date of a file in {path}"] = _checksum(stamps)
    return identity


def of_records(records: Mapping[int, bytes]) -> Identity:
    return {f"{_SAMPLE}{number}": xxh3_64(data).hexdigest() for number, data in records.items()}


def difference(saved: Any, present: Identity) -> str | None:
    """Say what differs. A sample that only one of the two runs could read doesn't count."""
    saved = saved if isinstance(saved, dict) else {}
    if saved.get(_LENGTH) != present[_LENGTH]:
        return f"that had {saved.get(_LENGTH)} samples, and this dataset has {present[_LENGTH]}"
    for name in present | saved:
        if name in saved and name in present:
            if saved[name] != present[name]:
                return f"{name} differs"
        elif not name.startswith(_SAMPLE):
            return f"{name} is in only one of the two datasets"
    if not any(name.startswith(_SAMPLE) and name in saved for name in present):
        return "none of the samples that identify it can be read now"
    return None


def _length_of_dataset(part: Any) -> int:
    """The length of a part that may be a dataset inside another, and otherwise 0."""
    kind = type(part)
    if issubclass(kind, CONTAINERS) or _is_column(part) or not hasattr(kind, "__getitem__"):
        return 0
    try:
        return len(part)
    except Exception:  # It is something else, such as a file that has been closed.
        return 0


def _is_column(value: Any) -> bool:
    """A memory map may be too large to read, and shared memory is there to be changed."""
    kind = type(value)
    if framework_of(value):
        return is_plain_tensor(value) and not value.is_shared()
    is_pandas = kind.__module__.startswith("pandas") and hasattr(kind, "to_numpy")
    return is_pandas or kind in (list, tuple, dict, SharedList, np.ndarray)


def _rows(column: Any) -> Rows:
    """An array of numbers stays an array, and any other column becomes a list."""
    if hasattr(column, "to_numpy"):
        column = column.to_numpy()
    elif framework_of(column):
        column = as_array(column)
    if isinstance(column, np.ndarray):
        return column.tolist() if column.dtype.hasobject or column.dtype.kind == "U" else column
    return list(column.items() if type(column) is dict else column)


def _fields(row: Any) -> list[Any] | None:
    """The values in a record, or None if the row is a single value."""
    if dataclasses.is_dataclass(row):
        row = attributes(row)
    if isinstance(row, dict):
        return list(row.values())
    return list(row) if isinstance(row, (list, tuple)) else None


def _file_names(rows: Rows) -> Iterator[Any]:
    """The paths in each field that names a file in the first row, as in `(path, label)`."""
    for place, first in enumerate(_fields(rows[0]) or [rows[0]]):
        if isinstance(first, _PATH_TYPES) and os.path.isfile(first):
            for row in rows:
                names = (_fields(row) or [row])[place : place + 1]
                yield from (name for name in names if isinstance(name, _PATH_TYPES))


def _stamp(path: Any) -> str | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # Reading the sample will report it.
        return None
    return f"{status.st_size}-{status.st_mtime_ns}"


def _checksum(rows: Rows) -> str:
    if isinstance(rows, list):
        return digest(rows, _describe).hex()
    hasher, count = xxh3_64(), max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes))
    for start in range(0, len(rows), count):
        hasher.update(rows[start : start + count].tobytes())
    return hasher.hexdigest()


def _describe(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else _fields(value)
