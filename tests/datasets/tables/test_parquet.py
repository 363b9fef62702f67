import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from feedline import DataLoader, PadCollate
from feedline.datasets import ParquetDataset
from feedline.datasets._storage.local import LocalFile
from tests.datasets.tables.files import ROOT, flat, ids, load, numbered, plain, public, write_parts


@pytest.fixture
def parts(tmp_path):
    return write_parts(tmp_path, [25, 3, 12])


@pytest.fixture
def bytes_read(monkeypatch):
    lengths, read = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda f, at, n: lengths.append(n) or read(f, at, n))
    return lengths


def rows(*arguments, **options):
    return list(ParquetDataset(*arguments, batch_format="row", **options))


def test_batches_are_exact_across_row_groups_and_files(parts):
    for paths in (parts, f"{parts}/*.parquet", sorted(parts.iterdir())):
        batches = load(ParquetDataset(paths), 7)
        assert ids(batches) == [list(range(at, min(at + 7, 40))) for at in range(0, 40, 7)]
    assert plain(batches[-1])["pair"] == [[i, -i] for i in range(35, 40)]
    assert batches[0]["x"].dtype == np.float32


def test_without_a_batch_size_each_row_group_is_a_batch(parts):
    dataset = ParquetDataset(parts)
    assert list(map(len, ids(load(dataset, None)))) == [10, 10, 5, 3, 10, 2]
    assert ids(dataset) == ids(load(dataset, None))


def test_iterating_rows_makes_a_few_at_a_time(tmp_path):
    made = []
    path = write_parts(tmp_path, [1000], group=1000)
    found = iter(ParquetDataset(path, batch_format="row", transform=lambda r: made.append(r) or r))
    assert next(found)["id"] == 0
    assert len(made) < 100
    assert [row["id"] for row in found] == list(range(1, 1000))


@pytest.mark.parametrize("workers", [0, 1])
def test_other_forms_of_batch(parts, workers):
    def first(size, options=(), **more):
        dataset = ParquetDataset(parts, **more)
        return load(dataset, size, num_workers=workers, worker_mode="process", **dict(options))[0]

    head = numbered(0, 3)
    assert first(3, batch_format="pyarrow") == head.to_batches()[0]
    assert first(3, batch_format="row") == head.to_pylist()
    assert first(None, batch_format="row") == head.to_pylist()[0]
    assert first(3, to_tensor_fn=lambda records: records["id"].to_pylist()) == [0, 1, 2]
    reshaped = first(2, transform=lambda batch: {"flat": batch["pair"].ravel()})
    assert plain(reshaped) == {"flat": [0, 0, 1, -1]}
    assert first(3, {"collate_fn": PadCollate()}, batch_format="row")["mask"].shape == (3, 2)


def test_batches_arrive_in_the_loaders_framework(parts):
    import torch

    batch = load(ParquetDataset(parts), 2, framework="torch", num_workers=1)[0]
    assert torch.equal(batch["pair"], torch.tensor([[0, 0], [1, -1]]))


def test_a_folder_as_spark_leaves_it(tmp_path):
    for folder, name, table in [
        ("n=1/city=S%C3%A3o%2FP/zip=007", "part-0.snappy.parquet", numbered(0, 2)),
        ("n=2/city=__HIVE_DEFAULT_PARTITION__/zip=1", "000000_0", numbered(2, 3).select([2, 1, 0])),
        ("n=3/city=x/zip=1", "empty.parquet", pa.table({"id": pa.array([], pa.string())})),
        ("_temporary/0", "part-9.parquet", numbered(50, 51)),
    ]:
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(table, tmp_path / folder / name)
        (tmp_path / folder / f".{name}.crc").write_bytes(b"crc")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "zero.parquet").touch()
    (tmp_path / "README.md").write_text("notes")
    found = rows(tmp_path, ["id", "n", "city", "zip"])
    expected = [(0, 1, "São/P", "007"), (1, 1, "São/P", "007"), (2, 2, None, "1")]
    assert [tuple(row.values()) for row in found] == expected
    assert rows(tmp_path, ["n"], [("n", "=", 2)]) == [{"n": 2}]
    assert rows(tmp_path, ["id"], pc.field("city").is_null()) == [{"id": 2}]
    assert rows(tmp_path, ["id"], (pc.field("n") == 1) & (pc.field("x") > 0)) == [{"id": 1}]
    assert load(ParquetDataset(tmp_path, filter=[("n", "=", 9)])) == []


