"""Paimon needs pyarrow 19, so test_formats.py runs these in a process that has it."""

import os

import pyarrow as pa
import pytest
from pypaimon import CatalogFactory, Schema
from pypaimon.schema.data_types import AtomicType
from pypaimon.schema.schema_change import SchemaChange

from feedline.datasets import ParquetDataset, TableDataset
from tests.datasets.tables.files import flat, load, numbered
from tests.datasets.tables.formats import check_against_scan, check_pinning, check_resumed_columns


@pytest.fixture
def create(tmp_path):
    def create(schema, **options):
        catalog = CatalogFactory.create({"warehouse": str(tmp_path)})
        catalog.create_database("d", True)
        catalog.create_table("d.t", Schema.from_pyarrow_schema(schema, **options), False)
        return catalog.get_table("d.t")

    return create


def write(table, data):
    builder = table.new_batch_write_builder()
    writer = builder.new_write()
    writer.write_arrow(data)
    builder.new_commit().commit(writer.prepare_commit())
    writer.close()


def scan(table):
    builder = table.new_read_builder()
    return builder.new_read().to_arrow(builder.new_scan().plan().splits())


def keyed(data, *keys):
    return data.cast(pa.schema([f.with_nullable(f.name not in keys) for f in data.schema]))


def test_pyarrow_is_the_oldest_supported():
    assert pa.__version__.startswith("19.")


def test_a_keyed_table_is_merged(create):
    data = keyed(numbered(0, 40), "id")
    table = create(data.schema, primary_keys=["id"], options={"bucket": "3"})
    assert load(TableDataset(table)) == []
    write(table, data)
    write(table, data.slice(10, 20).set_column(1, "x", pa.array([-1] * 20, pa.float32())))
    check_against_scan(table, scan(table))
    check_pinning(lambda: table, lambda: write(table, keyed(numbered(30, 50), "id")))
    assert len(TableDataset(table.table_path)) == 50
    with pytest.raises(ValueError, match="a table in Paimon format"):
        ParquetDataset(table.table_path)


def test_resuming_gives_the_columns_that_the_checkpoint_saw(create, tmp_path):
    create(pa.schema({"id": pa.int64(), "a": pa.int64()}))
    catalog = CatalogFactory.create({"warehouse": str(tmp_path)})
    check_resumed_columns(
        lambda: catalog.get_table("d.t"),
        lambda data: write(catalog.get_table("d.t"), data),
        lambda old, new: catalog.alter_table("d.t", [SchemaChange.rename_column(old, new)]),
        lambda name: catalog.alter_table("d.t", [SchemaChange.add_column(name, AtomicType("INT"))]),
    )


def test_deleted_rows_are_left_out(create):
    data = numbered(0, 20)
    options = ["row-tracking", "data-evolution", "deletion-vectors"]
    table = create(data.schema, options={f"{option}.enabled": "true" for option in options})
    write(table, data)
    write(table, numbered(20, 40))
    builder = table.new_batch_write_builder()
    predicate = table.new_read_builder().new_predicate_builder().is_in("id", [2, 5, 30])
    builder.new_commit().commit(builder.new_update().delete_by_predicate(predicate))
    assert len(scan(table)) == 37
    check_against_scan(table, scan(table))


def test_a_limit_counts_merged_rows_and_uses_both_workers(create):
    data = keyed(pa.table({"id": range(8), "p": [0] * 4 + [1] * 4}), "id", "p")
    options = {"primary_keys": ["p", "id"], "partition_keys": ["p"], "options": {"bucket": "1"}}
    table = create(data.schema, **options)
    for rows in (data, data, data.take([0, 1, 4, 5])):
        write(table, rows)
    splits = table.new_read_builder().new_scan().plan().splits()
    assert [split.row_count for split in splits] == [10, 10]

    dataset = TableDataset(table, limit=8, transform=lambda batch: {**batch, "pid": os.getpid()})
    batches = load(dataset, 2, num_workers=2)
    assert len(dataset) == 8
    assert sorted(flat(batches)) == list(range(8))
    assert len({batch["pid"] for batch in batches}) == 2
