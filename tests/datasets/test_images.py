import io
import pickle
import re
import warnings

import numpy as np
import pytest
from PIL import Image

from feedline.datasets import ImageFolder, TarDataset
from feedline.datasets._traits import traits
from tests.datasets.tar.shards import write

RED, GREY = (200, 30, 30), (128, 128, 128)


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (6, 4), RED)).save(path, **options)
    return path


def grey(value, dtype):
    return Image.fromarray(np.full((4, 6), value, dtype))


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("rgb.JPG", None, {}, RED),
        ("lossless.webp", None, {"lossless": True}, RED),
        ("misnamed.jpeg", None, {"format": "PNG"}, RED),
        ("cmyk.jpg", Image.new("RGB", (6, 4), RED).convert("CMYK"), {}, RED),
        ("rgba.png", Image.new("RGBA", (6, 4), (*RED, 100)), {}, RED),
        ("palette.gif", Image.new("P", (6, 4), RED), {}, RED),
        ("see-through.png", Image.new("P", (6, 4), RED), {"transparency": b"\x80"}, RED),
        ("grey.Png", grey(128, "u1"), {}, GREY),
        ("grey-alpha.png", grey(128, "u1").convert("LA"), {}, GREY),
        ("grey16.png", grey(128 * 257, "u2"), {}, GREY),
        ("grey16.pgm", grey(128 * 257, "i4"), {}, GREY),
        ("grey16.tif", grey(128 * 257, ">u2"), {}, GREY),
        ("grey16.jp2", grey(128 * 257, "u2"), {}, GREY),
        ("black16.png", grey(0, "u2"), {}, (0, 0, 0)),
        ("float.tiff", grey(0.5, "f4"), {}, GREY),
        ("bits.bmp", grey(True, bool), {}, (255, 255, 255)),
    ],
)
def test_every_kind_of_file_comes_out_as_rgb(tmp_path, name, image, options, colour):
    save(tmp_path / "only" / name, image, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        array, label = ImageFolder(tmp_path)[0]
    assert (array.shape, array.dtype, label) == ((4, 6, 3), np.uint8, 0)
    assert array.flags.writeable
    np.testing.assert_allclose(array, np.broadcast_to(colour, (4, 6, 3)), atol=3)
    assert ImageFolder(tmp_path, lambda picture: picture.mode)[0] == ("RGB", 0)


@pytest.mark.parametrize("name", ["photo.jpg", "scan.tif"])
def test_a_photo_taken_sideways_is_turned_upright(tmp_path, name):
    stored, exif = Image.new("RGB", (32, 16)), Image.Exif()
    stored.paste((255, 255, 255), (0, 0, 16, 16))
    exif[0x0112] = 6  # the stored left edge is the top
    save(tmp_path / "a" / name, stored, exif=exif)
    array, _ = ImageFolder(tmp_path)[0]
    assert array.shape == (32, 16, 3)
    assert array[:8].min() > 200 > 50 > array[-8:].max()


def test_files_are_found_at_any_depth_in_sorted_order(tmp_path):
    wanted = ["cat/b.png", "cat/deep/er/a.png", "chien é/1.png", "dog.png/a.png"]
    for name in [*reversed(wanted), "cat/._b.png", "cat/.cache/x.png", ".git/x.png"]:
        save(tmp_path / name)
    save(tmp_path / "__MACOSX/cat/._b.png")
    (tmp_path / "cat/notes.txt").write_text("not an image")
    (tmp_path / "cat/deep/loop").symlink_to(tmp_path / "cat")
    (tmp_path / "cat/top").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(tmp_path / "dog.png")
    folder = pickle.loads(pickle.dumps(ImageFolder(tmp_path)))
    assert list(folder.paths) == [str(tmp_path / name) for name in [*wanted, "linked/a.png"]]
    assert folder.classes == ["cat", "chien é", "dog.png", "linked"]
    assert [label for _, label in folder] == [0, 0, 1, 2, 3]


def test_an_empty_class_keeps_its_label_and_loose_images_are_reported(tmp_path):
    (tmp_path / "a").mkdir()
    save(tmp_path / "b/1.png")
    save(tmp_path / "loose.png")
    with pytest.warns(UserWarning, match=r"\['a'\]|\['loose.png'\]") as caught:
        assert ImageFolder(tmp_path)[0][1] == 1
    assert len(caught) == 2


@pytest.mark.parametrize(("keep", "cause"), [(0, "empty"), (2, "no known"), (2000, "truncated")])
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, keep, cause):
    path = save(tmp_path / "a/bad.jpg", Image.effect_noise((128, 128), 50))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(OSError, match=f"{re.escape(str(path))}.*{cause}"):
        ImageFolder(tmp_path)[0]


