"""Choosing and decoding a sample's members."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image

from feedline import DataLoader
from feedline.datasets import TarDataset
from feedline.datasets._storage.local import LocalFile
from tests.datasets.tar.shards import numbered, payload, read, write

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
DEPTH = np.array([[0, 300, 65535]], np.uint16)


def saved(save, *arguments, **options):
    buffer = io.BytesIO()
    save(buffer, *arguments, **options)
    return buffer.getvalue()


def png(array):
    return saved(Image.fromarray(array).save, "png")


@pytest.fixture
def mixed(tmp_path):
    names = ["a.JPG", "a.cls", "b.png", "b.cls", "c.cls", "d.png", "d.jpg", "d.cls"]
    return write(tmp_path / "s.tar", {name: name.encode() for name in names})


def test_alternatives_are_keyed_by_the_first_name_and_preferred_in_order(mixed):
    assert read(mixed, fields=["jpg;PNG"], missing="skip") == [
        {"__key__": "a", "jpg": b"a.JPG"},
        {"__key__": "b", "jpg": b"b.png"},
        {"__key__": "d", "jpg": b"d.jpg"},
    ]


def test_a_missing_field_is_an_error_or_empty(mixed):
    with pytest.raises(ValueError, match=r"sample 'c' of .*s\.tar .*4608.* no 'jpg;png'"):
        TarDataset(mixed, ["cls", "jpg;png"])
    assert read(mixed, fields="jpg", missing="empty")[2] == {"__key__": "c", "jpg": b""}
    sample = TarDataset(mixed, ["jpg", "bin", "f4"], missing="empty", dtypes={"f4": "f4"})[2]
    assert (sample["jpg"], sample["bin"], sample["f4"].shape) == (None, b"", (0,))
    with pytest.raises(ValueError, match="no sample has"):
        TarDataset(mixed, "jpeg", missing="skip")


def test_members_not_asked_for_are_not_read(tmp_path, monkeypatch):
    dataset = TarDataset(write(tmp_path / "s.tar", numbered([12])), "cls")
    lengths, real = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *call: lengths.append(call[2]) or real(*call))
    assert dataset[-1] == {"__key__": "000012", "cls": 12}
    assert lengths == [2]


def test_members_are_decoded_by_extension(tmp_path):
    members = {
        "a.left.PNG": png(PIXELS),
        "a.jpg": saved(Image.new("L", (5, 3), 128).save, "jpeg"),
        "a.npy": saved(np.save, DEPTH),
        "a.npz": saved(np.savez_compressed, x=PIXELS),
        "a.json": b'\xef\xbb\xbf{"n": [1]}',
        "a.txt": "é\n".encode("utf-8-sig"),
        "a.cls": b"-3\r\n",
        "a.wav": b"RIFF",
    }
    expected = {
        "__key__": "a",
        "left.png": PIXELS,
        "jpg": np.full((3, 5, 3), 128),
        "npy": DEPTH,
        "npz": {"x": PIXELS},
        "json": {"n": [1]},
        "txt": "é\n",
        "cls": -3,
        "wav": b"RIFF",
    }
    np.testing.assert_equal(TarDataset(write(tmp_path / "s.tar", members))[0], expected)


def test_decoders_can_be_named_or_given(tmp_path):
    members = {"a.png": png(PIXELS), "a.depth.png": png(DEPTH), "a.rev": b"abc", "a.cls": b"1"}
    decode = {"jpg": "pil", "depth.png": "pixels", ".REV": lambda data: data[::-1]}
    fields = ["jpg;png", "depth.png", "rev", "cls"]
    sample = TarDataset(write(tmp_path / "s.tar", members), fields, decode=decode)[0]
    assert sample["jpg"].size == (4, 2)
    assert sample["depth.png"].tolist() == DEPTH.tolist()
    assert (sample["rev"], sample["cls"]) == (b"cba", 1)


@pytest.mark.parametrize("fields", [None, ["wav;flac"]])
def test_a_decoder_for_alternatives_serves_each_of_them(tmp_path, fields):
    write(tmp_path / "s.tar", {"a.wav": b"1", "b.flac": b"12"})
    dataset = TarDataset(tmp_path, fields, decode={"wav;flac": len})
    assert [list(sample.values()) for sample in dataset] == [["a", 1], ["b", 2]]


def test_pickles_are_loaded_only_by_the_users_decoder(tmp_path):
    data = pickle.dumps({1})
    write(tmp_path / "s.tar", {"a.pyd": data, "b.npy": saved(np.save, np.array([{1}]))})
    assert TarDataset(tmp_path)[0]["pyd"] == data
    assert TarDataset(tmp_path, decode={"pyd": pickle.loads})[0]["pyd"] == {1}
    with pytest.raises(ValueError, match="allow_pickle"):
        TarDataset(tmp_path)[1]


@pytest.mark.parametrize("dtypes", [{"bin": ">i2"}, [">i2"]])
def test_dtypes_give_numbers_and_refuse_a_size_that_does_not_divide(tmp_path, dtypes):
    write(tmp_path / "s.tar", {"a.bin": b"\1\0\0\2"})
    numbers = TarDataset(tmp_path, ["bin"], dtypes=dtypes, decode=False)[0]["bin"]
    assert (numbers.tolist(), numbers.dtype) == ([256, 2], np.int16)
    write(tmp_path / "t.tar", {"b.bin": b"12", "c.bin": b"123"})
    with pytest.raises(ValueError, match=r"'c' in .*t\.tar \(at offset 1536\) has 3 bytes"):
        TarDataset(tmp_path, ["bin"], dtypes=dtypes)


def test_a_member_that_will_not_decode_is_named_or_skipped(tmp_path):
    write(tmp_path / "s.tar", {"a.png": png(PIXELS), "b.png": b"junk", "c.png": png(PIXELS)})
    with pytest.raises(ValueError, match=r"'b\.png' in .*s\.tar \(at offset 1536\).*sample 1"):
        list(DataLoader(TarDataset(tmp_path), 3, num_workers=0))
    (batch,) = DataLoader(TarDataset(tmp_path), 3, num_workers=0, on_error="skip")
    assert batch["__key__"] == ["a", "c"]


def test_views_are_read_only_and_outlive_the_dataset_and_the_file(tmp_path):
    dataset = TarDataset(write(tmp_path / "s.tar", numbered(range(50))), decode=False)
    views = [sample["bin"] for sample in dataset]
    del dataset
    write(tmp_path / "new", numbered(range(50, 100))).replace(tmp_path / "s.tar")
    assert views == [payload(number) for number in range(50)]
    assert all(view.readonly for view in views)


def test_a_subclass_and_a_transform_both_shape_a_loaders_samples(tmp_path):
    class Doubled(TarDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    dataset = Doubled(write(tmp_path / "s.tar", numbered(range(3))), transform=lambda s: s["cls"])
    assert next(iter(DataLoader(dataset, 3, num_workers=0))).tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    "options",
    [
        {"fields": []},
        {"fields": ["cls", "cls"]},
        {"fields": ["jpg;"]},
        {"fields": 3},
        {"missing": "ignore"},
        {"decode": "pil"},
        {"decode": {"cls": "pickle"}},
        {"dtypes": {"cls": object}},
        {"dtypes": {"cls": "nonsense"}},
        {"dtypes": {"typo": "u1"}},
        {"transform": 3},
        {"key": "stem"},
        {"key": str, "index": "s.idx"},
        {"shuffle_window": 0},
        {"shuffle_run": 1.5},
        {"index": []},
        {"storage_options": "anon"},
    ],
    ids=str,
)
def test_bad_arguments_are_named(mixed, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        TarDataset(mixed, **options)


def test_shards_whose_names_make_no_sample_say_why(tmp_path):
    with pytest.warns(UserWarning, match=r"no samples in .*a\.tar.*key and extension"):
        assert len(TarDataset(write(tmp_path / "a.tar", {"0001": b"x", "0002": b"y"}))) == 0
