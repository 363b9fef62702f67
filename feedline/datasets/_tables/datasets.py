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
    """Parquet files, which a loader reads a batch at a time. Its length is its number of rows.

    Args:
        paths: A file, folder, glob or URL, or a list of those. Hive partitions become columns.
        columns: The columns to read, in this order. "a.b" names the field b of the struct a.
        filter: A pyarrow expression, or tuples such as `[("year", ">=", 2020)]`.
        limit: Use only the first so many rows that pass the filter, over all ranks.
        transform: Takes a whole batch, and returns what the loop gets.
        batch_format: "numpy" for a dict of columns, "pyarrow" for a RecordBatch, or "row".
        to_tensor_fn: Turns a RecordBatch into a batch, in place of the conversion to NumPy.
        lists: "auto" makes a batch's lists dense if they are equally long. "dense" insists on it,
            "ragged" never does it, and "pad" pads them and adds `<name>_lengths`. Or a dict of
            those, by column.
        pad_value: What padding is made of: a value, or a dict by column.
        mask_nulls: True, or the columns that get a `<name>_mask`, which is false at nulls.
        fill_nulls: What stands in for nulls: a value, or a dict by column.
        codecs: By binary column: "ndarray", "compressed_ndarray", "image", or a function from
            bytes to an array. A Hugging Face column of `bytes` and `path` counts as binary. A
            Petastorm dataset brings its own codecs, and None switches one off.
        storage_options: For s3://, gs:// and http(s):// URLs, as fsspec takes them.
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
    """One version of a table, read like a `ParquetDataset` and with the same options.

    Args:
        table: A Paimon, Lance, Delta or Iceberg table, as its own library opens it, or its
            folder or URL; a `pyarrow.dataset.Dataset`, which reads CSV, JSON, ORC and Arrow
            files; an Arrow table; a pandas, Polars or Dask frame; or a `TableAdapter`.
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
        """The version being read. Loading a checkpoint goes back to the one that it saw."""
        return self._scan.adapter.snapshot
