"""JSON Lines through a loader: workers, shuffles, ranks, resuming and temporary space."""

import gzip
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from feedline import DataLoader
from feedline.datasets import JsonLinesDataset, MappedDataset, MixedDataset
from feedline.datasets._json_lines import dataset as json_lines
from feedline.datasets._json_lines import reader
from feedline.datasets._storage import compression, find, spools
from tests.datasets.tar.shards import zstd

LENGTHS = [40, 0, 23, 61, 7]


def write(folder, lengths, compress=bytes):
    numbers = iter(range(sum(lengths)))
    for file, length in enumerate(lengths):
        lines = (json.dumps({"n": n, "text": "x" * (n % 50)}) for n in islice(numbers, length))
        (folder / f"{file:03}.jsonl").write_bytes(compress("\n".join(lines).encode()))
    return folder


def loader(dataset, **options):
    return DataLoader(dataset, 8, shuffle=True, **{"seed": 1, "num_workers": 0, **options})


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


@pytest.fixture
def unpackings(monkeypatch):
    """Scales the limits down to small files, and lists each time that one is opened to unpack."""
    monkeypatch.setattr(json_lines, "_WINDOW_LINES", 50)
    monkeypatch.setattr(reader, "_LEAST_KEPT", 1)
    monkeypatch.setattr(spools, "_STEP", 256)
    monkeypatch.setattr(spools, "_SPOOLED_BYTES", 1)
    opened, real = [], compression.Stream
    monkeypatch.setattr(compression, "Stream", lambda *given: opened.append(1) or real(*given))
    return opened


def test_every_kind_of_worker_gives_the_same_batches(tmp_path, workers):
    compressions = iter([bytes, gzip.compress, zstd.compress, gzip.compress, bytes])
    dataset = JsonLinesDataset(write(tmp_path, LENGTHS, lambda data: next(compressions)(data)))
    expected = numbers(loader(dataset))  # which also leaves spools for a fork to inherit
    assert sorted(expected) == list(range(131))
    assert numbers(loader(dataset, **workers)) == expected


def test_plain_files_are_shuffled_as_a_list_would_be(tmp_path):
    dataset = JsonLinesDataset(write(tmp_path, LENGTHS))
    assert numbers(loader(dataset)) == numbers(loader(list(dataset)))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_ranks_share_the_lines_in_equal_steps_and_resume_exactly(tmp_path, unpackings, compress):
    write(tmp_path, [100, 0, 140], compress)
    seen = []
    for rank in range(3):
        whole, first, second = (loader(JsonLinesDataset(tmp_path), shard=(rank, 3)) for _ in "abc")
        seen.append(numbers(whole))
        batches = iter(first)
        head = numbers(islice(batches, 4))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert head + numbers(second) == seen[-1]
    assert np.array_equal(np.sort(np.ravel(seen)), np.arange(240))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_three_ranks_resume_as_two_with_no_line_lost_or_repeated(tmp_path, unpackings, compress):
    dataset, seen = JsonLinesDataset(write(tmp_path, [100, 0, 140], compress)), []
    for rank in range(3):
        first = loader(dataset, shard=(rank, 3))
        batches = iter(first)
        seen += numbers(islice(batches, 4))
    for rank in range(2):
        second = loader(dataset, shard=(rank, 2))
        second.load_state_dict(first.state_dict())
        seen += numbers(second)
    assert sorted(seen) == list(range(240))


def test_a_checkpoint_follows_moved_files_but_not_other_lines(tmp_path):
    def of(name, text):
        (tmp_path / name).write_text(text)
        return loader(JsonLinesDataset(tmp_path / name))

    state = of("a.jsonl", "1\n2\n3\n").state_dict()
    of("b.jsonl", "1\n2\n3\n").load_state_dict(state)
    for name, text in [("c.jsonl", "3\n2\n1\n"), ("d.jsonl", "1\n22\n3\n")]:
        with pytest.raises(ValueError, match="lines was"):
            of(name, text).load_state_dict(state)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("lengths", [[1600], [400] * 4, [2] * 60], ids=["one", "few", "tiny"])
def test_a_shuffle_unpacks_each_file_about_once_in_bounded_space(
    tmp_path, unpackings, lengths, seed
):
    dataset = MappedDataset(JsonLinesDataset(write(tmp_path, lengths, gzip.compress)), dict)
    unpackings.clear()
    order, most_space = [], 0
    for batch in loader(dataset, seed=seed):
        order += batch["n"].tolist()
        held = dataset.dataset._reader._ranges._spools._held
        most_space = max(most_space, sum(os.fstat(s._ring.fileno()).st_size for s in held))
    assert sorted(order) == list(range(sum(lengths)))
    assert np.count_nonzero(np.diff(order) == 1) < len(order) / 5
    assert len(unpackings) <= len(lengths) * 1.2 + 2
    assert most_space < 17_000  # Unpacked, 1,600 lines take 75,000 bytes.


def test_long_lines_are_mixed_in_a_shorter_window(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_WINDOW_BYTES", 500)  # about ten lines
    order = numbers(loader(JsonLinesDataset(write(tmp_path, [300], gzip.compress))))
    distances = np.abs(np.diff(order))
    assert 10 <= np.minimum(distances, 300 - distances).max() < 24


def test_a_mixture_that_keeps_unpacking_files_again_is_right_but_warned_of(tmp_path, unpackings):
    dataset = JsonLinesDataset(write(tmp_path, [1000], gzip.compress))
    with pytest.warns(RuntimeWarning, match=r"000\.jsonl are being unpacked again.*MixedDataset"):
        mixed = numbers(loader(MixedDataset([dataset], [1], length=64)))
    assert mixed == numbers(loader(MixedDataset([list(dataset)], [1], length=64)))


@pytest.mark.parametrize("keep", [1, 255, 256, 1000])
def test_a_spool_gives_the_right_bytes_in_any_order_and_on_any_thread(tmp_path, unpackings, keep):
    rng = random.Random(keep)
    data = rng.randbytes(5000)
    (tmp_path / "a.gz").write_bytes(gzip.compress(data))
    spool = spools.Spool(find(tmp_path)[0], "gzip", keep)
    ranges = [(rng.randint(0, len(data) - keep), rng.choice([1, keep])) for _ in range(100)]
    ranges += [*sorted(ranges), (len(data) - keep, keep)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(spool.read, *zip(*ranges, strict=True)))
    assert found == [data[offset : offset + length] for offset, length in ranges]


def test_what_checkpoints_record_of_the_files_and_the_window_stays_as_released(tmp_path):
    state = loader(JsonLinesDataset(write(tmp_path, [20_000, 3], zstd.compress))).state_dict()
    expected = {"lines": "crc32 f14df791", "shuffle_window": 10_000}
    assert json.loads(state["position"])["fingerprint"].items() >= expected.items()
