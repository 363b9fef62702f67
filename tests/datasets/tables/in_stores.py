"""Parquet and tables in object storage. test_isolated.py runs these in a network namespace."""

import itertools
import json
import traceback

import deltalake
import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from feedline import DataLoader
from feedline.datasets import ParquetDataset, TableDataset
from tests.datasets.storage.stores import KEY, SCHEMES, SECRET
from tests.datasets.tables.files import flat, load, numbered, plain, public, write_parts
from tests.datasets.tables.formats import check_against_scan, s3_options

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def remote_parts(store, scheme, folder):
    store.put_folder(write_parts(folder, [25, 3, 12]), "t/")
    url = store.url("t/part-{0..2}.parquet" if scheme == "http" else "t", scheme)
    return ParquetDataset(url, storage_options=store.options(scheme))


def shuffled(dataset, **options):
    return plain(load(dataset, 7, shuffle=True, shuffle_buffer=20, **options))


def refuse_all(store):
    store.proxy.faults = itertools.repeat(403)  # The reply quotes the request's headers.


def assert_discreet(error):
    shown = "".join(traceback.format_exception(error))
    assert KEY not in shown
    assert SECRET not in shown


@pytest.mark.parametrize("scheme", SCHEMES)
def test_parquet_gives_the_same_batches_as_on_a_disk(store, scheme, tmp_path):
    dataset = remote_parts(store, scheme, tmp_path)
    expected = shuffled(ParquetDataset(tmp_path))
    assert shuffled(dataset) == expected
    assert shuffled(dataset, num_workers=2, worker_mode="process") == expected


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_delays_drops_and_truncation_change_nothing(store, scheme, tmp_path):
    dataset = remote_parts(store, scheme, tmp_path)
    store.proxy.delay = 0.005
    store.proxy.faults = faults = iter(["drop", None, "cut", 503, None, "short", "cut", "drop"])
    batches = shuffled(dataset, num_workers=2, worker_mode="process")
    assert batches == shuffled(ParquetDataset(tmp_path))
    assert not list(faults)


def test_a_row_group_is_one_request_for_just_its_columns(store, tmp_path):
    noise = np.random.default_rng(0).random(200_000)
    table = pa.table({"ab": noise, "a": noise, "s": pa.StructArray.from_arrays([noise] * 2, "xy")})
    pq.write_table(table, path := tmp_path / "t.parquet", row_group_size=20_000)
    store.put_folder(tmp_path)
    dataset = ParquetDataset(store.url(path.name), ["a", "s"], storage_options=store.options())
    loader = DataLoader(dataset, 1000, shuffle=True, num_workers=0)
    store.proxy.reset()
    assert sum(len(batch["a"]) for batch in loader) == 200_000
    assert len(store.proxy.requests) == 10
    assert store.proxy.bytes == pytest.approx(path.stat().st_size * 3 / 4, rel=0.02)


def test_with_many_files_a_row_group_fetches_little_of_its_footer(store, tmp_path):
    pq.write_table(numbered(0, 100), path := tmp_path / "t.parquet", row_group_size=1)
    store.put_folder(tmp_path)
    urls = [store.url(path.name, "http")] * 70
    dataset = ParquetDataset(urls, ["id"], limit=2, storage_options=store.options("http"))
    store.proxy.reset()
    assert flat(dataset) == [0, 1]
    assert store.proxy.bytes < pq.read_metadata(path).serialized_size / 2


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_partitions_filters_and_petastorm_schemas(store, scheme):
    store.put_folder(folder := public("petastorm/0.7.6"), "p/")
    query = ["id", "matrix", "partition_key"], [("partition_key", "=", "p_2"), ("id", ">", 22)]
    remote = ParquetDataset(store.url("p", scheme), *query, storage_options=store.options(scheme))
    assert len(remote) == 7
    assert plain(load(remote)) == plain(load(ParquetDataset(folder, *query)))


