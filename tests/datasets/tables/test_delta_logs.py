"""Delta tables that other engines write and deltalake's own writer doesn't, made by hand."""

import json
import struct
import uuid
import zlib
from urllib.parse import quote

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.datasets import TableDataset
from tests.datasets.tables.files import flat, load

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def field(name, kind="long", number=None, physical=None):
    mapping = {"id": number, "physicalName": physical or f"col-{number}"} if number else {}
    metadata = {f"delta.columnMapping.{key}": value for key, value in mapping.items()}
    return {"name": name, "type": kind, "nullable": True, "metadata": metadata}


def struct_of(*fields):
    return {"type": "struct", "fields": list(fields)}


def with_id(name, kind, number):
    return pa.field(name, kind, metadata={"PARQUET:field_id": str(number)})


def deletion_vector(folder, rows):
    """A file that holds the rows as a 64-bit Roaring bitmap with one array container."""
    bitmap = struct.pack(f"<IIHHI{len(rows)}H", 12346, 1, 0, len(rows) - 1, 16, *sorted(rows))
    data = struct.pack("<IQI", 1681511377, 1, 0) + bitmap
    path = folder / f"deletion_vector_{uuid.uuid4()}.bin"
    path.write_bytes(struct.pack(">BI", 1, len(data)) + data + struct.pack(">I", zlib.crc32(data)))
    place = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1}
    return {**place, "sizeInBytes": len(data), "cardinality": len(rows)}


def add(folder, name, table, partition=None, deleted=(), absolute=False):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=3)
    action = {
        "path": path.as_uri() if absolute else quote(name, "/="),
        "partitionValues": partition or {},
        "size": path.stat().st_size,
        "modificationTime": 0,
        "dataChange": True,
        "stats": json.dumps({"numRecords": len(table)}),
    }
    return action | ({"deletionVector": deletion_vector(folder, deleted)} if deleted else {})


def commit(folder, fields, adds, features=(), partitioned_by=(), mapping=None):
    settings = {"delta.columnMapping.mode": mapping, "delta.columnMapping.maxColumnId": "99"}
    features = [*features, *(["columnMapping"] if mapping else [])]
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    metadata = {
        "id": "t",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps(struct_of(*fields)),
        "partitionColumns": list(partitioned_by),
        "configuration": settings if mapping else {},
    }
    log = [
        {"protocol": {**versions, "readerFeatures": features, "writerFeatures": features}},
        {"metaData": metadata},
        *({"add": action} for action in adds),
    ]
    (folder / "_delta_log").mkdir()
    (folder / "_delta_log" / f"{0:020}.json").write_text("\n".join(map(json.dumps, log)))
    return folder


def rows(table, *arguments):
    return list(TableDataset(table, *arguments, batch_format="row"))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sets(st.integers(0, 7)), st.booleans()), min_size=4, max_size=4))
def test_each_file_loses_the_rows_of_its_own_deletion_vector(tmp_path_factory, files):
    folder, adds, live = tmp_path_factory.mktemp("delta") / "a b", [], []
    names = ["a", "a b", "a%20b", "é#?"]
    for number, (name, (deleted, absolute)) in enumerate(zip(names, files, strict=True)):
        table = pa.table({"id": range(number * 8, number * 8 + 8)})
        adds.append(add(folder, f"p={name}/part-0.parquet", table, {"p": name}, deleted, absolute))
        live += [number * 8 + row for row in range(8) if row not in deleted]
    commit(folder, [field("id"), field("p", "string")], adds, ["deletionVectors"], ["p"])
    dataset = TableDataset(folder)
    assert len(dataset) == len(live)
    assert sorted(flat(load(dataset, 2, shuffle=True, shuffle_buffer=4))) == live
    assert sorted(flat(TableDataset(folder, filter=[("p", "=", "a")]))) == [
        n for n in live if n < 8
    ]


def test_a_deletion_vector_that_does_not_fit_its_file_is_refused(tmp_path):
    adds = [add(tmp_path, "f.parquet", pa.table({"id": [1, 2]}), deleted=[5])]
    with pytest.raises(Exception, match=r"f\.parquet"):
        TableDataset(commit(tmp_path, [field("id")], adds, ["deletionVectors"]))


@pytest.mark.parametrize("stored", [3, 9, None])
def test_a_filter_sees_the_logs_partition_value_even_if_the_file_has_that_column(tmp_path, stored):
    table = pa.table({"id": [1], "p": pa.array([stored], pa.int64())})
    adds = [add(tmp_path, "f.parquet", table, {"p": "3"})]
    commit(tmp_path, [field("id"), field("p")], adds, partitioned_by=["p"])
    assert rows(tmp_path) == rows(tmp_path, None, [("p", "=", 3)]) == [{"id": 1, "p": 3}]
    assert rows(tmp_path, None, [("p", "=", 9)]) == []


