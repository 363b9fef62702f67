"""Index files and the cache.

In frozen/, `shard.tar` is by GNU tar, `dali.idx` by DALI 2.4's wds2idx, and `dali.json` is what
DALI's reader gave for the two. `cache-1` is that shard's index in the cache's first format, and
`listing-1` is its listing. feedline 0.1.0 wrote `hidden-cache-1` and `hidden.idx` for `hidden.tar`,
and the checkpoints in `checkpoints-1.json` for both shards.
"""

import json
import os
import pickle
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import pytest

from feedline import DataLoader
from feedline._cli import main
from feedline.datasets import Subset, TarDataset
from feedline.datasets._storage import find
from feedline.datasets._tar import cache, dali, index
from tests.datasets.tar.shards import numbered, read, write, write_numbered

FROZEN = Path(__file__).parent / "frozen"
SHARD, DALI = FROZEN / "shard.tar", (FROZEN / "dali.idx").read_text(encoding="utf-8")
HIDDEN = FROZEN / "hidden.tar"  # Its first and last members lie in hidden folders.
VISIBLE = [{"__key__": key, "cls": b"1"} for key in "abcd"]


def forbid_scans(monkeypatch):
    monkeypatch.setattr(cache, "scan", lambda file: pytest.fail(f"scanned {file}"))


def without_names(text):
    rows = [line.split() for line in text.splitlines()[1:]]
    kept = [" ".join(word for at, word in enumerate(row) if at % 4 != 3) for row in rows]
    return "\n".join([f"v1.1 {len(rows)}", *kept])


def test_dalis_index_gives_dalis_samples_without_a_scan(monkeypatch):
    forbid_scans(monkeypatch)
    samples = read(SHARD, fields=["jpg;png", "cls"], index=FROZEN / "dali.idx", missing="empty")
    theirs = json.loads((FROZEN / "dali.json").read_text())
    assert [[sample["jpg"].decode(), sample["cls"].decode()] for sample in samples] == theirs


@pytest.mark.parametrize(
    "data",
    [
        DALI.replace("\n", "\r\n").encode("utf-8-sig"),
        DALI.encode("utf-16"),
        DALI.replace(" ", "\t").replace("\n", " \n\n").encode(),
        without_names(DALI).encode(),
    ],
    ids=["windows", "utf-16", "spacing", "v1.1"],
)
def test_an_index_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "shard.idx").write_bytes(data)
    assert read(SHARD, index=tmp_path) == read(SHARD)


def test_the_command_writes_what_dali_does(tmp_path, capsys):
    assert main(["index", str(SHARD), "--out", str(tmp_path / "new")]) == 0
    assert (tmp_path / "new/shard.idx").read_text(encoding="utf-8") == DALI
    assert capsys.readouterr().out == "Indexed 5 samples in 1 shard.\n"


def test_the_command_indexes_good_shards_and_names_the_others(tmp_path, capsys):
    write_numbered(tmp_path, [3, 0, 2])
    write(tmp_path / "spaces.tar", {"a b.txt": b""})
    write(tmp_path / "zipped.tgz", {"a.txt": b""}, mode="w:gz")
    (tmp_path / "cut.tar").write_bytes((tmp_path / "s-000.tar").read_bytes()[:3000])
    write(tmp_path / "zstd.tar.zst", {"a.txt": b""}, mode="w:zst")
    assert main(["index", str(tmp_path), "--jobs", "2"]) == 2
    problems = capsys.readouterr().err.splitlines()[1:]
    causes = ["truncated", "spaces in names", "is compressed", "is compressed"]
    for line, word in zip(problems, causes, strict=True):
        assert word in line
    shards = tmp_path / "s-{002..000}.tar"  # paired by name, not by order
    assert read(shards, index=tmp_path) == read(shards)
    (tmp_path / "s-001.idx").unlink()
    with pytest.raises(ValueError, match=r"none for .*s-001\.tar"):
        read(shards, index=tmp_path)