def test_a_presigned_url(store, tmp_path):
    store.put_folder(write_parts(tmp_path, [12]))
    assert flat(ParquetDataset(store.presigned("part-0.parquet"))) == list(range(12))


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_credentials_stay_out_of_checkpoints_reports_and_errors(store, scheme, tmp_path):
    loader = DataLoader(remote_parts(store, scheme, tmp_path), 7, num_workers=1)
    assert len(flat(loader)) == 40
    shown = json.dumps([loader.state_dict(), loader.report().to_dict(), str(loader.report())])
    assert KEY not in shown
    assert SECRET not in shown
    refuse_all(store)
    with pytest.raises(PermissionError, match=r"part-0\.parquet") as caught:
        list(loader)
    assert_discreet(caught.value)


def write_delta(store, folder):
    data = numbered(0, 30).append_column("p", pa.array(["a b%", "é", None] * 10))
    deltalake.write_deltalake(folder, data, partition_by=["p"])
    (table := deltalake.DeltaTable(folder)).delete("id % 7 = 0")
    store.put_folder(folder, "t/")
    return "t", pa.table(table.scan())


def write_lance(store, folder):
    table = lance.write_dataset(numbered(0, 40), folder, max_rows_per_file=20)
    table.delete("id % 7 = 0")
    store.put_folder(folder, "t/")
    return "t", table.to_table()


def iceberg_table(store, folder):
    settings = {
        "s3.endpoint": store._s3.meta.endpoint_url,  # The proxy takes no writes.
        "s3.region": "us-east-1",
        "s3.access-key-id": KEY,
        "s3.secret-access-key": SECRET,
    }
    catalog = SqlCatalog("c", uri=f"sqlite:///{folder}/c.db", warehouse=store.url("w"), **settings)
    catalog.create_namespace("n")
    table = catalog.create_table("n.t", numbered(0, 1).schema)
    table.append(numbered(0, 20))
    table.append(numbered(20, 30))
    table.delete("id in (0, 7)")
    return table


def write_iceberg(store, folder):
    table = iceberg_table(store, folder)
    return table.metadata_location.removeprefix(store.url()), table.scan().to_arrow()


@pytest.mark.parametrize("write", [write_delta, write_lance, write_iceberg])
def test_a_table_in_s3_through_faults_and_refusals(store, tmp_path, write):
    key, scanned = write(store, tmp_path)
    url, options = store.url(key), s3_options(store)
    check_against_scan(url, scanned, storage_options=options)

    dataset = TableDataset(url, ["id", "x"], storage_options=options)
    expected = shuffled(dataset)
    store.proxy.faults = faults = iter(["drop", "cut", 503])
    assert shuffled(dataset) == expected
    assert not list(faults)

    refuse_all(store)
    for read in (lambda: load(dataset), lambda: TableDataset(url, storage_options=options)):
        with pytest.raises(OSError, match=r"403|Forbidden") as caught:
            read()
        assert_discreet(caught.value)


@pytest.mark.parametrize("write", [write_delta, write_lance])
def test_a_table_in_gcs(store, tmp_path, write):
    key, scanned = write(store, tmp_path)
    dataset = TableDataset(store.url(key, "gs"), ["id"], storage_options=store.options("gs"))
    assert sorted(flat(load(dataset))) == sorted(scanned["id"].to_pylist())


def test_an_iceberg_table_from_its_catalog_brings_its_own_credentials(store, tmp_path):
    assert len(flat(load(TableDataset(iceberg_table(store, tmp_path))))) == 28


def test_what_can_not_be_opened_says_why(store, tmp_path):
    url = store.url(write_delta(store, tmp_path)[0])
    with pytest.raises(ValueError, match="a table in Delta format"):
        ParquetDataset(url, storage_options=store.options())
    with pytest.raises(ValueError, match=r"no counterpart to storage_options \['max_conc"):
        TableDataset(url, storage_options={**store.options(), "max_concurrency": 2})
    with pytest.raises(ValueError, match="can't be listed over HTTP"):
        TableDataset(store.url("t", "http"))
    store.put_folder(write_parts(tmp_path, [1]), "plain/")
    with pytest.raises(ValueError, match="Read Parquet with ParquetDataset"):
        TableDataset(store.url("plain/part-0.parquet"), storage_options=store.options())
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        TableDataset(store.url("elsewhere"), storage_options=store.options())
    with pytest.raises(ValueError, match="use storage_options") as caught:
        TableDataset(url.replace("//", f"//{KEY}:{SECRET}@"), storage_options=store.options())
    assert_discreet(caught.value)
