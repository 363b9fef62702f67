import glob
import os
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import DataLoader
from feedline.datasets import ParquetDataset
from feedline.datasets._storage import braces, find, globs


@pytest.fixture
def tree(tmp_path):
    hidden = ["_SUCCESS", ".a-09.tar.crc", "._a-09.tar", "_temporary/b.tar"]
    for name in ["a-09.tar", "a-10.tar", "notes.txt", "_day=1/c.TAR", "odd[1]/{x,y}.tar", *hidden]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", "_day=1/c.TAR a-09.tar a-10.tar odd[1]/{x,y}.tar"),
        ("notes.txt", "notes.txt"),
        ("_SUCCESS", "_SUCCESS"),
        ("a-{10..09}.tar", "a-10.tar a-09.tar"),
        ("{notes.txt,a-1*}", "notes.txt a-10.tar"),
        ("**/*.tar", "a-09.tar a-10.tar odd[1]/{x,y}.tar"),
        ("_t*/*", "_temporary/b.tar"),
        ("odd[1]/{x,y}.tar", "{x,y}.tar"),
        ("odd[1]", "{x,y}.tar"),
        ("odd[[]1]/*", "odd[1]/{x,y}.tar"),
    ],
)
def test_paths_name_the_files_that_people_mean(tree, pattern, expected):
    assert [file.relative for file in find(tree / pattern, (".tar",))] == expected.split()


@pytest.mark.parametrize("pattern", ["a-{09..11}.tar", "*.zip", "gone"])
def test_naming_no_file_is_an_error(tree, pattern):
    with pytest.raises(FileNotFoundError, match=r"a-11\.tar|\*\.zip|gone"):
        find([tree / "a-09.tar", tree / pattern])


@pytest.mark.parametrize("folder", ["[data]", "a[0-9]/[b", "{a,d}", "v{1..2} [x]", "what?"])
@pytest.mark.parametrize(
    ("prefix", "pattern"),
    [("", "*/*.pq"), ("file://", "**/[ab].pq"), ("", "n={1,2}/*"), ("", "n=[12]")],
)
def test_a_folders_own_name_is_no_pattern(tmp_path, folder, pattern, prefix):
    for x, name in enumerate([f"{folder}/n=1/a.pq", f"{folder}/n=2/b.pq", "d/n=1/a.pq"]):
        (tmp_path / name).parent.mkdir(parents=True)
        pq.write_table(pa.table({"x": [x]}), tmp_path / name)
    dataset = ParquetDataset(f"{prefix}{tmp_path}/{folder}/{pattern}")
    (batch,) = DataLoader(dataset, 8, num_workers=0)
    assert (batch["x"].tolist(), batch["n"].tolist()) == ([0, 1], [1, 2])


def test_brackets_that_are_taken_for_a_pattern_are_explained(tree):
    with pytest.raises(FileNotFoundError, match=r"Write \[\[\] to match the bracket"):
        find(tree / "*/../odd[1]/*.tar")


def test_patterns_match_what_the_glob_module_matches(tree, monkeypatch):
    (tree / "odd[1]/.hidden/deep").mkdir(parents=True)
    (tree / "_day=1/link").symlink_to(tree / "odd[1]")
    (tree / "dangling.tar").symlink_to("nowhere")
    monkeypatch.chdir(tree)
    rng, parts = random.Random(0), ["*", "**", "*.tar", ".*", "_*", "[a-o]*", "a-?9.tar", "link"]
    for _ in range(200):
        pattern = "/".join(rng.choices(parts, k=rng.randint(1, 3))) + rng.choice(["", "", "/"])
        expected = filter(os.path.lexists, glob.glob(pattern, recursive=True))
        assert sorted(set(globs.matches("", pattern))) == sorted(set(expected)), pattern


@pytest.mark.parametrize("paths", [[], "", None, [3]])
def test_bad_paths_are_named(paths):
    with pytest.raises((TypeError, ValueError), match="paths"):
        find(paths)


@pytest.mark.parametrize("pattern", ["{0..99999999999}", "{0..9999}{0..9999}"])
def test_huge_brace_ranges_are_refused(pattern):
    with pytest.raises(ValueError, match="1,000,000"):
        braces.expand(pattern)


def test_a_pickled_file_reads_exact_ranges(tree):
    file = pickle.loads(pickle.dumps(find(tree / "notes.txt")[0]))
    assert file.read_ranges([(6, 3), (0, 5), (9, 0)]) == [b"txt", b"notes", b""]
    with pytest.raises(OSError, match=r"notes\.txt has 9 bytes"):
        file.read(6, 4)


def test_a_rewritten_file_is_noticed(tree):
    (file,) = find(tree / "notes.txt")
    assert file.read(0, 1) == b"n"
    (tree / "notes.txt").write_text("NOTES.TXT")
    os.utime(tree / "notes.txt", ns=(0, 0))
    with pytest.raises(OSError, match=r"notes\.txt has changed"):
        file.read(0, 1)


def test_pyarrow_reads_the_file_object(tmp_path):
    table = pa.table({"x": range(1000)})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=300)
    assert pq.ParquetFile(find(tmp_path)[0].open()).read() == table


@pytest.mark.parametrize("pattern", ["", "*.tar", "*"])
def test_a_shard_named_with_a_leading_underscore_is_not_left_out(tmp_path, pattern):
    for name in ("_Xq3.tar", "_SUCCESS", "aB7.tar"):
        (tmp_path / name).touch()
    assert [file.relative for file in find(tmp_path / pattern, (".tar",))] == [
        "_Xq3.tar",
        "aB7.tar",
    ]