def tiff(values, dtype, tags=None):
    """A row of pixels. Pillow writes few types, but lets tags say that the bytes are another."""
    row, file = np.array([values], dtype), io.BytesIO()
    Image.fromarray(row.view("u2") if dtype == "i2" else row).save(
        file, "TIFF", tiffinfo=tags or {}
    )
    return file.getvalue()


@pytest.fixture(params=["folder", "tar"])
def decoded(request, tmp_path, monkeypatch):
    """A function that reads a file's bytes through one of the datasets that decode images."""
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / ".cache"))

    def decode(data):
        if request.param == "tar":
            return TarDataset(write(tmp_path / "s.tar", {"deep.tif": data}))[0]["tif"]
        (tmp_path / "a").mkdir(exist_ok=True)
        (tmp_path / "a/deep.tif").write_bytes(data)
        return ImageFolder(tmp_path)[0][0]

    return decode


SIGNED, WHITE_IS_ZERO = {339: 2}, {262: 0}


@pytest.mark.parametrize("kind", [("i4",), ("i2", SIGNED), ("u2", WHITE_IS_ZERO)], ids=str)
def test_integers_with_no_agreed_range_give_pillows_pixels(decoded, kind):
    data = tiff([0, 100, 255], *kind)
    pillows = np.array(Image.open(io.BytesIO(data)).convert("RGB"))
    assert decoded(data).tolist() == pillows.tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff([0, 256], "i4"), "from 0 to 256, not 0 to 255"),
        (tiff([-1, 9], "i4"), "from -1 to 9"),
        (tiff([0, 30000], "i2", SIGNED), "from 0 to 30000, not 0 to 255"),
        (tiff([0, 65535], "u2", WHITE_IS_ZERO), "not 0 to 255"),
        (tiff([0, 100, 255], "u2"), "would be black"),
        (tiff([0, 0.001], "f4"), "would be black"),
        (tiff([-3.5, 0], "f4"), "from -3.5"),
        (tiff([0, 200], "f4"), "not 0 to 1"),
        (tiff([0.5, np.nan], "f4"), "nan"),
    ],
    ids=range(9),
)
def test_values_that_have_no_8_bit_meaning_are_refused(decoded, data, cause):
    with pytest.raises((OSError, ValueError), match=rf"deep\.tif.*{cause}"):
        decoded(data)


def test_a_folder_without_classes_explains_the_layout(tmp_path):
    save(tmp_path / "1.png")
    with pytest.raises(FileNotFoundError, match="one subfolder for each class"):
        ImageFolder(tmp_path)


def test_a_transform_decides_about_threads(tmp_path):
    def transform(image):
        return image

    save(tmp_path / "a/1.png")
    assert not traits(ImageFolder(tmp_path)).draws
    known = traits(ImageFolder(tmp_path, transform))
    assert (known.thread_safe, known.inline_safe, known.draws) == (False, True, True)
    transform.thread_safe = True
    assert ImageFolder(tmp_path, transform).thread_safe


def test_target_transform_and_loader_are_called_as_in_torchvision(tmp_path):
    first, second = str(save(tmp_path / "a/1.png")), str(save(tmp_path / "b/2.png"))
    assert list(ImageFolder(tmp_path, str.upper, "ab".__getitem__, str)) == [
        (first.upper(), "a"),
        (second.upper(), "b"),
    ]
    assert ImageFolder(tmp_path, loader=str)[1] == (second, 1)
    assert ImageFolder(tmp_path).loader(first).getpixel((0, 0)) == RED
    for argument in ("target_transform", "loader"):
        known = traits(ImageFolder(tmp_path, **{argument: str}))
        assert (known.thread_safe, known.draws) == (False, True)
        with pytest.raises(TypeError, match=f"{argument} must be a function"):
            ImageFolder(tmp_path, **{argument: "pil"})


def test_changing_samples_changes_the_dataset_as_in_torchvision(tmp_path):
    paths = [str(save(tmp_path / name)) for name in ("a/1.png", "b/2.png", "b/3.png")]
    folder = ImageFolder(tmp_path, loader=str)
    assert folder.samples == list(zip(paths, [0, 1, 1], strict=True))
    assert folder.imgs is folder.samples
    folder.samples[0] = (paths[0], 7)
    assert folder[0] == (paths[0], 7)
    folder.samples = folder.samples[1:]
    assert len(folder) == 2
    assert list(pickle.loads(pickle.dumps(folder))) == [(paths[1], 1), (paths[2], 1)]