def test_an_index_holds_links_and_members_that_are_not_adjacent(tmp_path):
    for name in ("a.jpg", "a.cls", "b.cls"):
        (tmp_path / name).write_text(name)
    os.link(tmp_path / "a.jpg", tmp_path / "b.jpg")
    subprocess.run("tar cf s.tar *.cls *.jpg", shell=True, cwd=tmp_path, check=True)
    assert main(["index", str(tmp_path / "s.tar")]) == 0
    assert read(tmp_path, index=tmp_path)[1] == {"__key__": "b", "cls": b"b.cls", "jpg": b"a.jpg"}


@pytest.mark.parametrize("version", [str, without_names])
@pytest.mark.parametrize("now", [range(6), range(4), [0, 1, 7, 3, 9], [0, 1, 3, 2, 4]], ids=str)
def test_a_stale_index_is_noticed(tmp_path, now, version):
    (shard,) = find(write(tmp_path / "s.tar", numbered(range(5))))
    (tmp_path / "s.idx").write_text(version(dali.dumps(index.scan(shard), "").decode()))
    write(tmp_path / "s.tar", numbered(now))
    if version is without_names and now == [0, 1, 7, 3, 9]:  # It says nothing that is now untrue.
        assert read(tmp_path, index=tmp_path) == read(tmp_path)
        return
    with pytest.raises(OSError, match=r"s\.idx is out of date .*s\.tar.* at offset"):
        read(tmp_path, index=tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a DALI index"),
        ("v2.0 0", "not a DALI index"),
        (DALI.rsplit("\n", 2)[0], "should list 5 samples but has 4"),
        (DALI[:-3], "line 6"),
        ("v1.2 1\njpg 512 -1 a.jpg", "line 2"),
        ("v1.2 1\njpg 512 99999999 a.jpg", "lies outside"),
        ("v1.2 0", "is not listed"),
    ],
    ids=range(7),
)
def test_a_damaged_index_is_named(tmp_path, text, message):
    (tmp_path / "bad.idx").write_text(text, encoding="utf-8")
    with pytest.raises(OSError, match=rf"bad\.idx.*{message}"):
        TarDataset(SHARD, index=tmp_path / "bad.idx")


def test_a_scan_is_cached_outside_the_data_folder(tmp_path, monkeypatch):
    first = read(write_numbered(tmp_path, [3]))
    forbid_scans(monkeypatch)
    assert read(tmp_path) == first
    assert os.listdir(tmp_path) == ["s-000.tar"]