def test_columns_mapped_by_name_are_found_at_every_depth(tmp_path):
    fields = [field("id", "long", 1), field("s", struct_of(field("inner", "long", 3)), 2)]
    table = pa.table({"col-1": [5], "col-2": [{"inner": 0, "col-3": 6}]})
    adds = [add(tmp_path, "f.parquet", table, {"col-4": "7"})]
    commit(tmp_path, [*fields, field("p", "long", 4)], adds, partitioned_by=["p"], mapping="name")
    scanned = pa.table(deltalake.DeltaTable(tmp_path).scan()).to_pylist()
    assert rows(tmp_path) == scanned == [{"id": 5, "s": {"inner": 6}, "p": 7}]


def test_columns_that_have_swapped_names_keep_their_own_values(tmp_path):
    names = [("a", "b"), ("b", "a"), ("p", "q"), ("q", "p")]
    fields = [field(name, "long", n, physical) for n, (name, physical) in enumerate(names, 1)]
    adds = [add(tmp_path, "f.parquet", pa.table({"a": [1], "b": [2]}), {"p": "3", "q": "4"})]
    commit(tmp_path, fields, adds, partitioned_by=["p", "q"], mapping="name")
    assert rows(tmp_path) == [{"a": 2, "b": 1, "p": 4, "q": 3}]


def test_columns_mapped_by_id_are_found_whatever_each_file_calls_them(tmp_path):
    def inner(number):
        return struct_of(field("v", "long", number), field("added", "string", number + 1))

    fields = [
        field("x", "long", 1),
        field("y", "long", 2),
        field("s", inner(10), 3),
        field("l", {"type": "array", "elementType": inner(20), "containsNull": True}, 4),
        field(
            "m",
            {"type": "map", "keyType": "long", "valueType": inner(30), "valueContainsNull": True},
            5,
        ),
    ]

    def file(name, x, y, v):
        def kind(number):  # The field with the id 90 has been dropped from the table.
            return pa.struct([with_id("added", pa.string(), 90), with_id(v, pa.int32(), number)])

        schema = [
            with_id(y, pa.int64(), 2),
            with_id(x, pa.int64(), 1),
            with_id("s", kind(10), 3),
            with_id("l", pa.list_(kind(20)), 4),
            with_id("m", pa.map_(pa.int64(), kind(30)), 5),
        ]
        value = {"added": "dropped", v: 3}
        columns = [[2, 2], [1, 1], [value, None], [[value], None], [[(9, value)], None]]
        return add(tmp_path, name, pa.table(columns, schema=pa.schema(schema)))

    adds = [file("a.parquet", "y", "x", "v"), file("b.parquet", "col-2", "col-1", "w")]
    value = {"v": 3, "added": None}
    expected = [
        {"x": 1, "y": 2, "s": value, "l": [value], "m": [(9, value)]},
        {"x": 1, "y": 2, "s": None, "l": None, "m": None},
    ]
    assert rows(commit(tmp_path, fields, adds, mapping="id")) == expected * 2
    assert rows(tmp_path, ["s.v"], [("x", "=", 1)]) == [{"s.v": 3}, {"s.v": None}] * 2


def test_fields_without_ids_are_found_by_their_physical_names(tmp_path):
    fields = [field("x", "long", 1), field("s", struct_of(field("inner", "long", 3)), 2)]
    table = pa.table({"col-1": [5], "col-2": [{"col-3": 6}]})
    partly = pa.schema([table.field(0), with_id("col-2", table.field(1).type, 2)])
    adds = [add(tmp_path, "a.parquet", table), add(tmp_path, "b.parquet", table.cast(partly))]
    commit(tmp_path, fields, adds, mapping="id")
    scanned = pa.table(deltalake.DeltaTable(tmp_path).scan()).to_pylist()
    assert rows(tmp_path) == scanned == [{"x": 5, "s": {"inner": 6}}] * 2


def test_a_file_with_neither_ids_nor_physical_names_is_refused(tmp_path):
    adds = [add(tmp_path, "f.parquet", pa.table({"x": [1]}))]
    with pytest.raises(ValueError, match=r"f\.parquet have no ids"):
        TableDataset(commit(tmp_path, [field("x", "long", 1)], adds, mapping="id"))


@pytest.mark.parametrize("feature", ["someFutureFeature", "typeWidening"])
def test_a_reader_feature_that_is_not_supported_is_refused(tmp_path, feature):
    adds = [add(tmp_path, "f.parquet", pa.table({"id": [1]}))]
    with pytest.raises((ValueError, deltalake.exceptions.DeltaError), match=feature):
        TableDataset(commit(tmp_path, [field("id")], adds, [feature]))
