"""A `pyarrow.dataset.Dataset`. A split is a file, a Parquet row group, or some rows in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from feedline._system.errors import Unsendable
from feedline.datasets._tables import filters
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.formats.arrow_file import DatasetFile
from feedline.datasets._tables.formats.memory import ArrowTable
from feedline.datasets._tables.pruning import possible

_MOST_SENT_BYTES = 1 << 30


class _Split(NamedTuple):
    source: int  # its place among the adapter's files and tables
    part: int | None  # a row group, the first of some rows in memory, or None for a whole file
    rows: int | None


class Adapter(TableAdapter):
    def __init__(self, dataset: Any, needed: Callable[[str], bool]) -> None:
        self.schema = dataset.schema
        self._needed = [name for name in self.schema.names if needed(name)]
        self._sources = list(_sources_of(dataset, None))
        self._names = [
            s.fragment.path if isinstance(s, DatasetFile) else None for s in self._sources
        ]
        self._sendable: list[DatasetFile | ArrowTable] | None = None
        systems = (s.fragment.filesystem for s in self._sources if isinstance(s, DatasetFile))
        # The clients of other file systems may have threads and connections.
        self.fork_safe = all(s is None or isinstance(s, LocalFileSystem) for s in systems)
        self.read_ahead = 0 if self.fork_safe else 1

    def __getstate__(self) -> dict[str, Any]:
        if self._sendable is None:
            self._sendable = list(_sendable(self._sources, self._needed))
        return {**vars(self), "_sources": self._sendable}

    def splits(self, filter: Any) -> Iterator[_Split]:
        for number in self._may_match(filter):
            source = self._sources[number]
            if isinstance(source, DatasetFile):
                yield from (_Split(number, *part) for part in source.parts())
            else:
                yield from (_Split(number, at, source.count(at)) for at in source.splits(None))

    def count(self, split: _Split) -> int | None:
        return split.rows

    def read(self, split: _Split, columns: Sequence[str]) -> Any:
        source = self._sources[split.source]
        if isinstance(source, DatasetFile):
            return source.read(split.part, columns)
        # A file that was sent as its rows is still one split.
        starts = source.splits(None) if split.part is None else [split.part]
        return (table for start in starts for table in source.read(start, columns))

    def name(self, split: _Split) -> str:
        if (path := self._names[split.source]) is None:
            return f"the rows from {split.part} of a dataset in memory"
        return str(path) if split.part is None else f"row group {split.part} of {path}"

    def _may_match(self, filter: Any) -> Sequence[int]:
        """The numbers of the sources whose partitions don't contradict the filter."""
        if filter is None or not filters.binds(filter, self.schema):
            return range(len(self._sources))
        guarantees = (
            source.fragment.partition_expression
            if isinstance(source, DatasetFile)
            else ds.scalar(True)
            for source in self._sources
        )
        return possible(guarantees, filter, self.schema)


def _sources_of(dataset: Any, filter: Any) -> Iterator[DatasetFile | ArrowTable]:
    """pyarrow has no public way to get the filter of `dataset.filter(...)`, or its files.

    The two private names used here were checked against pyarrow 19 and 27.
    """
    tests = [f for f in (filter, dataset._scan_options.get("filter")) if f is not None]
    is_wrapper = hasattr(ds, "FilteredDataset") and isinstance(dataset, ds.FilteredDataset)
    if is_wrapper:
        tests.append(dataset.filter_expression)
    filter = functools.reduce(lambda one, other: one & other, tests) if tests else None
    if is_wrapper or isinstance(dataset, ds.UnionDataset):
        for child in [dataset.child] if is_wrapper else dataset.children:
            yield from _sources_of(child, filter)
    elif isinstance(dataset, ds.FileSystemDataset):
        schema = dataset.schema
        yield from (
            DatasetFile(fragment, schema, filter) for fragment in dataset._get_fragments(filter)
        )
    else:
        yield ArrowTable(dataset.to_table(filter=filter, use_threads=False))


def _sendable(sources: list[Any], columns: list[str]) -> Iterator[DatasetFile | ArrowTable]:
    """The sources, in a form that gives the same rows in another process.

    When pyarrow pickles a CSV file's options, it silently drops the `encoding` and the
    `invalid_row_handler`, and nothing shows whether they were set. So each file is read with a
    copy of its options too. If that gives anything else, the rows are sent in place of the file.
    """
    size = 0
    for source in sources:
        if not isinstance(source, DatasetFile) or source.kind != "csv":
            yield source
            continue
        table = source.read(None, columns)
        if source.copy_gives(table):
            yield source
        elif (size := size + table.nbytes) <= _MOST_SENT_BYTES:
            yield ArrowTable(table)
        else:
            raise Unsendable(
                f"pyarrow can't send the encoding or invalid_row_handler of {source.fragment.path} "
                "to another process, and the rows are too many to send instead. Use "
                'worker_mode="thread", or convert the files with pyarrow.dataset.write_dataset'
            )