def test_partitions_as_pandas_and_polars_write_them(tmp_path):
    data = {"id": [0, 1], "day": [datetime.date(2024, 1, day) for day in (1, 2)], "s": ["a", "b"]}
    pd.DataFrame(data).astype({"s": "category"}).to_parquet(tmp_path / "pd", partition_cols=["day"])
    pl.DataFrame(data).write_parquet(tmp_path / "pl", partition_by="day")
    for paths in (tmp_path / "pd", tmp_path / "pl", sorted(tmp_path.glob("pd/*/*"))):
        assert plain(load(ParquetDataset(paths))) == [data]


@pytest.mark.parametrize(
    ("texts", "kind", "tests"),
    [
        (["2020-01-01", "2020-01-02"], pa.date32(), [(">=", "2020-01-02"), ("in", ["2020-01-01"])]),
        (["01", "02", "10"], pa.string(), [("=", 1), (">", 2), ("not in", [2, 10])]),
        (["True", "False"], pa.bool_(), [("=", "True")]),
        (["1.0", "0.5"], pa.float64(), [("!=", "1.0")]),
        (["20200101120000", "20200102120000"], pa.int64(), [("<", "20200102")]),
    ],
)
def test_a_partition_filter_takes_the_values_that_pyarrow_takes(tmp_path, texts, kind, tests):
    for number, text in enumerate(texts):
        for month in (1, 2):
            (folder := tmp_path / f"p={text}" / f"m=0{month}").mkdir(parents=True)
            pq.write_table(pa.table({"id": [number * 10 + month, -1]}), folder / "part.parquet")
    every = rows(tmp_path)
    for test in tests:
        for filter in (
            [("p", *test)],
            [("p", *test), ("m", "=", 2), ("id", ">", 0)],
            pq.filters_to_expression([[("p", *test)], [("id", "=", 12)]]),
        ):
            expected = pq.read_table(tmp_path, filters=filter)["id"].to_pylist()
            found = rows(tmp_path, filter=filter)
            assert [row["id"] for row in found] == expected
            assert all(row in every for row in found)
            assert ParquetDataset(tmp_path, filter=filter).schema.field("p").type == kind
    assert len(ParquetDataset(tmp_path, filter=[("p", "=", every[0]["p"]), ("m", "=", "01")])) == 2


def test_a_date_as_text_also_filters_a_partition_that_the_files_store(tmp_path):
    data = {"id": [0, 1], "day": [datetime.date(2024, 1, day) for day in (1, 2)]}
    pl.DataFrame(data).write_parquet(tmp_path, partition_by="day")
    for more in ([], [("id", ">=", 0)]):
        found = rows(tmp_path, filter=[("day", ">", "2024-01-01"), *more])
        assert found == [{"id": 1, "day": data["day"][1]}]


def test_a_filter_goes_by_a_stored_time_and_not_by_its_folders_day(tmp_path):
    for day in (1, 2):
        (folder := tmp_path / f"at=2024-01-0{day}").mkdir()
        table = pa.table({"id": [day], "at": [datetime.datetime(2024, 1, day, 18)]})
        pq.write_table(table, folder / "part.parquet")
    noon = datetime.datetime(2024, 1, 1, 12)
    assert flat(ParquetDataset(tmp_path, filter=[("at", ">", noon)])) == [1, 2]


@pytest.mark.parametrize("name", ["key", None])
def test_a_pandas_index_is_read_whether_it_was_stored_as_a_range_or_a_column(tmp_path, name):
    frame = pd.DataFrame({"id": range(8)}, pd.RangeIndex(10, 26, 2, name=name))
    frame[:5].to_parquet(tmp_path / "a.parquet", row_group_size=2)
    assert ParquetDataset(tmp_path).schema.names == ["id", "key"][: 2 if name else 1]
    frame.iloc[[5, 7, 6]].to_parquet(tmp_path / "b.parquet")
    column = name or "__index_level_0__"
    batches = load(ParquetDataset(tmp_path), 3, shuffle=True, shuffle_buffer=2)
    assert len(flat(batches)) == 8
    assert all((batch[column] == 10 + 2 * batch["id"]).all() for batch in batches)
    assert flat(ParquetDataset(tmp_path, ["id"], [(column, ">", 14)])) == [3, 4, 5, 7, 6]


def test_schemas_are_widened_or_their_files_named(tmp_path):
    old = {"n": pa.array([1], pa.int8()), "s": [{"a": 1, "b": 2}]}
    pq.write_table(pa.table(old), tmp_path / "a.parquet")
    pq.write_table(pa.table({"s": [{"b": 4, "a": 3}], "n": [2**40], "new": [1]}), tmp_path / "b.pq")
    assert rows(tmp_path) == [
        {"n": 1, "s": {"a": 1, "b": 2}, "new": None},
        {"n": 2**40, "s": {"a": 3, "b": 4}, "new": 1},
    ]
    assert rows(tmp_path, ["n"], pc.field("new").is_null()) == [{"n": 1}]
    assert rows(tmp_path, ["n"], pc.field("n") > 300) == [{"n": 2**40}]
    pq.write_table(pa.table({"n": ["text"]}), tmp_path / "c.parquet")
    with pytest.raises(ValueError, match=r"'n' is int64 in .*b.pq, but string in .*c.parquet"):
        ParquetDataset(tmp_path)


