"""The index, in the cache and in memory.

frozen/cache-1 was written by version 1 of the format, from `DATA`. Never write it again.
"""

import os
import pickle
from pathlib import Path

import pytest

from feedline.datasets import JsonLinesDataset
from feedline.datasets._json_lines import cache

DATA = b'\n{"n": 0}\r\n \n{"n": 1}'


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(DATA)
    return tmp_path / "a.jsonl"


def test_a_second_use_scans_nothing_and_neither_writes_beside_the_data(path, monkeypatch):
    first = list(JsonLinesDataset(path))
    monkeypatch.setattr(cache, "scan", lambda file: pytest.fail(f"scanned {file}"))
    assert list(JsonLinesDataset(path)) == first == [{"n": 0}, {"n": 1}]
    assert list(path.parent.iterdir()) == [path]


def test_without_its_own_variable_the_cache_follows_xdg(path, monkeypatch, tmp_path):
    monkeypatch.delenv("FEEDLINE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    JsonLinesDataset(path)
    assert len(list((tmp_path / "xdg/feedline/jsonl").iterdir())) == 1


@pytest.mark.posix
def test_a_rewrite_is_noticed_even_if_it_keeps_the_size_and_time(path):
    before = path.stat()
    JsonLinesDataset(path)
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock may be coarse.
        path.write_bytes(b"7\n8\n9".ljust(len(DATA)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(JsonLinesDataset(path)) == [7, 8, 9]


def test_a_file_that_changes_under_the_dataset_is_an_error(path):
    dataset = JsonLinesDataset(path)
    path.write_bytes(DATA + b"\n{}")
    with pytest.raises(OSError, match=r"a\.jsonl has changed"):
        dataset[0]


def test_a_damaged_cache_is_replaced(path, cache_folder):
    expected = list(JsonLinesDataset(path))
    (entry,) = cache_folder.iterdir()
    good = entry.read_bytes()
    for at in range(0, len(good), 3):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            entry.write_bytes(damaged)
            assert list(JsonLinesDataset(path)) == expected
            assert entry.read_bytes() == good


def test_a_cache_that_cannot_be_written_only_warns(path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(path))
    with pytest.warns(UserWarning, match="FEEDLINE_CACHE"):
        assert len(JsonLinesDataset(path)) == 2


def test_the_first_version_of_the_cache_is_still_read():
    index = cache.loads((Path(__file__).parent / "frozen/cache-1").read_bytes(), "stamp")
    assert (index.compression, index.opening) == (None, b'{"n": 0}')
    assert (index.sizes.tolist(), index.blanks.tolist()) == ([1, 10, 2, 8], [0, 2])


def test_a_line_costs_eight_bytes_in_one_array_that_workers_can_share(tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.jsonl").write_bytes(b"{}\n" * 10_000)
    dataset, buffers = JsonLinesDataset(tmp_path), []
    assert len(pickle.dumps(dataset, 5, buffer_callback=buffers.append)) < 10_000
    sizes = [buffer.raw().nbytes for buffer in buffers]
    assert 8 * len(dataset) <= max(sizes) <= sum(sizes) < 8.1 * len(dataset)
