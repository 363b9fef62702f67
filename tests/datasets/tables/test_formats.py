import os
import subprocess
import sys
from pathlib import Path

import deltalake
import lance
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.types import LongType

from feedline.datasets import ParquetDataset, TableDataset
from tests.datasets.tables.files import (
    ROOT,
    Runs,
    flat,
    load,
    numbered,
    plain,
    public,
    pyarrow19_path,
    write_parts,
)
from tests.datasets.tables.formats import check_against_scan, check_pinning, check_resumed_columns

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def test_frames_and_tables_in_memory():
    data = {"id": [0, 1], "s": ["a", "b"], "v": [[1, 2], [3, 4]]}
    for table in (pa.table(data), pa.record_batch(data), pd.DataFrame(data), pl.DataFrame(data)):
        assert plain(load(TableDataset(table))) == [data]
    assert plain(load(TableDataset(pd.DataFrame(data).set_index("s")))) == [data]
    assert flat(load(TableDataset(numbered(0, 9000)), 777)) == list(range(9000))


def test_choosing_a_field_of_a_frame_converts_no_other_column():
    frame = pd.DataFrame({"s": [{"a": 1}], "other": [object()]})
    assert plain(load(TableDataset(frame, ["s.a"]))) == [{"s.a": [1]}]


def test_what_is_no_table_is_refused(tmp_path):
    with pytest.raises(TypeError, match="not a list"):
        TableDataset([1])
    with pytest.raises(ValueError, match="ParquetDataset"):
        TableDataset(write_parts(tmp_path, [1]))
    with pytest.raises(ValueError, match="storage_options applies only if table is a URL"):
        TableDataset(numbered(0, 1), storage_options={})
    with pytest.raises(FileNotFoundError, match="nowhere"):
        TableDataset(tmp_path / "nowhere")


def test_unknown_counts_are_counted_and_wrong_ones_caught():
    class Uncounted(Runs):
        def count(self, split):
            return None

    class Miscounted(Runs):
        def count(self, split):
            return 10

    assert len(TableDataset(Uncounted([4, 0, 5]))) == 9
    assert len(TableDataset(adapter := Uncounted([4, 4, 4]), limit=6)) == 6
    assert adapter.asked == [4, 4]
    with pytest.raises(RuntimeError, match=r"4 rows where 10 were counted.*split 0"):
        load(TableDataset(Miscounted([4])))


def test_an_adapter_that_is_not_fork_safe_gets_fresh_interpreters():
    (adapter := Runs([2])).fork_safe = False
    dataset = TableDataset(adapter, transform=lambda _: "lance" in sys.modules)
    assert load(dataset, num_workers=1) == [False]


def test_lance(tmp_path):
    table = lance.write_dataset(numbered(0, 60), tmp_path, max_rows_per_file=20)
    table.delete("id % 7 = 0 OR id BETWEEN 20 AND 39")
    table.update({"x": "-1"}, "id > 50")
    check_against_scan(table, table.to_table())
    check_pinning(lambda: tmp_path, lambda: table.delete("id < 10"))


def test_a_large_lance_fragment_is_read_in_stretches_of_live_rows(tmp_path):
    table = lance.write_dataset(pa.table({"id": range(200_000)}), tmp_path)
    table.delete("id % 3 = 0")
    assert len(list(dataset := TableDataset(table))) > 1
    assert flat(load(dataset, 9999)) == table.to_table()["id"].to_pylist()


def test_delta(tmp_path):
    for start in (0, 30):
        data = numbered(start, start + 30).append_column("p", pa.array(["a b%", "é/", None] * 10))
        deltalake.write_deltalake(tmp_path / "a t", data, mode="append", partition_by=["p"])
    table = deltalake.DeltaTable(tmp_path / "a t")
    table.delete("id % 7 = 0")
    table.update({"x": "-1"}, predicate="id > 50")
    check_against_scan(table, pa.table(table.scan()))
    check_pinning(lambda: tmp_path / "a t", lambda: table.delete("id < 10"))
    with pytest.raises(ValueError, match="a table in Delta format"):
        ParquetDataset(tmp_path / "a t")


def test_delta_deletion_vectors():
    table = deltalake.DeltaTable(public("delta/table-with-dv-small"))
    values = [value for batch in load(TableDataset(table), 3) for value in batch["value"]]
    assert values == sorted(pa.table(table.scan())["value"].to_pylist()) == list(range(1, 9))
    assert len(TableDataset(table, limit=9)) == 8


@pytest.fixture
def catalog(tmp_path):
    catalog = SqlCatalog("c", uri=f"sqlite:///{tmp_path}/c.db", warehouse=tmp_path.as_uri())
    catalog.create_namespace("n")
    return catalog


def test_iceberg(catalog):
    table = catalog.create_table("n.t", numbered(0, 1).schema)
    assert load(TableDataset(table)) == []
    for start in (0, 20, 40):
        table.append(numbered(start, start + 20))
    table.delete("id in (0, 7, 41)")
    table.overwrite(numbered(100, 103), "id > 55")
    with table.update_schema() as update:
        update.rename_column("x", "half")
    check_against_scan(table, table.scan().to_arrow())
    scan = table.scan("id > 50", ("id",))
    assert sorted(flat(TableDataset(scan))) == sorted(scan.to_arrow()["id"].to_pylist())
    assert len(TableDataset(table.metadata_location.removeprefix("file://"))) == 56
    with pytest.raises(ValueError, match="a table in Iceberg format"):
        ParquetDataset(table.location())
    Path(table.location().removeprefix("file://"), "metadata", "version-hint.text").write_text(
        table.metadata_location.rpartition("/")[2] + "\n"
    )
    assert len(flat(load(TableDataset(table.location())))) == 56
    check_pinning(lambda: catalog.load_table("n.t"), lambda: table.delete("id < 10"))


def test_iceberg_resumes_with_the_columns_that_the_checkpoint_saw(catalog):
    table = catalog.create_table("n.t", pa.schema({"id": pa.int64(), "a": pa.int64()}))

    def rename(old, new):
        with table.update_schema() as update:
            update.rename_column(old, new)

    def add(name):
        with table.update_schema() as update:
            update.add_column(name, LongType())

    check_resumed_columns(lambda: table, table.append, rename, add)


def test_paimon_and_everything_else_with_pyarrow_19():
    files = ["with_pyarrow19.py", "test_types.py", "test_parquet.py", "test_codecs.py"]
    files.append("test_arrow_datasets.py")
    left_out = "not framework and not all_workers"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", left_out]
        + [str(Path(__file__).with_name(name)) for name in files],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": pyarrow19_path()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
