"""Rules out files and row groups that can't match a filter, without reading their rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from feedline.datasets._storage import File
from feedline.datasets._tables import footers, hive
from feedline.datasets._tables.filters import tested_by
from feedline.datasets._tables.selection import Selection

_MOST_FLOATS = 8  # in a filter; each one doubles the cases


def possible(guarantees: Iterable[Any], filter: Any, schema: Any) -> list[int]:
    """The numbers of the guarantees that don't contradict the filter."""
    parquet, disk = ds.ParquetFileFormat(), LocalFileSystem()
    stand_ins = [parquet.make_fragment(str(n), disk, known) for n, known in enumerate(guarantees)]
    everything = ds.FileSystemDataset(stand_ins, schema, parquet, disk)
    return sorted(int(fragment.path) for fragment in everything.get_fragments(filter))


class Pruner:
    """With `partitions_win`, a partition's value replaces a stored column of the same name."""

    def __init__(self, filter: Any, schema: Any, partitions_win: bool = False) -> None:
        self._filter, self._schema, self._partitions_win = filter, schema, partitions_win
        self._cases = _nan_cases(filter, schema)

    def groups(self, file: File, constants: Mapping[str, Any]) -> list[int]:
        """The row groups that the file's partition and statistics don't rule out."""
        metadata, own, _ = footers.whole(file)
        every = list(range(metadata.num_row_groups))
        if self._cases is None:
            return every
        stored = () if self._partitions_win else own.names
        known = hive.guarantee({k: v for k, v in constants.items() if k not in stored})
        kept: set[int] = set()
        with file.open() as stream:
            for case in self._cases:
                whole = ds.ParquetFileFormat().make_fragment(stream, None, known & case)
                try:
                    kept.update(g.id for g in whole.subset(self._filter, self._schema).row_groups)
                except pa.ArrowException:  # The file's types can't be compared. Its rows will be.
                    return every
        return sorted(kept)


def _nan_cases(filter: Any, schema: Any) -> list[Any] | None:
    """Statistics leave NaN out, so they are asked again for each way that one could pass.

    None if there are too many to ask.
    """
    floats = list(_floats(tested_by(filter, Selection(schema, None).schema), ()))
    if len(floats) > _MOST_FLOATS:
        return None
    cases = [pc.scalar(True)]
    for path in floats:
        cases += [case & (pc.field(*path) == math.nan) for case in cases]
    try:
        return [cases[number] for number in possible(cases, filter, schema)]
    except pa.ArrowException:
        return None


def _floats(fields: Any, above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _floats(field.type, (*above, field.name))
        elif pa.types.is_floating(field.type):
            yield (*above, field.name)
