"""Tars as people really make them, and as they get damaged."""

import gzip
import os
import subprocess
import tarfile

import pytest
import webdataset

from feedline.datasets import TarDataset
from tests.datasets.tar.shards import archive, numbered, read, write

LONG = "d" * 90 + "/" + "n" * 60
TREE = {
    "v1.0/a.jpg": b"A" * 513,
    f"{LONG}.jpg": b"long",
    "v1.0/._a.jpg": b"resource fork",
    "ключ 猫.JPG": b"C" * 512,
    "copy.jpg": "v1.0/a.jpg",
    "README": b"no extension",
    "v1.0/a.seg.png": b"",
    "__MACOSX/v1.0/b.jpg": b"metadata",
    f"{LONG}.cls": b"1",
    ".DS_Store": b"hidden",
}
SAMPLES = [
    {"__key__": "v1.0/a", "jpg": b"A" * 513, "seg.png": b""},
    {"__key__": LONG, "jpg": b"long", "cls": b"1"},
    {"__key__": "ключ 猫", "jpg": b"C" * 512},
    {"__key__": "copy", "jpg": b"A" * 513},
]


def by_key(samples):
    return sorted(samples, key=lambda sample: sample["__key__"])


@pytest.fixture
def tree(tmp_path):
    for name, data in TREE.items():
        path = tmp_path / "tree" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(tmp_path / "tree" / data, path) if isinstance(data, str) else path.write_bytes(data)
    return tmp_path / "tree"


@pytest.mark.parametrize(
    "options",
    ["-Hgnu", "-Holdgnu", "-Hpax", "-Hustar", "-Hpax --pax-option=comment=x", "-b2048", "-z"],
)
def test_reads_what_gnu_tar_makes_of_a_folder(tree, options):
    subprocess.run(["tar", *options.split(), "-cf", "../s.tar", "."], cwd=tree, check=True)
    assert by_key(read(tree.parent / "s.tar")) == by_key(SAMPLES)


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_samples_come_in_order_though_members_are_not_adjacent(tree, form, mode):
    with tarfile.open(tree.parent / "s.tar", mode, format=form) as tar:
        for name in TREE:
            tar.add(tree / name, name)
    assert read(tree.parent / "s.tar") == SAMPLES


@pytest.mark.filterwarnings("ignore:The name .* comes more than once")
def test_samples_are_those_that_webdataset_writes_and_reads(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "s-%03d.tar"), maxcount=7, verbose=0) as writer:
        for n in range(20):
            key = f"é/{'k' * 7 * n}{n % 3}" if n > 6 else str(n % 3)  # some come again
            writer.write({"__key__": key, "cls": n, "json": {"n": n}, "Raw.bin": b"x" * 100 * n})
    pattern = str(tmp_path / "s-{000..002}.tar")
    theirs = [
        {name: value for name, value in sample.items() if name not in ("__url__", "__local_path__")}
        for sample in webdataset.WebDataset(pattern, shardshuffle=False)
    ]
    assert len(theirs) == 20
    assert read(pattern) == theirs


def test_symbolic_links_are_followed_inside_the_shard_and_refused_outside(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/a.jpg").symlink_to("../b.jpg")
    (tmp_path / "b.jpg").write_bytes(b"B")
    subprocess.run(["tar", "cf", "in.tar", "d", "b.jpg"], cwd=tmp_path, check=True)
    subprocess.run(["tar", "cf", "out.tar", "d"], cwd=tmp_path, check=True)
    assert read(tmp_path / "in.tar") == [{"__key__": key, "jpg": b"B"} for key in ("d/a", "b")]
    with pytest.raises(OSError, match=r"'d/a\.jpg'.*--dereference"):
        read(tmp_path / "out.tar")


@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_sparse_members_are_refused_rather_than_misread(tmp_path, form):
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(1 << 20)
    subprocess.run(["tar", f"-H{form}", "-Scf", "s.tar", "a.bin"], cwd=tmp_path, check=True)
    with pytest.raises(OSError, match="--sparse"):
        read(tmp_path / "s.tar")


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_after_one_of_9_gb_are_found(tmp_path, form):
    huge = tarfile.TarInfo("a.bin")
    huge.size = 9 << 30
    with open(tmp_path / "s.tar", "wb") as file:
        file.write(huge.tobuf(form))
        file.seek(huge.size, os.SEEK_CUR)
        file.write(archive({"a.cls": b"7"}))
    assert TarDataset(tmp_path, "cls")[0] == {"__key__": "a", "cls": 7}


def test_names_that_are_not_utf8_are_kept(tmp_path):
    write(tmp_path / "s.tar", {"é.txt": b"x"}, format=tarfile.GNU_FORMAT, encoding="latin-1")
    assert read(tmp_path) == [{"__key__": "\udce9", "txt": b"x"}]


@pytest.mark.filterwarnings("ignore:There are no samples")
def test_empty_shards_add_nothing(tmp_path):
    for name, members in {"a": {}, "b": numbered([1]), "c": {}, "d": numbered([2])}.items():
        write(tmp_path / f"{name}.tar", members)
    assert [sample["cls"] for sample in read(tmp_path, fields=["cls"])] == [b"1", b"2"]
    assert read(tmp_path / "a.tar", fields=["cls"]) == []


WHOLE = archive(numbered(range(3)))  # a sample every 2,560 bytes


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "truncated: it has no bytes"),
        (WHOLE[:3300], r"truncated \(at offset 4096, after the header of '000001.bin'"),
        (WHOLE[:2560], r"truncated \(at offset 2560, after the header of '000000.cls'"),
        (WHOLE[:2560] + b"X" + WHOLE[2561:], r"corrupt header \(at offset 2560.*'000000.cls'"),
        (WHOLE[:2560] + bytes(2560) + WHOLE[5120:], "blank header.*offset 2560"),
        (WHOLE + WHOLE, "joined with cat"),
        (WHOLE[:2560] + bytes(2 << 20), "not completely written"),
        (b"<html>Not found</html>" * 50, "not a tar archive"),
        (b"version https://git-lfs.test/spec/v1", "not a tar archive.*starts 'version https"),
        (b"\x04\x22\x4d\x18" + bytes(600), "lz4"),
        (gzip.compress(WHOLE)[:-30], "can't be decompressed.*offset"),
        (gzip.compress(WHOLE)[:-8] + bytes(8), "CRC.*'000002.cls'"),
    ],
    ids=range(12),
)
def test_a_damaged_shard_is_an_error_that_says_where(tmp_path, data, message):
    (tmp_path / "bad.tar").write_bytes(data)
    with pytest.raises(OSError, match=rf"bad\.tar .*{message}"):
        TarDataset(tmp_path)


@pytest.mark.parametrize("decode", [True, False])
def test_a_shard_cut_while_in_use_is_an_error_and_not_a_crash(tmp_path, decode):
    dataset = TarDataset(write(tmp_path / "s.tar", numbered(range(9))), decode=decode)
    assert dataset[0]["__key__"] == "000000"
    os.truncate(tmp_path / "s.tar", 4096)
    with pytest.raises(OSError, match=r"s\.tar has changed.*'000008' at offset 20992"):
        dataset[8]
