"""A `pyarrow.dataset.Dataset`. pyarrow reads every file, so the user's options for it apply."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.json
from pyarrow.fs import LocalFileSystem

from feedline._errors import Unsendable
from feedline.datasets._tables import filters, rowgroups
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.formats.memory import ArrowTable
from feedline.datasets._tables.pruning import possible
from feedline.datasets._tables.selection import Selection

_CHUNK_ROWS = 1 << 17
_MOST_SENT_BYTES = 1 << 30


class _Split(NamedTuple):
    source: int  # its place among the adapter's files and tables
    part: int | None  # a row group, the first of some rows in memory, or None for a whole file
    rows: int | None


class _File(NamedTuple):
    fragment: Any
    schema: Any
    filter: Any  # the dataset's own

    @property
    def kind(self) -> str:
        return str(self.fragment.format.default_extname)

    def parts(self) -> list[tuple[int | None, int | None]]:
        """Each part, with its number of rows if that is recorded."""
        is_whole = self.filter is None
        if self.kind == "parquet":
            return [(g.id, g.num_rows if is_whole else None) for g in self.fragment.row_groups]
        is_recorded = is_whole and self.kind not in ("csv", "json")
        return [(None, self.fragment.count_rows() if is_recorded else None)]

    def read(self, group: int | None, columns: Sequence[str]) -> Iterator[Any]:
        if self.kind == "json":
            return iter([self._read_json(columns)])
        fragment, size = self.fragment, _CHUNK_ROWS
        if group is not None:
            fragment = fragment.subset(row_group_ids=[group])
            size = min(size, rowgroups.rows_per_chunk(fragment.metadata.row_group(group)))
        return rowgroups.in_chunks_that_fit(lambda size: [self.scan(fragment, columns, size)], size)

    def scan(self, fragment: Any, columns: Sequence[str], size: int = _CHUNK_ROWS) -> Any:
        """To the end, since an unfinished scan goes on in pyarrow's threads, even during a fork."""
        # A plain name would be read as a path into structs if it held a dot.
        fields = {name: ds.field(name) for name in columns}
        return fragment.to_table(
            self.schema, columns=fields, filter=self.filter, batch_size=size, use_threads=False
        )

    def _read_json(self, columns: Sequence[str]) -> Any:
        """Not by pyarrow's scanner, which gives nulls for a field that the first block lacks."""
        fragment = self.fragment
        whole = Selection(self.schema, None).schema
        names = list(dict.fromkeys([*columns, *filters.tested_by(self.filter, whole).names]))
        schema = pa.schema(map(whole.field, names))
        partition = ds.get_partition_keys(fragment.partition_expression)
        given = fragment.format.default_fragment_scan_options
        stored = pa.schema([field for field in schema if field.name not in partition])
        reading = pyarrow.json.ReadOptions(False, given.read_options.block_size)
        parsing = pyarrow.json.ParseOptions(
            stored, given.parse_options.newlines_in_values, "ignore"
        )
        system = fragment.filesystem  # Only this way of opening a file decompresses it.
        with system.open_input_stream(fragment.path) if system else fragment.open() as stream:
            table = pyarrow.json.read_json(stream, reading, parsing)
        arrays = {name: table[name] for name in stored.names}
        constants = {f.name: pa.scalar(partition.get(f.name), f.type) for f in schema}
        table = rowgroups.completed(arrays, table.num_rows, names, constants)
        return table if self.filter is None else filters.passing(table, self.filter, {})


class Adapter(TableAdapter):
    def __init__(self, dataset: Any, needed: Callable[[str], bool]) -> None:
        self.schema = dataset.schema
        self._needed = [name for name in self.schema.names if needed(name)]
        self._sources = list(_sources_of(dataset, None))
        self._names = [s.fragment.path if isinstance(s, _File) else None for s in self._sources]
        self._sendable: list[_File | ArrowTable] | None = None
        systems = (s.fragment.filesystem for s in self._sources if isinstance(s, _File))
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
            if isinstance(source, _File):
                yield from (_Split(number, *part) for part in source.parts())
            else:
                yield from (_Split(number, at, source.count(at)) for at in source.splits(None))

    def count(self, split: _Split) -> int | None:
        return split.rows

    def read(self, split: _Split, columns: Sequence[str]) -> Any:
        source = self._sources[split.source]
        if isinstance(source, _File):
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
        if filter is None:
            return range(len(self._sources))
        guarantees = (
            source.fragment.partition_expression if isinstance(source, _File) else ds.scalar(True)
            for source in self._sources
        )
        return possible(guarantees, filter, self.schema)


def _sources_of(dataset: Any, filter: Any) -> Iterator[_File | ArrowTable]:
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
        yield from (_File(fragment, schema, filter) for fragment in dataset._get_fragments(filter))
    else:
        yield ArrowTable(dataset.to_table(filter=filter, use_threads=False))


def _sendable(sources: list[Any], columns: list[str]) -> Iterator[_File | ArrowTable]:
    """The sources, in a form that gives the same rows in another process.

    When pyarrow pickles a CSV file's options, it silently drops the `encoding` and the
    `invalid_row_handler`, and nothing shows whether they were set. So each file is read with a
    copy of its options too. If that gives anything else, the rows are sent in place of the file.
    """
    size = 0
    for source in sources:
        if not isinstance(source, _File) or source.kind != "csv":
            yield source
            continue
        table = source.scan(source.fragment, columns)
        if _copy_gives(table, source):
            yield source
        elif (size := size + table.nbytes) <= _MOST_SENT_BYTES:
            yield ArrowTable(table)
        else:
            raise Unsendable(
                f"pyarrow can't send the encoding or invalid_row_handler of {source.fragment.path} "
                "to another process, and the rows are too many to send instead. Use "
                'worker_mode="thread", or convert the files with pyarrow.dataset.write_dataset'
            )


def _copy_gives(table: Any, file: _File) -> bool:
    copy = cloudpickle.loads(cloudpickle.dumps(file))
    # Without a handler of its own, the copy would print a traceback at an invalid row.
    options = copy.fragment.format.parse_options
    options.invalid_row_handler = lambda row: "error"
    copy.fragment.format.parse_options = options
    try:
        copied = copy.scan(copy.fragment, table.column_names)
    except pa.ArrowException:
        return False
    ours, theirs = table.to_batches(), copied.to_batches()
    # Bytes are compared, because NaN doesn't equal itself.
    return len(ours) == len(theirs) and all(
        one.serialize().equals(other.serialize()) for one, other in zip(ours, theirs, strict=True)
    )
