import json
import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.json
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from feedline import DataLoader
from feedline.datasets import TableDataset
from tests.datasets.tables.files import flat, ids, load, plain

KINDS = ["csv", "json", "orc", "arrow", "parquet"]
SHUFFLED = {"shuffle": True, "shuffle_buffer": 15}


def part(start, stop):
    return pa.table({"id": range(start, stop), "a.b": [f"é{n}" for n in range(start, stop)]})


def files(folder, kind, start=0):
    """Three files of ten rows, in folders that give them a column `p`."""
    for number in range(3):
        table = part(start + number * 10, start + number * 10 + 10)
        (path := folder / kind / f"p={number}" / f"part.{kind}").parent.mkdir(parents=True)
        if kind == "csv":
            pyarrow.csv.write_csv(table, path)
        elif kind == "json":
            path.write_text("\n".join(map(json.dumps, table.to_pylist())))
        elif kind == "orc":
            pyarrow.orc.write_table(table, path)
        elif kind == "arrow":
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table, 4)
        else:
            pq.write_table(table, path, row_group_size=4)
    return ds.dataset(folder / kind, format=kind, partitioning="hive")


def rows(dataset, *arguments, **options):
    return list(TableDataset(dataset, *arguments, batch_format="row", **options))


def scanned(dataset):
    """A fragment at a time, because pyarrow can hang if it scans JSON beside other files."""
    tables = (fragment.to_table(dataset.schema) for fragment in dataset.get_fragments())
    return [row for table in tables for row in table.to_pylist()]


def awkward_csv(folder):
    """pyarrow's own pickles lose the encoding and the handler. The last text is valid UTF-8 too."""
    (folder := folder / "awkward").mkdir()
    for name, text in enumerate(
        ["notes\n200;é\nbad\n201;-\n", "notes\n202;x\n", "notes\nbad\n", "notes\n203;Ã©\n"]
    ):
        (folder / f"{name}.csv").write_bytes(text.encode("latin-1"))
    options = ds.CsvFileFormat(
        pyarrow.csv.ParseOptions(delimiter=";", invalid_row_handler=lambda row: "skip"),
        read_options=pyarrow.csv.ReadOptions(
            skip_rows=1, column_names=["id", "a.b"], encoding="latin-1"
        ),
        convert_options=pyarrow.csv.ConvertOptions(null_values=["-"], strings_can_be_null=True),
    )
    return ds.dataset(folder, format=options)


@pytest.mark.parametrize("kind", KINDS)
def test_files_read_as_pyarrow_reads_them(tmp_path, kind):
    dataset = files(tmp_path, kind)
    assert len(TableDataset(dataset)) == 30
    assert rows(dataset) == scanned(dataset)
    assert rows(dataset, ["p"], limit=11) == [{"p": 0}] * 10 + [{"p": 1}]
    chosen = TableDataset(dataset, ["id"], [("p", ">", 0), ("id", "<", 22)])
    assert flat(chosen) == list(range(10, 22))
    odd = dataset.filter(pc.bit_wise_and(pc.field("id"), 1) == 1).filter(pc.field("p") != 1)
    assert flat(TableDataset(odd, ["id"], [("id", ">", 5)])) == [7, 9, 21, 23, 25, 27, 29]


def test_the_users_parsing_options_apply(tmp_path):
    expected = {"id": [200, 201, 202, 203], "a.b": ["é", None, "x", "Ã©"]}
    dataset = TableDataset(awkward_csv(tmp_path))
    assert plain(load(dataset)) == plain(load(pickle.loads(pickle.dumps(dataset)))) == [expected]


