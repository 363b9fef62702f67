"""Columns that are stored in folder names, such as `year=2024/`."""

from __future__ import annotations

import itertools
import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from feedline.datasets._storage import File
from feedline.datasets._tables import filters

_NULL = "__HIVE_DEFAULT_PARTITION__"


class Partitions(NamedTuple):
    """Each file's values, as Arrow scalars."""

    values: list[dict[str, Any]]
    as_in_pyarrow: list[dict[str, Any]]  # It knows only integers and text, and "01" is 1.

    @property
    def schema(self) -> Any:
        return pa.schema([(key, value.type) for key, value in self.values[0].items()])

    def filter_types(self, filter: Any, schema: Any) -> dict[str, Any] | None:
        """The fewest columns that must have pyarrow's types for the filter to suit the schema.

        None if no choice of them would do.
        """
        text = str(filter)
        others = [(key, v.type) for key, v in self.as_in_pyarrow[0].items() if key in text]
        for count in range(len(others) + 1):
            for chosen in map(dict, itertools.combinations(others, count)):
                if filters.binds(filter, filters.retyped(schema, chosen)):
                    return chosen
        return None

    def for_filter(self, number: int, types: Mapping[str, Any]) -> dict[str, Any]:
        """A file's values, as a filter with these `filter_types` sees them."""
        return self.values[number] | {key: self.as_in_pyarrow[number][key] for key in types}

    def of_files(self, numbers: Sequence[int]) -> Partitions:
        return Partitions(*([values[number] for number in numbers] for values in self))


def partitions(files: Sequence[File], declared: Mapping[str, Any]) -> Partitions:
    """Only folders below what the user named count."""
    paths = [file.name.split("://")[-1].replace(os.sep, "/").lstrip("/") for file in files]
    shared = len(posixpath.commonpath(paths))  # A list of files names no folder.
    texts = []
    for file, path in zip(files, paths, strict=True):
        folders = max(file.relative, path[shared:], key=len).split("/")[:-1]
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        texts.append({unquote(key): unquote(value) for key, value in pairs})
    keys = dict.fromkeys(key for text in texts for key in text)
    columns = {key: [text.get(key, _NULL) for text in texts] for key in keys}
    ours = {key: _typed(column, declared.get(key)) for key, column in columns.items()}
    pyarrows = {key: _typed_as_in_pyarrow(column) for key, column in columns.items()}
    return Partitions(_by_file(ours, len(files)), _by_file(pyarrows, len(files)))


def guarantee(values: Mapping[str, Any]) -> Any:
    """What is true of all rows in a partition."""
    truth = pc.scalar(True)
    for key, value in values.items():
        truth &= (pc.field(key) == value) if value.is_valid else pc.field(key).is_null()
    return truth


def _by_file(columns: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    return [{key: column[row] for key, column in columns.items()} for row in range(count)]


def _typed_as_in_pyarrow(texts: list[str]) -> Any:
    try:
        return _typed(texts, pa.int32())
    except pa.ArrowInvalid:
        return _typed(texts, pa.string())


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
