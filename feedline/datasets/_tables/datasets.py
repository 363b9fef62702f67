"""`ParquetDataset` and `TableDataset`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from feedline._random.permutation import Indices
from feedline._system.checks import optional_integer, require
from feedline._system.errors import located
from feedline.datasets._blocks import Batcher, BlockDataset, Piece
from feedline.datasets._storage import Paths
from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.stores import redacting_errors
from feedline.datasets._traits import Traits, running

BatchFormat = Literal["numpy", "pyarrow", "row"]

_ROWS_AT_ONCE = 64  # As dicts or decoded images, a whole row group may not fit in memory.


class _Tabular(BlockDataset):
    def __init__(
        self,
        adapter: TableAdapter,
        columns: Sequence[str] | None,
        filter: Any,
        limit: int | None,
        **output: Any,
    ) -> None:
        self._query = columns, filter, optional_integer("limit", limit)
        self._output_options = output
        self._open(adapter)
        self._schema_id = adapter._schema_id  # as checkpoints name it

    @property
    def schema(self) -> Any:
        """The `pyarrow.Schema` of the chosen columns, before codecs and the transform."""
        return self._scan.schema

    def __iter__(self) -> Iterator[Any]:
        """A batch for each row group or split, in order; or the rows, if those were asked for."""
        return self._share(0, 1)

    def _share(self, lane: int, lanes: int) -> Iterator[Any]:
        if self._by_row and 0 < len(self._counts) < lanes:  # Or some lanes would have nothing.
            yield from itertools.islice(self._share(0, 1), lane, None, lanes)
            return
        for block, count in list(enumerate(self._counts.tolist()))[lane::lanes]:
            for batch in self._batches_of(block, count):
                yield from batch if self._by_row else [batch]

    def _batches_of(self, block: int, count: int) -> Iterator[Any]:
        step = _ROWS_AT_ONCE if self._by_row else count
        try:
            batcher = self._batcher(list(self._decode(Piece(block, 0, count))), None)
            for start in range(0, count, step):
                yield batcher(slice(start, start + step), np.empty)
        except Exception as error:
            raise located(error, f"while reading {self._name(block)}") from None

    def _open(self, adapter: TableAdapter) -> None:
        from feedline.datasets._tables.output import Output
        from feedline.datasets._tables.scan import Scan
        from feedline.datasets._tables.selection import Selection

        # Counting may take long, so the other options are checked first.
        output = Output(Selection(adapter.schema, self._query[0]).schema, **self._output_options)
        self._scan, self._output = Scan(adapter, *self._query), output
        self._counts, self._read_ahead = self._scan.counts, adapter.read_ahead
        self._costly, self._by_row = output.costly, output.by_row

    def _decode(self, piece: Piece) -> Generator[Any, None, None]:
        return self._scan.decode(piece)

    def _batcher(self, chunks: list[Any], order: Indices | None) -> Batcher:
        return self._output.batcher(chunks, order)

    def _name(self, block: int) -> str:
        return self._scan.name(block)

    def _window_rows(self) -> int:
        return self._scan.window_rows

    def _fingerprint(self) -> dict[str, Any]:
        fingerprint = self._scan.fingerprint()
        if self._schema_id is not None:
            fingerprint["schema_id"] = self._schema_id
        return fingerprint

    def _rewind(self, fingerprint: Mapping[str, Any]) -> bool:
        adapter = self._scan.adapter
        snapshot, schema_id = fingerprint.get("snapshot"), fingerprint.get("schema_id")
        has_its_rows = snapshot in (None, adapter.snapshot)
        if has_its_rows and schema_id in (None, adapter._schema_id):
            self._schema_id = schema_id
            return False
        try:
            with redacting_errors(adapter._storage_options):
                self._reopen(adapter if has_its_rows else adapter.at(snapshot), schema_id)
        except Exception as error:
            raise ValueError(
                f"The checkpoint is for snapshot {snapshot!r}, which this table can't open: {error}"
            ) from error
        self._schema_id = schema_id
        return True

    def _reopen(self, adapter: TableAdapter, schema_id: int | None) -> None:
        """Open the columns that the checkpoint saw, unless the arguments name newer ones."""
        earlier = adapter
        try:
            self._open(earlier := adapter._with_schema(schema_id))
        except ValueError:
            if earlier is adapter:
                raise
            self._open(adapter)

    def _traits(self) -> Traits:
        return running(self._output.users_functions)._replace(
            kind="table",
            fork_safe=self._scan.adapter.fork_safe,
            fingerprint=self._fingerprint,
            rewind=self._rewind,
        )


class ParquetDataset(_Tabular):
    """Rows from Parquet files, which a loader turns into batches a whole column at a time.

    Its length is its number of rows, but it can't be indexed. Give it to any of feedline's loaders,
    including the torch and Paddle drop-ins. A plain `for` loop over it gives one batch for each row
    group, in order.

    Args:
        paths: A file, folder, glob, brace range or URL, or a list of those. Folders with names such
            as `year=2020` become columns.
        columns: The columns to read, in the order that you want. "a.b" names the field b of the
            struct a. With None, all columns are read.
        filter: Which rows to read, as a pyarrow expression or as tuples such as
            `[("year", ">=", 2020)]`.
        limit: Keep only this many rows, counted from the first that passes the filter. The limit is
            for all ranks together, and applies before shuffling.
        transform: A function that takes a whole batch, and returns what your loop gets. It runs in
            the workers, and may add, drop or reshape columns. With `batch_format="row"`, it is
            called for each row.
        batch_format: "numpy" makes a batch a dict of columns. "pyarrow" makes it a
            `pyarrow.RecordBatch`. "row" makes it a list with a dict for each row.
        to_tensor_fn: A function that takes a `RecordBatch` and returns a batch. It replaces the
            conversion to NumPy, and runs before `transform`.
        lists: What a column of lists becomes. "dense" gives one array, and needs the lists in a
            batch to be equally long. "ragged" gives a Python list of arrays. "auto" is dense where
            it can be, and otherwise ragged. "pad" pads the lists into one array, and adds the
            column `<name>_lengths`. It may also be a dict from column names to these choices.
        pad_value: The value to pad lists with, or a dict from column names to such values.
        mask_nulls: The names of the columns that get a column `<name>_mask`, which is false at each
            null. True means all of them.
        fill_nulls: The value to put in place of nulls, or a dict from column names to such
            values. Without this or `mask_nulls`, a null in an array is an error.
        codecs: A dict that gives a decoder for columns of bytes. A decoder is "image", "ndarray",
            "compressed_ndarray", or a function that takes bytes and returns an array. It also works
            on a Hugging Face column of `bytes` and `path`. A Petastorm dataset has its own codecs,
            and None switches one of those off.
        storage_options: Options for the fsspec file system that serves the URLs, such as
            credentials or an endpoint.

    Examples:
        >>> events = ParquetDataset("events/", ["id", "price"], filter=[("label", "=", 1)])
        >>> len(events)
        500
        >>> next(iter(DataLoader(events, batch_size=3)))
        {'id': array([1, 3, 5]), 'price': array([0.1, 0.3, 0.5])}
    """

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None = None,
        filter: Any = None,
        limit: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        batch_format: BatchFormat = "numpy",
        *,
        to_tensor_fn: Callable[[Any], Any] | None = None,
        lists: str | Mapping[str, str] = "auto",
        pad_value: Any = 0,
        mask_nulls: bool | Collection[str] = False,
        fill_nulls: Any = None,
        codecs: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        require("pyarrow", "parquet")
        from feedline.datasets._tables.filters import expression
        from feedline.datasets._tables.parquet import ParquetFiles

        files = ParquetFiles(paths, columns, expression(filter), storage_options)
        super().__init__(
            files,
            columns,
            filter,
            limit,
            stored_codecs=files.codecs,
            transform=transform,
            batch_format=batch_format,
            to_tensor_fn=to_tensor_fn,
            lists=lists,
            pad_value=pad_value,
            mask_nulls=mask_nulls,
            fill_nulls=fill_nulls,
            codecs=codecs,
        )


class TableDataset(_Tabular):
    """Rows from one version of a table, read in the same way as a `ParquetDataset`.

    It reads the version that the table has when the dataset is made, and leaves out rows that have
    been deleted or overwritten.

    Args:
        table: A Delta, Iceberg, Lance or Paimon table, as its own library opens it, or the table's
            folder or URL. It may also be a pandas, Polars or Dask frame, an Arrow table, or a
            `TableAdapter`. For CSV, JSON, ORC and Arrow files, pass a `pyarrow.dataset.Dataset`.
        columns: As in `ParquetDataset`.
        filter: As in `ParquetDataset`.
        limit: As in `ParquetDataset`.
        transform: As in `ParquetDataset`.
        batch_format: As in `ParquetDataset`.
        to_tensor_fn: As in `ParquetDataset`.
        lists: As in `ParquetDataset`.
        pad_value: As in `ParquetDataset`.
        mask_nulls: As in `ParquetDataset`.
        fill_nulls: As in `ParquetDataset`.
        codecs: As in `ParquetDataset`.
        storage_options: Options for the store, as fsspec takes them, if `table` is a URL. A table
            that you have opened already has its own.

    Examples:
        >>> import pyarrow as pa
        >>> orders = TableDataset(pa.table({"id": [1, 2, 3]}))
        >>> [batch["id"].tolist() for batch in DataLoader(orders, batch_size=2)]
        [[1, 2], [3]]
    """

    def __init__(
        self,
        table: Any,
        columns: Sequence[str] | None = None,
        filter: Any = None,
        limit: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        batch_format: BatchFormat = "numpy",
        *,
        to_tensor_fn: Callable[[Any], Any] | None = None,
        lists: str | Mapping[str, str] = "auto",
        pad_value: Any = 0,
        mask_nulls: bool | Collection[str] = False,
        fill_nulls: Any = None,
        codecs: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        require("pyarrow", "parquet")
        from feedline.datasets._tables.formats import adapter_for

        super().__init__(
            adapter_for(table, columns, filter, storage_options),
            columns,
            filter,
            limit,
            stored_codecs={},
            transform=transform,
            batch_format=batch_format,
            to_tensor_fn=to_tensor_fn,
            lists=lists,
            pad_value=pad_value,
            mask_nulls=mask_nulls,
            fill_nulls=fill_nulls,
            codecs=codecs,
        )

    @property
    def snapshot(self) -> int | str | None:
        """The version of the table that is being read. Loading a checkpoint may change it."""
        return self._scan.adapter.snapshot
