"""Many files, long footers, huge row groups and few descriptors."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from feedline.datasets import ParquetDataset, TableDataset
from feedline.datasets._storage.local import LocalFile
from feedline.datasets._tables import output
from tests.datasets.tables.files import flat, load, numbered, plain, write_parts
from tests.support import output_of


def test_a_row_group_costs_the_same_bytes_however_many_files_there_are(tmp_path, monkeypatch):
    pq.write_table(numbered(0, 40), path := tmp_path / "t", row_group_size=1)
    lengths, read = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda f, at, n: lengths.append(n) or read(f, at, n))

    def cost(files):
        dataset = ParquetDataset([path] * files, ["id"])
        lengths.clear()
        assert (
            len(flat(load(dataset, 10, shuffle=True, steps_per_epoch=8, shuffle_buffer=10))) == 80
        )
        return sum(lengths) / 80

    assert cost(200) == pytest.approx(cost(2), rel=0.1)
    assert cost(200) < pq.read_metadata(path).serialized_size / 5


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=18), st.integers(1, 16), st.booleans())
@example([0, 2, 0], 1, False)
def test_row_groups_of_any_sizes_are_found_in_the_footer(tmp_path_factory, sizes, width, compress):
    path, count = tmp_path_factory.mktemp("footer") / "t.parquet", sum(sizes)
    table = pa.table({f"c{n}": np.arange(count) + n for n in range(width)})
    with pq.ParquetWriter(path, table.schema, compression="zstd" if compress else "none") as writer:
        for size, end in zip(sizes, np.cumsum(sizes), strict=True):
            writer.write_table(table.slice(end - size, size))
    assert list(ParquetDataset(path, batch_format="row")) == table.to_pylist()


def test_statistics_that_look_like_the_end_of_a_row_group_mislead_nothing(tmp_path):
    def write(value):
        table = pa.table({"id": [0, 1], "b": [value, bytes(len(value))]})
        pq.write_table(table, path, row_group_size=1)
        return pq.read_metadata(path).row_group(0).total_byte_size

    path = tmp_path / "t.parquet"
    doubled = 2 * write(bytes(6))
    lookalike = bytes([0, 0x16, doubled & 127 | 128, doubled >> 7, 0x16, 2])
    assert 2 * write(lookalike) == doubled
    assert plain(load(ParquetDataset(path))) == [{"id": [0, 1], "b": [lookalike, bytes(6)]}]


def test_a_row_group_of_more_than_two_gibibytes_reads(tmp_path):
    """The filter drops most rows as they are decoded, which keeps the test small in memory."""
    chunk = pa.array([{"bytes": bytes(1 << 20)}] * 8)
    table = pa.table({"id": range(2056), "image": pa.chunked_array([chunk] * 257)})
    options = {"use_dictionary": False, "write_statistics": False, "compression": "lz4"}
    pq.write_table(table, path := tmp_path / "t.parquet", **options)
    assert pq.read_metadata(path).row_group(0).total_byte_size > 1 << 31
    (batch,) = ParquetDataset(path, filter=[("id", "in", [0, 2055])])
    assert plain(batch) == {"id": [0, 2055], "image": {"bytes": [bytes(1 << 20)] * 2}}


@pytest.mark.parametrize(
    "error",
    [
        pa.ArrowNotImplementedError(
            "Nested data conversions not implemented for chunked array outputs"
        ),
        pa.ArrowInvalid("offset overflow while concatenating arrays"),
        OSError("List index overflow."),
    ],
)
def test_a_chunk_that_overflows_is_read_again_in_smaller_ones(tmp_path, monkeypatch, error):
    """A real overflow takes 2 GiB of memory, so pyarrow's error is raised for a few rows here."""

    def limited(file, size, *arguments, **options):
        for batch in real(file, size, *arguments, **options):
            if {70, 71} <= set(batch["id"].to_pylist()):
                overflow()
            yield batch

    def overflow(*arguments, **options):
        raise error

    real = pq.ParquetFile.iter_batches
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", limited)
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", overflow)
    assert flat(ParquetDataset(write_parts(tmp_path, [100], group=100))) == list(range(100))


@pytest.mark.parametrize("batch_format", ["numpy", "row"])
def test_columns_too_large_to_join_give_the_same_batches(monkeypatch, batch_format):
    table = numbered(0, 30).append_column("s", pa.array([{"b": b"x" * n} for n in range(30)]))
    dataset = TableDataset(pa.Table.from_batches(table.to_batches(4)), batch_format=batch_format)
    expected = plain(load(dataset, 7, shuffle=True))
    monkeypatch.setattr(output, "_MOST_JOINED_BYTES", 0)
    assert plain(load(dataset, 7, shuffle=True)) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
def test_hundreds_of_files_need_few_descriptors_and_a_shortage_is_called_that(tmp_path):
    write_parts(tmp_path, [1] * 200)
    # The shuffle may leave any part open, and reading an open file needs no new descriptor.
    (tmp_path / ".unread.parquet").write_bytes((tmp_path / "part-0.parquet").read_bytes())
    printed = output_of(f"""
        import errno, os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        import pyarrow.dataset
        from feedline import DataLoader
        from feedline.datasets import ParquetDataset, TableDataset

        folder = {str(tmp_path)!r}
        for dataset in (TableDataset(pyarrow.dataset.dataset(folder)), ParquetDataset(folder)):
            print(sum(batch["id"].sum() for batch in DataLoader(dataset, 8, True, num_workers=0)))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            ParquetDataset(os.path.join(folder, ".unread.parquet"))
        except OSError as error:
            print(errno.errorcode[error.errno])
    """)
    assert printed.split() == ["19900", "19900", "EMFILE"]
