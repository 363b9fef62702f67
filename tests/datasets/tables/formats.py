"""The checks that every table format has to pass."""

import json
import zlib

import pyarrow as pa
import pyarrow.compute as pc

from feedline import DataLoader
from feedline.datasets import TableDataset
from tests.datasets.tables.files import flat, ids, load, plain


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


def as_first_released(state):
    """The checkpoint as feedline wrote it before it recorded a table's schema."""
    state = {**json.loads(state["position"]), "version": 3}
    del state["dataset_states"], state["checksum"], state["fingerprint"]["schema_id"]
    return {**state, "checksum": zlib.crc32(json.dumps(state, sort_keys=True).encode())}


def check_resumed_columns(open_table, append, rename, add):
    """For an empty table of `id` and `a`, whose schema can change without a new snapshot."""

    def make(columns=None):
        return DataLoader(TableDataset(open_table(), columns), 2, num_workers=0)

    def resumed(state, columns=None):
        (loader := make(columns)).load_state_dict(state)
        return plain(list(loader))

    append(pa.table({"id": [0, 1, 2], "a": [5, 6, 7]}))
    rename("a", "label")
    next(iter(first := make()))
    state, rest = first.state_dict(), [{"id": [2], "label": [7]}]
    assert resumed(state) == resumed(as_first_released(state)) == rest
    append(pa.table({"id": [3], "label": [8]}))
    assert resumed(state) == resumed(state, ["id", "label"]) == rest
    assert resumed(as_first_released(state)) == rest

    rename("label", "target")
    add("extra")
    assert resumed(state) == rest
    assert resumed(state, ["target"]) == [{"target": [7]}]
    assert [batch["id"] for batch in resumed(as_first_released(state))] == [[2]]