def test_a_json_field_that_begins_late_in_a_file_keeps_its_values(tmp_path):
    with pa.output_stream(path := tmp_path / "a.json.gz") as file:
        file.write(b'{"id":\n1, "other": 2}\n' * 9 + b'{"id": 2, "late": "x"}\n')
    options = ds.JsonFileFormat(
        parse_options=pyarrow.json.ParseOptions(newlines_in_values=True),
        read_options=pyarrow.json.ReadOptions(block_size=64),
    )
    schema = pa.schema({"id": pa.int8(), "late": pa.string()})
    dataset = TableDataset(ds.dataset(path, schema, options))
    (batch,) = pickle.loads(pickle.dumps(dataset))
    assert plain(batch) == {"id": [1] * 9 + [2], "late": [None] * 9 + ["x"]}
    assert batch["id"].dtype.name == "int8"


def test_every_kind_of_dataset_gives_the_same_batches_in_all_workers(tmp_path, workers):
    parts = [files(tmp_path, kind, 30 * number) for number, kind in enumerate(KINDS)]
    children = [*parts, ds.dataset(part(150, 160)), awkward_csv(tmp_path)]
    union = ds.dataset(children).filter(pc.field("id") != 77)
    dataset = TableDataset(union, batch_format="row")
    batches = load(dataset, 7, **SHUFFLED, **workers)
    assert batches == load(dataset, 7, **SHUFFLED)
    found = sorted((row for batch in batches for row in batch), key=lambda row: row["id"])
    expected = [{"p": None, **row} for child in children for row in scanned(child)]
    assert found == [row for row in expected if row["id"] != 77]


def test_ranks_share_the_rows_and_resume(tmp_path):
    files(tmp_path, "csv")

    def make(rank):
        dataset = TableDataset(ds.dataset(tmp_path / "csv", format="csv"))
        return DataLoader(dataset, 4, seed=1, shard=(rank, 2), num_workers=0, **SHUFFLED)

    assert sorted(flat(make(0)) + flat(make(1))) == list(range(30))
    first, second = make(1), make(1)
    had = [next(iter(first))]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert ids([*had, *second]) == ids(make(1))


def test_a_dataset_of_some_row_groups_gives_only_those(tmp_path):
    whole = files(tmp_path, "parquet")
    one, two, _ = whole.get_fragments()
    fragments = [one.subset(row_group_ids=[1, 2]), two.subset(row_group_ids=[])]
    some = TableDataset(ds.FileSystemDataset(fragments, whole.schema, whole.format))
    assert ids(some) == ids(pickle.loads(pickle.dumps(some))) == [[4, 5, 6, 7], [8, 9]]


@pytest.mark.skipif(not hasattr(ds, "FilteredDataset"), reason="older pyarrow refuses this union")
def test_the_parts_of_a_union_keep_their_own_filters(tmp_path):
    low = files(tmp_path, "csv").filter(pc.field("id") < 2)
    high = ds.dataset(part(30, 40)).filter(pc.field("id") > 37)
    union = ds.dataset([low, high])
    assert rows(union) == union.to_table().to_pylist()
    assert [row["id"] for row in rows(union)] == [0, 1, 38, 39]


def test_a_file_that_does_not_parse_is_named(tmp_path):
    dataset = files(tmp_path, "csv")
    (tmp_path / "csv" / "p=1" / "part.csv").write_text("id,a.b\n1,2,3\n")
    with pytest.raises(ValueError, match=r"p=1/part\.csv"):
        TableDataset(dataset)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x.parquet", r"Read Parquet with ParquetDataset\(path\)$"),
        ("x.csv.gz", r'TableDataset\(pyarrow.dataset.dataset\(path, format="csv"\)\)'),
        ("x.tsv", "delimiter="),
        ("x.jsonl", 'format="json"'),
        ("x.feather", 'format="arrow"'),
        ("x.orc", 'format="orc"'),
        ("x", "ParquetDataset.*pyarrow.dataset.dataset"),
    ],
)
def test_a_plain_file_or_a_folder_of_them_is_told_which_call_to_use(tmp_path, name, call):
    (tmp_path / name).write_text("data")
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(ValueError, match=call):
            TableDataset(path)
