"""The crops give the picture that Pillow gives, from any kind of input."""

import io
import random
import re
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from feedline.datasets import ImageFolder, TarDataset
from feedline.images import CenterCrop, RandomResizedCrop, _pillow, _wheels
from feedline.images._geometry import Size
from tests.datasets.tar.shards import write
from tests.images.photos import difference, encoded, photo, planes

BILINEAR = Image.Resampling.BILINEAR


def both_ways(crop, given, upright, seed):
    """A random crop of what is given, and the same crop as torchvision takes it of `upright`."""
    random.seed(seed)
    box = crop._random_box(Size(*upright.size))
    random.seed(seed)
    return crop(given), planes(upright.crop(box).resize(crop._size, BILINEAR))


def centre(image, height, width, resize):
    """torchvision's Resize and CenterCrop."""
    if resize:
        image = image.resize([side * resize // min(image.size) for side in image.size], BILINEAR)
    x, y = max(0, width - image.width), max(0, height - image.height)
    image = ImageOps.expand(image, (x // 2, y // 2, (x + 1) // 2, (y + 1) // 2))
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return planes(image.crop((left, top, left + width, top + height)))


@pytest.mark.parametrize("name", ["china", "flower"])
@pytest.mark.parametrize("size", [24, 64, 96, (100, 150), 224])
def test_random_crops_of_photographs_are_within_3_levels_of_pillows(libraries, name, size):
    data = encoded(photo(name))
    upright = Image.open(io.BytesIO(data))
    for seed in range(12):
        assert difference(*both_ways(RandomResizedCrop(size), data, upright, seed)) < 3


@pytest.mark.parametrize("resize", [35, 48, 53, 71, 97, 106, 142, 194, 213, 256])
def test_no_scale_of_decoding_takes_a_photograph_3_levels_from_pillows(libraries, resize):
    data, side = encoded(photo()), resize * 7 // 8
    expected = centre(Image.open(io.BytesIO(data)), side, side, resize)
    assert difference(CenterCrop(side, resize=resize)(data), expected) < 3


@pytest.mark.parametrize(("format", "most"), [("JPEG", 0.25), ("PNG", 0.1)])
@pytest.mark.parametrize("size", [16, 33, 66, 85])
def test_stripes_too_fine_for_the_result_lose_most_of_their_contrast(libraries, format, most, size):
    # Averaging squares removes a period of 2 pixels wholly, so the other periods are the hard ones.
    for period in (2, 2.2, 2.5):
        wave = 127.5 + 127 * np.cos(2 * np.pi * np.arange(200) / period)
        stripes = np.tile(wave.astype(np.uint8), (200, 1))
        for pattern in (stripes, stripes.T):
            result = CenterCrop(size, resize=size)(encoded(Image.fromarray(pattern), format))
            assert result[:, 1:-1, 1:-1].std() < most * stripes.std()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    stored=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    resize=st.none() | st.integers(1, 50),
)
def test_a_centre_crop_is_a_resize_and_then_a_crop_padded_with_black(stored, size, resize):
    pixels = np.random.default_rng(0).integers(256, size=(*stored, 3), dtype=np.uint8)
    result = CenterCrop(size, resize=resize)(pixels).astype(int)
    expected = centre(Image.fromarray(pixels), *size, resize)
    assert np.abs(result - expected).max() <= (2 if resize else 0)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    stored=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    subsampling=st.integers(0, 2),
    orientation=st.integers(1, 8),
    seed=st.integers(0, 99),
)
def test_stopping_at_the_last_row_changes_no_pixel(stored, size, subsampling, orientation, seed):
    # A progressive file holds the same coefficients, and is always decoded to its end.
    noise = np.random.default_rng(seed).integers(256, size=(*stored, 3), dtype=np.uint8)
    options = {"subsampling": subsampling, "orientation": orientation}
    results = []
    for progressive in (False, True):
        random.seed(seed)
        data = encoded(Image.fromarray(noise), progressive=progressive, **options)
        results.append(RandomResizedCrop(size)(data))
    np.testing.assert_array_equal(*results)


def test_a_jpeg_is_decoded_small_and_only_down_to_the_crop(monkeypatch):
    simplejpeg, shapes = _wheels.load("simplejpeg"), []
    decode = simplejpeg.decode_jpeg

    def watched(data, **options):
        shapes.append(options["buffer"].shape[:2])
        return decode(data, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    monkeypatch.setattr(_pillow, "open_image", None)
    for resize in (400, 140, 70, 34):
        CenterCrop(resize // 2, resize=resize)(encoded(photo()))
    assert [width for _, width in shapes] == [640, 320, 160, 80]
    assert all(0.75 < height / width / (427 / 640) < 0.85 for height, width in shapes)


SMALL = photo().reduce(3)
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
FILES = {
    **{f"orientation {n}": encoded(SMALL, orientation=n) for n in range(10)},
    "orientation in XMP": encoded(SMALL, xmp=XMP),
    "broken EXIF": encoded(SMALL, exif=b"Exif\0\0nonsense"),
    "grey": encoded(SMALL.convert("L")),
    "CMYK": encoded(SMALL.convert("CMYK"), orientation=8),
    "stored as RGB": encoded(SMALL, keep_rgb=True, subsampling=0),
    "progressive": encoded(SMALL, progressive=True),
    "restart markers": encoded(SMALL, restart_marker_rows=1),
    "bytes after its end": encoded(SMALL) + b"trailer",
    "padding in its header": encoded(SMALL).replace(b"\xff\xdb", b"\xff\xff\xdb", 1),
    "two pictures": encoded(SMALL, "MPO", save_all=True, append_images=[SMALL.rotate(90)]),
    "PNG": encoded(SMALL.convert("RGBA"), "PNG", orientation=6),
    "16-bit PNG": encoded(Image.fromarray(np.asarray(SMALL, "u2")[..., 0] * 257), "PNG"),
    "GIF": encoded(SMALL, "GIF"),
    "WebP": encoded(SMALL, "WEBP", orientation=3),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_file_gives_the_picture_that_image_folder_reads(libraries, tmp_path, kind):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/image.JPEG").write_bytes(FILES[kind])
    upright = Image.fromarray(ImageFolder(tmp_path)[0][0])
    for seed, size in enumerate([(20, 30), (90, 70), (64, 80)]):
        crop = RandomResizedCrop(size, scale=(0.3, 1))
        assert difference(*both_ways(crop, tmp_path / "a/image.JPEG", upright, seed)) < 3


def test_every_kind_of_input_gives_the_same_crop_and_is_left_as_it_was(libraries, tmp_path):
    data = encoded(SMALL)
    (path := tmp_path / "photo.jpg").write_bytes(data)
    image = Image.open(io.BytesIO(data))
    pixels = np.asarray(image)
    inputs = [data, bytearray(data), memoryview(data), np.frombuffer(data, np.uint8), path]
    translucent = np.dstack([pixels, pixels[..., 0] // 8])
    inputs += [str(path), image, Image.fromarray(translucent), translucent]
    inputs += [pixels, np.asfortranarray(pixels)]
    crop = CenterCrop(120, resize=130)
    for each in inputs:
        result = crop(each)
        np.testing.assert_array_equal(result, crop(data))
        assert result.flags.c_contiguous
        assert result.flags.writeable
    np.testing.assert_array_equal(image, pixels)

    grey = image.convert("L")
    for each in (grey, np.asarray(grey), np.asarray(grey.convert("LA"))):
        np.testing.assert_array_equal(crop(each), crop(grey.convert("RGB")))


def test_mean_and_std_apply_to_pixels_from_0_to_1():
    mean, std = np.array([0.485, 0.456, 0.406]), (0.229, 0.224, 0.225)
    plain, normalised = CenterCrop(50)(SMALL), CenterCrop(50, mean=mean, std=std)(SMALL)
    assert (plain.dtype, normalised.dtype) == (np.uint8, np.float32)
    np.testing.assert_allclose(normalised.T, (plain.T / 255 - mean) / std, atol=1e-6)
    np.testing.assert_allclose(CenterCrop(50, mean=0, std=1)(SMALL), plain / 255, atol=1e-6)


@pytest.mark.parametrize("kind", ["orientation 6", "progressive", "restart markers", "PNG"])
def test_a_truncated_file_is_named_even_if_the_crop_lies_above_the_cut(libraries, tmp_path, kind):
    path, data = tmp_path / "cut.jpg", FILES[kind]
    for length in (0, 2, 30, 300, len(data) // 2, len(data) - 100):
        path.write_bytes(data[:length])
        with pytest.raises(OSError, match=re.escape(f"can't read the image {path}")):
            CenterCrop(8)(path)


def test_pillows_switch_for_truncated_files_is_obeyed(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encoded(SMALL)
    np.testing.assert_array_equal(CenterCrop(8)(data[:-100]), CenterCrop(8)(data))


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, max_examples=400)
@given(at=st.integers(0, 700) | st.integers(0, 10_000), byte=st.sampled_from([0, 1, 7, 200, 255]))
def test_a_damaged_jpeg_gives_pillows_pixels_or_fails_as_it_does(at, byte):
    data = bytearray(encoded(SMALL))
    data[at % len(data)] = byte
    try:
        expected = centre(_pillow.decode_rgb(io.BytesIO(data), "data"), 40, 40, None)
    except OSError:
        with pytest.raises(OSError, match="can't read the image"):
            CenterCrop(40)(data)
    else:
        assert difference(CenterCrop(40)(data), expected) < 1


def test_an_image_past_the_pixel_limit_is_refused_from_its_header(libraries, monkeypatch):
    data = encoded(SMALL)
    at = data.index(b"\xff\xc0") + 5
    with pytest.raises(OSError, match="exceeds limit of 178956970 pixels"):
        CenterCrop(8)(data[:at] + (60_000).to_bytes(2, "big") * 2 + data[at + 4 :])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(OSError, match="exceeds limit of 200 pixels"):
        CenterCrop(8)(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert CenterCrop(8)(data).shape == (3, 8, 8)


@pytest.mark.parametrize("decoder", [CenterCrop(8), "rgb", "pil", "pixels"])
def test_postscript_is_never_run(tmp_path, monkeypatch, decoder):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    shard = write(tmp_path / "shard.tar", {"0.jpg": encoded(SMALL, "EPS")})
    with pytest.raises(ValueError, match="PostScript program"):
        TarDataset(shard, decode={"jpg": decoder})[0]


def test_threads_can_share_a_crop():
    crop, files, results = CenterCrop(64, resize=70), list(FILES.values()), {}

    def work(number):
        results[number] = np.stack([crop(data) for data in files])

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    work("main")
    for thread in threads:
        thread.join()
    assert all(np.array_equal(results[number], results["main"]) for number in range(4))
