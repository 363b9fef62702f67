"""Reads one file of a `pyarrow.dataset.Dataset`, with the user's options for its format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.json
import pyarrow.parquet as pq

from feedline.datasets._tables import filters, rowgroups, schemas
from feedline.datasets._tables.selection import Selection


class DatasetFile(NamedTuple):
    fragment: Any
    schema: Any  # the dataset's
    filter: Any  # the dataset's

    @property
    def kind(self) -> str:
        return str(self.fragment.format.default_extname)

    def parts(self) -> list[tuple[int | None, int | None]]:
        """Each row group, or None for the whole file, and its rows if their number is recorded."""
        is_whole = self.filter is None
        if self.kind == "parquet":
            return [(g.id, g.num_rows if is_whole else None) for g in self.fragment.row_groups]
        is_recorded = is_whole and self.kind not in ("csv", "json")
        return [(None, self.fragment.count_rows() if is_recorded else None)]

    def read(self, group: int | None, columns: Sequence[str]) -> Any:
        """One table. An unfinished scan would go on in pyarrow's threads, even during a fork."""
        if self.kind == "json":
            return self._read_json(columns)
        fragment = self.fragment if group is None else self.fragment.subset(row_group_ids=[group])
        # A plain name would be read as a path into structs if it held a dot.
        fields = {name: ds.field(name) for name in columns}
        try:
            return fragment.to_table(self.schema, fields, self.filter, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            if group is None or not rowgroups.is_overflow(error):
                raise
        return pa.concat_tables(self._read_in_chunks(group, columns))

    def copy_gives(self, table: Any) -> bool:
        """Whether a pickled copy of this CSV file reads as the same table."""
        copy = cloudpickle.loads(cloudpickle.dumps(self))
        # Without a handler of its own, the copy would print a traceback at an invalid row.
        options = copy.fragment.format.parse_options
        options.invalid_row_handler = lambda row: "error"
        copy.fragment.format.parse_options = options
        try:
            ours, theirs = table.to_batches(), copy.read(None, table.column_names).to_batches()
        except pa.ArrowException:
            return False
        # Bytes are compared, because NaN doesn't equal itself.
        return len(ours) == len(theirs) and all(
            one.serialize().equals(other.serialize())
            for one, other in zip(ours, theirs, strict=True)
        )

    def _read_json(self, columns: Sequence[str]) -> Any:
        """Avoids pyarrow's scanner, which gives nulls for a field that the first block lacks."""
        fragment, schema = self.fragment, self._with_tested(columns)
        given = fragment.format.default_fragment_scan_options
        reading = pyarrow.json.ReadOptions(False, given.read_options.block_size)
        partition = ds.get_partition_keys(fragment.partition_expression)
        stored = pa.schema([field for field in schema if field.name not in partition])
        newlines = given.parse_options.newlines_in_values
        parsing = pyarrow.json.ParseOptions(stored, newlines, unexpected_field_behavior="ignore")
        system = fragment.filesystem  # Only this way of opening a file decompresses it.
        with system.open_input_stream(fragment.path) if system else fragment.open() as stream:
            return self._finished(pyarrow.json.read_json(stream, reading, parsing), schema)

    def _read_in_chunks(self, group: int, columns: Sequence[str]) -> Iterator[Any]:
        """Avoids pyarrow's scanner, which decodes a whole row group at once."""
        fragment, schema = self.fragment, self._with_tested(columns)
        unit = fragment.format.read_options.coerce_int96_timestamp_unit
        with fragment.open() as stream:
            parquet = pq.ParquetFile(stream, pre_buffer=False, coerce_int96_timestamp_unit=unit)
            for chunk in rowgroups.in_chunks_that_fit(
                lambda size: parquet.iter_batches(size, [group], schema.names, use_threads=False),
                max(1, parquet.metadata.row_group(group).num_rows // 8),
            ):
                yield self._finished(chunk, schema)

    def _with_tested(self, columns: Sequence[str]) -> Any:
        """The schema of these columns, and of those that the dataset's filter needs."""
        whole = Selection(self.schema, None).schema
        names = dict.fromkeys([*columns, *filters.tested_by(self.filter, whole).names])
        return pa.schema(map(whole.field, names))

    def _finished(self, stored: Any, schema: Any) -> Any:
        """Does the rest of the scanner's work: partition columns, types and the filter."""
        partition = ds.get_partition_keys(self.fragment.partition_expression)
        constants = {f.name: pa.scalar(partition.get(f.name), f.type) for f in schema}
        arrays = dict(zip(stored.column_names, stored.columns, strict=True))
        table = rowgroups.completed(arrays, stored.num_rows, schema.names, constants)
        table = schemas.conform(table, schema)
        return table if self.filter is None else filters.passing(table, self.filter, {})