def test_a_rewrite_that_keeps_size_and_date_is_scanned_again(tmp_path):
    shard = write(tmp_path / "s.tar", numbered([1]))
    before = shard.stat()
    assert read(shard)[0]["__key__"] == "000001"
    while shard.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        os.utime(write(shard, numbered([2])), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(shard)[0]["__key__"] == "000002"


def test_a_damaged_or_unwritable_cache_costs_only_a_scan(cache_folder, monkeypatch):
    expected = read(SHARD)
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert read(SHARD) == expected
    monkeypatch.setenv("FEEDLINE_CACHE", str(entry))
    with pytest.warns(UserWarning, match="FEEDLINE_CACHE"):
        assert read(SHARD) == expected


def test_the_caches_first_format_still_reads():
    frozen = cache.loads((FROZEN / "cache-1").read_bytes(), "stamp", SHARD.stat().st_size)
    assert list(frozen.samples()) == list(index.scan(find(SHARD)[0]).samples())


def test_the_first_format_of_listings_still_reads():
    frozen = cache.load_listing((FROZEN / "listing-1").read_bytes(), "stamp", SHARD.stat().st_size)
    with tarfile.open(SHARD) as tar:
        assert frozen.members == [(m.name.encode(), m.offset_data, m.size, None) for m in tar]


def test_a_released_cache_is_used_and_brings_no_hidden_member_back(cache_folder, monkeypatch):
    with pytest.warns(UserWarning, match="hidden folders"):
        TarDataset(HIDDEN)
    (entry,) = cache_folder.iterdir()
    stamp = zlib.decompress(entry.read_bytes().partition(b"\n")[2]).split(b'"')[1]
    version, _, data = (FROZEN / "hidden-cache-1").read_bytes().partition(b"\n")
    entry.write_bytes(
        version + b"\n" + zlib.compress(zlib.decompress(data).replace(b"stamp", stamp))
    )
    forbid_scans(monkeypatch)
    with pytest.warns(UserWarning, match="hidden folders"):
        assert read(HIDDEN) == VISIBLE


@pytest.mark.parametrize("version", [str, without_names])
def test_an_index_that_lists_hidden_members_does_not_bring_them_back(tmp_path, version):
    (tmp_path / "hidden.idx").write_text(version((FROZEN / "hidden.idx").read_text()))
    with pytest.warns(UserWarning, match="hidden folders"):
        assert read(HIDDEN, index=tmp_path) == VISIBLE


@pytest.mark.filterwarnings("ignore:Members in hidden folders")
def test_the_command_leaves_out_hidden_members_and_says_so(tmp_path, capsys):
    assert main(["index", str(HIDDEN), "--out", str(tmp_path)]) == 0
    printed = (
        "Indexed 4 samples in 1 shard.\nLeft out 2 files that the shards hold in hidden folders.\n"
    )
    assert capsys.readouterr().out == printed
    assert read(HIDDEN, index=tmp_path) == VISIBLE
    written = (tmp_path / "hidden.idx").read_text()
    assert "checkpoint" not in written
    (tmp_path / "hidden.idx").write_text(without_names(written))
    assert read(HIDDEN, index=tmp_path) == VISIBLE


@pytest.mark.filterwarnings("ignore:Members in hidden folders")
@pytest.mark.parametrize("case", ["no hidden members", "hidden members skipped", "hidden samples"])
def test_a_released_checkpoint_resumes_unless_it_counted_hidden_samples(case):
    saved = json.loads((FROZEN / "checkpoints-1.json").read_text())[case]
    dataset = TarDataset(FROZEN / saved["shard"], **saved["options"], decode=False)
    loader = DataLoader(dataset, 1, shuffle=True, num_workers=0)
    if case == "hidden samples":
        with pytest.raises(ValueError, match=r"other data.*dataset_length was 6 and is now 4"):
            loader.load_state_dict(saved["state"])
    else:
        loader.load_state_dict(saved["state"])
        assert [batch["__key__"][0] for batch in loader] == saved["rest"]


def test_a_released_checkpoint_of_a_subset_is_refused_if_hidden_samples_moved_its_indices():
    dataset = Subset(TarDataset(FROZEN / "hidden.tar", decode=False), [0, 1, 2])
    state = json.loads((FROZEN / "subset-checkpoint-1.json").read_text())
    with pytest.raises(ValueError, match="hidden_folders"):
        DataLoader(dataset, 1, shuffle=True, num_workers=0).load_state_dict(state)


def test_ranks_that_start_at_once_agree(tmp_path, cache_folder):
    write_numbered(tmp_path, [30] * 20)
    code = (
        "import sys; from feedline.datasets import TarDataset; input(); "
        "print([sample['cls'] for sample in TarDataset(sys.argv[1], 'cls')])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": FROZEN.parents[3]}
    ranks = [subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) for _ in range(3)]
    for rank in ranks:
        os.write(rank.stdin.fileno(), b"\n")
    assert [json.loads(rank.communicate()[0]) for rank in ranks] == [list(range(600))] * 3
    assert len(list(cache_folder.iterdir())) == 20


def test_the_index_takes_a_few_dozen_bytes_a_sample_in_arrays_that_workers_share(tmp_path):
    keys = [f"a/rather/long/folder/name/image_{number:08}" for number in range(2000)]
    write(tmp_path / "s.tar", {f"{key}.{ext}": b"1" for key in keys for ext in ("jpg", "cls")})
    arrays = []
    rest = pickle.dumps(TarDataset(tmp_path), 5, buffer_callback=arrays.append)
    assert sum(array.raw().nbytes for array in arrays) < 36 * len(keys)
    assert len(rest) < 3000
