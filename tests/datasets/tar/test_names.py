"""Which members make which samples: hidden folders, repeated names and `key=`."""

import os
import random
import subprocess
import threading
import warnings

import pytest

from feedline import DataLoader
from feedline._cli import main
from feedline.datasets import TarDataset
from feedline.datasets._tar import cache
from tests.datasets.tar.shards import read, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:lance is not fork-safe")

DOTTED = {f"cat.{n}.{extension}": b"%d" % n for n in range(5) for extension in ("txt", "cls")}


def at_last_dot(name):
    return name.rsplit(".", 1)[0]


def keys_and_warnings(paths, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        keys = [sample["__key__"] for sample in read(paths, **options)]
    return keys, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("key", [None, at_last_dot])
@pytest.mark.parametrize(
    ("names", "kept", "left_out"),
    [
        ("./a.cls ./.ipynb_checkpoints/a-checkpoint.cls", "a", 1),
        ("d/.git/x/y.cls d/.git/x/y.txt d/a.cls d/@eaDir/a.cls/t.cls d/__MACOSX/a.cls", "d/a", 4),
        (
            "../d/a.cls ../../b.cls ./v1.0/./c.cls /e.cls .x/../f.cls",
            "../d/a ../../b v1.0/c e f",
            0,
        ),
        ("README home/.cache/a.cls home/.cache/x/b.cls", "home/.cache/a home/.cache/x/b", 0),
        (".data/a.cls .data/.old/a.cls", ".data/a", 1),
        ("README.md .data/a.cls .data/b.cls", "README", 2),
    ],
)
def test_members_in_hidden_folders_below_the_root_are_left_out(
    tmp_path, names, kept, left_out, key
):
    write(tmp_path / "s.tar", dict.fromkeys(names.split(), b"1"))
    for _ in ("scanned", "cached"):
        keys, messages = keys_and_warnings(tmp_path, key=key)
        assert keys == kept.split()
        messages = [m for m in messages if "taken for the root" not in m]
        assert [f"({left_out} in all)" in m for m in messages] == [True] * bool(left_out)


def test_a_shard_that_alone_is_all_hidden_is_pointed_out(tmp_path):
    write(tmp_path / "a.tar", {"a.cls": b"1"})
    write(tmp_path / "b.tar", {".thumbnails/a.cls": b"1"})
    keys, (message,) = keys_and_warnings(tmp_path)
    assert keys == ["a", ".thumbnails/a"]
    assert "b.tar lies under a hidden folder" in message


@pytest.mark.parametrize("key", [None, at_last_dot])
@pytest.mark.parametrize("folders", [["d/.ipynb_checkpoints"], [".cache/d", ".cache/d/.thumbs"]])
def test_samples_under_a_hidden_root_are_never_read_in_silence(tmp_path, folders, key):
    for number, folder in enumerate(folders):
        write(tmp_path / f"{number}.tar", {f"{folder}/a.cls": b"1"})
    keys, (message,) = keys_and_warnings(tmp_path, key=key)
    assert keys == [f"{folder}/a" for folder in folders]
    assert f"{number}.tar lies under a hidden folder, '{folder}'" in message


@pytest.mark.parametrize("key", [None, at_last_dot])
def test_links_may_lead_into_a_hidden_folder_or_dangle_there(tmp_path, key):
    (tmp_path / "d/.store").mkdir(parents=True)
    (tmp_path / "d/.store/blob.cls").write_bytes(b"7")
    (tmp_path / "d/.store/python3.11").symlink_to("/elsewhere")
    (tmp_path / "d/a.cls").symlink_to(".store/blob.cls")
    subprocess.run(["tar", "cf", "s.tar", "d"], cwd=tmp_path, check=True)
    with pytest.warns(UserWarning, match="hidden folders"):
        assert read(tmp_path / "s.tar", key=key) == [{"__key__": "d/a", "cls": b"7"}]


@pytest.mark.parametrize("names", ["a.cls a.cls b.cls", "a.cls b.cls ./a.cls b.cls", "a.CLS a.cls"])
def test_repeated_names_start_samples_and_get_one_warning(tmp_path, names):
    for shard in "st":
        write(tmp_path / f"{shard}.tar", [(name, b"1") for name in names.split()])
    for options in ({}, {}, {"key": at_last_dot}):  # The second comes from the cache.
        keys, (message,) = keys_and_warnings(tmp_path, **options)
        assert keys == [name[-5] for name in names.split()] * 2
        assert f"'a.cls' comes more than once in {tmp_path}/s.tar" in message
        assert "in 2 shards" in message


def test_a_repeat_is_named_with_an_index_and_when_it_leaves_a_field_missing(tmp_path):
    write(tmp_path / "s.tar", [("a.txt", b"hi"), ("a.cls", b"0"), ("a.cls", b"7")])
    assert main(["index", str(tmp_path)]) == 0
    repeated = r"'a\.cls' comes more than once.*offset 2560"
    with pytest.warns(UserWarning, match=repeated):
        assert len(TarDataset(tmp_path, ["txt", "cls"], tmp_path, missing="skip")) == 1
    with pytest.warns(UserWarning, match=repeated), pytest.raises(ValueError, match="comes twice"):
        TarDataset(tmp_path, ["txt", "cls"])


def test_the_error_for_an_updated_member_says_that_skipping_keeps_the_old_value(tmp_path):
    write(tmp_path / "s.tar", [("a.txt", b"hi"), ("a.cls", b"0"), ("a.cls", b"7")])
    advice = "pack the shard again: missing='skip' would keep the old value"
    with pytest.warns(UserWarning, match="more than once"), pytest.raises(ValueError, match=advice):
        TarDataset(tmp_path, ["txt", "cls"])
    with pytest.warns(UserWarning, match="more than once"):
        assert [s["cls"] for s in TarDataset(tmp_path, ["txt", "cls"], missing="skip")] == [0]


def test_one_name_in_two_shards_is_no_repeat(tmp_path):
    paths = [write(tmp_path / f"{shard}.tar", {"a.cls": b"1"}) for shard in "st"]
    assert keys_and_warnings([*paths, paths[0]]) == (["a"] * 3, [])


@pytest.mark.parametrize("key", [at_last_dot, os.path.splitext, lambda name: name.rsplit(".", 1)])
@pytest.mark.parametrize("mode", ["w", "w:zst"])
def test_key_replaces_the_split_at_the_first_dot(tmp_path, key, mode):
    dataset = TarDataset(write(tmp_path / "s.tar", DOTTED, mode=mode), ["cls", "txt"], key=key)
    assert list(dataset) == [{"__key__": f"cat.{n}", "cls": n, "txt": str(n)} for n in range(5)]


@pytest.mark.parametrize(
    ("names", "key", "expected"),
    [
        ("x/1.txt y/1.cls README", lambda name: os.path.basename(name)[0], "1 txt cls"),
        ("1.2.seg.png 1.2.png", lambda name: name[:3], "1.2 seg.png png"),
        ("./1/image ./1/LABEL 1/.DS_Store", lambda name: name.split("/"), "1 image label"),
        ("1_l.png 1_r.png notes.md", lambda n: n.split("_") if "_" in n else None, "1 l.png r.png"),
    ],
)
def test_key_may_join_folders_name_fields_and_leave_members_out(tmp_path, names, key, expected):
    (sample,) = read(write(tmp_path / "s.tar", dict.fromkeys(names.split(), b"")), key=key)
    assert [sample.pop("__key__"), *sample] == expected.split()


def test_a_field_that_is_missing_for_dots_in_names_points_to_key(tmp_path):
    with pytest.raises(ValueError, match=r"has no 'cls', only \['0\.txt'.*pass key="):
        TarDataset(write(tmp_path / "s.tar", DOTTED), "cls")


def test_the_cache_spares_the_scan_but_never_keeps_a_grouping(tmp_path, monkeypatch):
    write(tmp_path / "s.tar", DOTTED)
    assert (len(TarDataset(tmp_path)), len(TarDataset(tmp_path, key=at_last_dot))) == (1, 5)
    with monkeypatch.context() as patch:
        for name in ("scan", "list_members"):
            patch.setattr(cache, name, lambda file: pytest.fail(f"scanned {file}"))
        assert len(TarDataset(tmp_path, key=lambda name: (name, "bin"))) == 10
        assert len(TarDataset(tmp_path)) == 1
    write(tmp_path / "s.tar", {"dog.1.cls": b"1"})
    assert read(tmp_path, key=at_last_dot) == [{"__key__": "dog.1", "cls": b"1"}]


def test_workers_and_checkpoints_need_only_the_samples_that_key_made(tmp_path, processes):
    lock = threading.Lock()  # The function holds this, so it can't be pickled.

    def loader(key=lambda name: lock and at_last_dot(name), **options):
        dataset = TarDataset(tmp_path, key=key)
        return DataLoader(dataset, 1, shuffle=True, seed=1, **{"num_workers": 0, **options})

    write(tmp_path / "s.tar", DOTTED)
    whole, first = [batch["__key__"] for batch in loader()], loader()
    batches = iter(first)
    head = next(batches)["__key__"]
    with loader(**processes) as second:
        second.load_state_dict(first.state_dict())
        assert [head, *(batch["__key__"] for batch in second)] == whole
    with pytest.raises(ValueError, match="sample_keys"):
        loader(lambda name: name[4]).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "result",
    [3, b"cat", True, "", "\ud800", ("a",), ("a", 1), ("a", "b", "c"), ("a", ""), ("a", "__key__")],
    ids=ascii,
)
def test_a_bad_result_of_key_is_named_with_its_member(tmp_path, result):
    with pytest.raises(
        (TypeError, ValueError), match=r"key= returned .* 'cat\.0\.txt' of .*s\.tar"
    ):
        TarDataset(write(tmp_path / "s.tar", DOTTED), key=lambda name: result)


@pytest.mark.parametrize("key", [int, lambda name: next(iter(()))])
def test_an_error_in_key_names_the_member(tmp_path, key):
    with pytest.raises((ValueError, RuntimeError), match=r"key= .* 'cat\.0\.txt' of .*s\.tar"):
        TarDataset(write(tmp_path / "s.tar", DOTTED), key=key)


def test_a_key_that_splits_at_the_first_dot_changes_nothing(tmp_path):
    def at_first_dot(name):
        folder, slash, base = name.rpartition("/")
        return folder + slash + base.partition(".")[0]

    rng = random.Random(0)
    folders, bases = (
        ["", "./", "d/", ".h/", ".h/.i/", "v1.0/"],
        ["a.x", "a.y.x", "b.X", "b", ".c.x"],
    )
    for number in range(60):
        names = [rng.choice(folders) + rng.choice(bases) for _ in range(rng.randint(1, 8))]
        shard = write(tmp_path / f"{number}.tar", [(n, b"%d" % at) for at, n in enumerate(names)])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ours, theirs = read(shard, key=at_first_dot), read(shard)
        assert ours == theirs, names
