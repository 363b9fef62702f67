"""test_isolated.py runs this in a network namespace, with pyarrow 19."""

import pytest
from pypaimon import CatalogFactory, Schema

from feedline.datasets import TableDataset
from tests.datasets.tables.files import numbered
from tests.datasets.tables.formats import check_against_scan, s3_options
from tests.datasets.tables.with_pyarrow19 import keyed, scan, write


def test_a_keyed_table_in_s3(store, tmp_path):
    data, catalog = (
        keyed(numbered(0, 20), "id"),
        CatalogFactory.create({"warehouse": str(tmp_path)}),
    )
    schema = Schema.from_pyarrow_schema(data.schema, primary_keys=["id"], options={"bucket": "2"})
    catalog.create_database("d", True)
    catalog.create_table("d.t", schema, False)
    for rows in (data, data.slice(5)):
        write(table := catalog.get_table("d.t"), rows)
    store.put_folder(tmp_path)
    check_against_scan(store.url("d.db/t"), scan(table), storage_options=s3_options(store))
    with pytest.raises(ValueError, match=r"no counterpart to storage_options \['anon'\]"):
        TableDataset(store.url("d.db/t"), storage_options={"anon": True, **store.options()})
