"""The checks that every table format has to pass."""

import json

import pyarrow.compute as pc

from feedline import DataLoader
from feedline.datasets import TableDataset
from tests.datasets.tables.files import flat, ids, load


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def s3_options(store):
    return {**store.options(), "client_kwargs": {"region_name": "us-east-1"}}


def check_against_scan(table, scanned, **storage):
    """`scanned` is what the table's own library reads."""
    expected = by_id(scanned.to_pylist())
    dataset = TableDataset(table, batch_format="pyarrow", **storage)
    assert len(dataset) == len(expected)
    batches = load(dataset, 7, shuffle=True, shuffle_buffer=15)
    assert by_id(row for batch in batches for row in batch.to_pylist()) == expected
    options = {"num_workers": 1, "worker_mode": "process", "timeout": 100}
    assert load(dataset, 7, shuffle=True, shuffle_buffer=15, **options) == batches

    some = TableDataset(table, ["id"], pc.field("id") > 3, **storage)
    assert sorted(flat(load(some, 4))) == [row["id"] for row in expected if row["id"] > 3]
    assert len(flat(load(TableDataset(table, ["id"], limit=7, **storage), 3))) == 7


def check_pinning(open_table, change):
    def make():
        return DataLoader(TableDataset(open_table(), ["id"]), 4, True, seed=3, num_workers=0)

    expected, before = ids(make()), make()
    batches = iter(before)
    had = [next(batches)]
    state = json.loads(json.dumps(before.state_dict()))
    change()
    assert ids([*had, *batches]) == expected

    after = make()
    assert after.dataset.snapshot != before.dataset.snapshot
    assert len(after.dataset) != len(before.dataset)
    after.load_state_dict(state)
    assert after.dataset.snapshot == before.dataset.snapshot
    assert ids([*had, *after]) == expected