def test_timestamps_in_different_zones_make_one_column_in_utc(tmp_path):
    def write(name, hour, unit, zone):
        times = pa.array([datetime.datetime(2024, 1, 1, hour)], pa.timestamp(unit, zone))
        nested = pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([times], ["t"]))
        pq.write_table(pa.table({"id": [hour], "t": times, "l": nested}), tmp_path / name)

    write("a.parquet", 1, "ms", "Asia/Tokyo")
    write("b.parquet", 2, "us", "Europe/Paris")
    expected = np.array(["2024-01-01T01", "2024-01-01T02"], "M8[us]")
    (batch,) = load(dataset := ParquetDataset(tmp_path))
    assert dataset.schema.field("t").type == pa.timestamp("us", "UTC")
    np.testing.assert_array_equal(batch["t"], expected, strict=True)
    np.testing.assert_array_equal(batch["l"]["t"][:, 0], expected, strict=True)
    between = datetime.datetime(2024, 1, 1, 1, 30, tzinfo=datetime.timezone.utc)
    assert flat(ParquetDataset(tmp_path, filter=[("t", "<", between)])) == [1]
    write("c.parquet", 3, "us", None)  # Without a zone it names no instant.
    with pytest.raises(ValueError, match=r"Column 't' is .* in .*c\.parquet"):
        ParquetDataset(tmp_path)


def test_columns_may_name_fields_at_any_depth(tmp_path):
    first = {"a": {"b": {"c": 1}, "x.y": 2, "z": 3}, "a.z": 4, "l": [{"v": 5}, {"v": 6}]}
    second = {"a": None, "a.z": 7, "l": None}
    pq.write_table(pa.Table.from_pylist([first, second]), tmp_path / "1.parquet")
    pq.write_table(pa.table({"a": [{"z": 8}]}), tmp_path / "2.parquet")
    names = ["l.v", "a.b.c", "a.x.y", "a.z"]
    expected = [[[5, 6], 1, 2, 4], [None, None, None, 7], [None] * 4]
    assert rows(tmp_path, names) == [dict(zip(names, row, strict=True)) for row in expected]
    assert rows(tmp_path, ["a.b"], pc.field("a", "z") == 3) == [{"a.b": {"c": 1}}]
    (batch,) = load(ParquetDataset(tmp_path, ["a.b.c"], fill_nulls={"a.b.c": -1}))
    assert plain(batch) == {"a.b.c": [1, -1, -1]}
    with pytest.raises(ValueError, match=r"columns names 'a\.q', but column 'a' is struct"):
        ParquetDataset(tmp_path, ["a.q"])


def test_only_the_chosen_fields_of_a_struct_are_read(tmp_path, bytes_read):
    noise = np.random.default_rng(0).random(200_000)
    fields = pa.StructArray.from_arrays([noise, noise > 0.5], ["large", "small"])
    pq.write_table(pa.table({"s": fields}), path := tmp_path / "t.parquet")
    (batch,) = ParquetDataset(path, ["s.small"])
    np.testing.assert_array_equal(batch["s.small"], noise > 0.5)
    assert sum(bytes_read) < path.stat().st_size * 0.1


