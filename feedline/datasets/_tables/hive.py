"""Columns that are stored in folder names, such as `year=2024/`."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from feedline.datasets._storage import File

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions(files: Sequence[File], declared: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each file's values, as Arrow scalars. Only folders below what the user named count."""
    paths = [file.name.split("://")[-1].replace(os.sep, "/").lstrip("/") for file in files]
    shared = len(posixpath.commonpath(paths))  # A list of files names no folder.
    texts = []
    for file, path in zip(files, paths, strict=True):
        folders = max(file.relative, path[shared:], key=len).split("/")[:-1]
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        texts.append({unquote(key): unquote(value) for key, value in pairs})
    columns = {
        key: _typed([text.get(key, _NULL) for text in texts], declared.get(key))
        for key in dict.fromkeys(key for text in texts for key in text)
    }
    return [{key: column[row] for key, column in columns.items()} for row in range(len(files))]


def guarantee(values: Mapping[str, Any]) -> Any:
    """What is true of all rows in a partition."""
    truth = pc.scalar(True)
    for key, value in values.items():
        truth &= (pc.field(key) == value) if value.is_valid else pc.field(key).is_null()
    return truth


def _typed(texts: list[str], declared: Any) -> Any:
    """The first type that gives the same text back: "007" stays text."""
    column = pa.array([None if text == _NULL else text for text in texts], pa.string())
    if declared is not None:
        return column.cast(declared)
    for kind in (pa.int64(), pa.bool_(), pa.date32(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            typed = column.cast(kind)
            pairs = zip(typed.to_pylist(), texts, strict=True)
            if all(value is None or str(value).lower() == text.lower() for value, text in pairs):
                return typed
    return column
