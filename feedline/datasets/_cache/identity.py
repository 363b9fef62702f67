"""Tells the dataset that filled a folder from other datasets, without reading all of either.

An identity maps each thing that is compared, in the words of the error message, to its checksum.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64

from feedline._batches.digest import digest
from feedline._batches.tensors import as_array, framework_of, is_plain_tensor
from feedline._system.attributes import CONTAINERS, reachable
from feedline.datasets._shared_list import SharedList
from feedline.datasets._storage import File
from feedline.datasets._traits import length_of, traits

Identity = dict[str, str]

_COMPARED_SAMPLES = 8
_CHUNK_BYTES = 1 << 24
_SAMPLE, _LENGTH = "sample ", "the length"


def compared_samples(length: int) -> list[int]:
    """The first sample, the last, and some that are evenly spread between them."""
    steps = _COMPARED_SAMPLES - 1
    return sorted({(length - 1) * step // steps for step in range(steps + 1)}) if length else []


def of_dataset(dataset: Any) -> Identity:
    """What can be told without reading a sample.

    That includes each list or array that has an item for each sample, such as paths and labels.
    """
    fingerprint = json.dumps(traits(dataset).fingerprint(), sort_keys=True)
    identity = {_LENGTH: str(len(dataset)), "the choice of samples": _checksum([fingerprint])}
    parts = list(reachable(dataset))
    lengths = {len(dataset), *(_length_of_dataset(part) for _, part in parts)} - {0}
    for path, part in parts:
        if type(part) in (list, tuple) and part and isinstance(part[0], File):
            stamps = [getattr(file, "stamp", None) for file in part]
            identity[f"the size or date of a file in {path}"] = _checksum(stamps)
        elif _is_column(part) and (length_of(part) or 0) in lengths:
            identity[path] = _checksum(part)
    return identity


def of_records(records: Mapping[int, bytes]) -> Identity:
    return {f"{_SAMPLE}{number}": xxh3_64(data).hexdigest() for number, data in records.items()}


def difference(saved: Any, present: Identity) -> str | None:
    """Say what differs. What only one of them has, such as a lazy attribute, doesn't count."""
    saved = saved if isinstance(saved, dict) else {}
    if saved.get(_LENGTH) != present[_LENGTH]:
        return f"that had {saved.get(_LENGTH)} samples, and this dataset has {present[_LENGTH]}"
    shared = [name for name in present if name in saved]
    if differing := [name for name in shared if saved[name] != present[name]]:
        return f"{differing[0]} differs"
    if not any(name.startswith(_SAMPLE) for name in shared):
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
    return is_pandas or kind in (list, tuple, SharedList, np.ndarray)


def _checksum(value: Any) -> str:
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    elif framework_of(value):
        value = as_array(value)
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        items = value.tolist() if isinstance(value, np.ndarray) else list(value)
        return digest(items, lambda x: os.fspath(x) if isinstance(x, os.PathLike) else None).hex()
    hasher, rows = xxh3_64(), max(1, _CHUNK_BYTES // max(1, value[:1].nbytes))
    for start in range(0, len(value), rows):
        hasher.update(value[start : start + rows].tobytes())
    return hasher.hexdigest()