def test_sparks_vectors_are_read_by_naming_their_values(tmp_path):
    lists = {"indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    kind = pa.struct({"type": pa.int8(), "size": pa.int32(), **lists})
    features = pa.array([{"type": 1, "values": [1.0, 2.0]}], kind)
    pq.write_table(pa.table({"features": features}), path := tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=r"'features\.size' has nulls.*columns=.*features\.values"):
        list(ParquetDataset(path))
    assert plain(list(ParquetDataset(path, ["features.values"]))) == [{"features.values": [[1, 2]]}]


def test_types_that_clash_matter_only_in_columns_that_are_used(tmp_path):
    pq.write_table(pa.table({"id": [0], "zip": [1]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": [1], "zip": ["N1"]}), tmp_path / "b.parquet")
    assert flat(ParquetDataset(tmp_path, ["id"], [("id", ">=", 0)])) == [0, 1]
    for columns, filter in ((["zip"], None), (["id"], [("zip", "=", 1)])):
        with pytest.raises(ValueError, match="'zip' is int64 in"):
            ParquetDataset(tmp_path, columns, filter)


def test_a_filter_gives_exact_lengths_and_comes_before_the_limit(parts):
    dataset = ParquetDataset(parts, ["id"], (pc.field("x") >= 4) & (pc.field("id") != 11), 21)
    assert len(dataset) == 21
    assert len(DataLoader(dataset, 4)) == 6
    assert sorted(flat(load(dataset, 4, shuffle=True))) == [8, 9, 10, *range(12, 30)]
    assert flat(ParquetDataset(parts, filter=[[("id", "in", [3, 26])], [("x", ">", 19)]])) == [
        3,
        26,
        39,
    ]


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_statistics_rule_out_no_nan_that_passes_the_filter(tmp_path, kind):
    values = np.array([1, np.nan, 1, 2, np.nan, 3, 7, 7, 7], kind)
    nested = pa.StructArray.from_arrays([values], ["v"])
    table = pa.table({"id": range(9), "x": values, "y": values[::-1].copy(), "s": nested})
    pq.write_table(table, path := tmp_path / "t.parquet", row_group_size=3)
    x, y, v = pc.field("x"), pc.field("y"), pc.field("s", "v")
    for test in (x != 1, x.is_nan(), ~(x < 5), ~(v < 5), ~(x < 5) & ~(y < 5), x > 2):
        assert flat(ParquetDataset(path, ["id"], test)) == table.filter(test)["id"].to_pylist()


def test_only_the_needed_columns_and_row_groups_are_read(tmp_path, bytes_read):
    noise = np.random.default_rng(0).random(400_000)
    table = pa.table({"id": np.arange(400_000), "a": noise, "b": noise})
    pq.write_table(table, path := tmp_path / "t.parquet", row_group_size=20_000)
    assert len(load(ParquetDataset(path, ["a"], [("id", "<", 20_000)]), 20_000)) == 1
    assert sum(bytes_read) < path.stat().st_size * 0.07
    bytes_read.clear()
    assert not len(ParquetDataset(path, filter=[("a", ">", 1)]))
    assert sum(bytes_read) < path.stat().st_size * 0.07
    bytes_read.clear()
    load(ParquetDataset(path), 999, shuffle=True, shuffle_buffer=200_000)
    assert 1 < sum(bytes_read) / path.stat().st_size < 1.1


def test_damage_is_reported_with_the_file(parts):
    data = (path := parts / "part-1.parquet").read_bytes()
    path.write_bytes(data[:4] + bytes(60) + data[64:])
    with pytest.raises(OSError, match=r"row group 0 of .*part-1.parquet"):
        load(ParquetDataset(parts), 4, num_workers=1)
    path.write_bytes(data[:-20])
    with pytest.raises(ValueError, match=r"part-1.parquet is not a whole"):
        ParquetDataset(parts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["idd"]}, "columns names 'idd'"),
        ({"columns": ["id", "id"]}, "more than once"),
        ({"columns": []}, "no columns"),
        ({"filter": "id > 3"}, "filter must be"),
        ({"filter": [("y", "=", 1)]}, "filter .* doesn't suit"),
        ({"limit": -1}, "limit must be"),
        ({"batch_format": "pandas"}, "batch_format must be"),
        ({"lists": "padded"}, "lists must be"),
        ({"fill_nulls": {"y": 0}}, "fill_nulls names 'y'"),
        ({"mask_nulls": True, "batch_format": "pyarrow"}, "conversion to NumPy"),
        ({"codecs": {"id": "image"}}, "'id' is int64"),
        ({"transform": 3}, "transform must be"),
        ({"transform": lambda batch: None}, "returned None"),
    ],
)
def test_bad_options_are_named(parts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load(ParquetDataset(parts, **options))


def test_feedline_does_not_import_pyarrow():
    code = "import sys, feedline; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_public_files_read_as_pyarrow_reads_them():
    paths = sorted(public("parquet-testing").glob("*.parquet"))
    assert len(paths) > 10
    for path in paths:
        expected = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
        for size in (1, 4):
            batches = load(ParquetDataset(path, batch_format="pyarrow"), size)
            assert sum(map(len, batches)) == len(expected)
            if "int96" not in path.name:  # Its years are beyond Python's.
                assert repr([row for b in batches for row in b.to_pylist()]) == repr(
                    expected.to_pylist()
                )
            for lists in ("auto", "pad"):
                for batch in load(ParquetDataset(path, mask_nulls=True, lists=lists), size):
                    assert batch.keys() >= set(expected.column_names)


def test_a_wrong_footer_total_and_far_off_spark_timestamps():
    assert len(ParquetDataset(public("parquet-testing/repeated_no_annotation.parquet"))) == 6
    (batch,) = load(
        ParquetDataset(public("parquet-testing/int96_from_spark.parquet"), mask_nulls=True)
    )
    assert batch["a"][2] == np.datetime64("9999-12-31T03:00")
