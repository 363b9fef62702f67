"""Which crops are drawn, and what is refused."""

import math
import random

import numpy as np
import pytest

from feedline.images import CenterCrop, RandomResizedCrop
from feedline.images._geometry import Box, Size


def test_crops_follow_torchvisions_distribution():
    # torchvision draws the area and the logarithm of the ratio uniformly, and keeps what fits.
    rng, count = np.random.default_rng(0), 40_000
    area = 500 * 375 * rng.uniform(0.08, 1, count)
    ratio = np.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3), count))
    sides = np.rint([np.sqrt(area * ratio), np.sqrt(area / ratio)]).astype(int)
    width, height = sides[:, (sides[0] <= 500) & (sides[1] <= 375)]
    expected = rng.integers(501 - width), rng.integers(376 - height), width, height, width / height

    random.seed(0)
    crop = RandomResizedCrop(8)
    boxes = [crop._random_box(Size(500, 375)) for _ in range(8000)]
    drawn = np.array([(b.left, b.top, b.width, b.height, b.width / b.height) for b in boxes]).T
    for ours, theirs in zip(drawn, expected, strict=True):
        for edge in np.quantile(theirs, np.linspace(0.05, 0.95, 19)):
            assert abs((ours <= edge).mean() - (theirs <= edge).mean()) < 0.02
    edges = np.array(boxes)
    assert (*edges.min(0)[:2], *edges.max(0)[2:]) == (0, 0, 500, 375)


@pytest.mark.parametrize(
    ("image", "box"),
    [
        (Size(1000, 30), Box(480, 0, 520, 30)),
        (Size(30, 1000), Box(0, 480, 30, 520)),
        (Size(1, 1), Box(0, 0, 1, 1)),
    ],
)
def test_when_no_draw_fits_the_middle_is_taken(image, box):
    assert RandomResizedCrop(8, scale=(0.9, 1))._random_box(image) == box


@pytest.mark.parametrize("flip", [0, 0.25, 1])
def test_flip_is_the_probability_of_a_mirror_image(flip):
    random.seed(0)
    image = np.array([[0, 255], [0, 255]], np.uint8)
    crop = RandomResizedCrop(2, scale=(1, 1), ratio=(1, 1), flip=flip)
    results = [crop(image)[0].tolist() for _ in range(600)]
    flipped = results.count(image[:, ::-1].tolist())
    assert flipped + results.count(image.tolist()) == 600
    assert flipped / 600 == pytest.approx(flip, rel=0.2 * (flip < 1))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"size": 0}, "size must be at least 1"),
        ({"size": 22.4}, "size must be an integer"),
        ({"size": (3, 8, 8)}, r"size must be one integer or \(height, width\)"),
        ({"size": 10**6}, "size must be at most 16384"),
        ({"scale": 0.5}, "scale must be a pair"),
        ({"scale": (1, 0.5)}, r"scale must be \(least, greatest\)"),
        ({"scale": (8, 100)}, "scale is a share"),
        ({"ratio": (0, 1)}, "ratio must be above 0"),
        ({"ratio": (1, math.nan)}, "ratio must be finite"),
        ({"flip": True}, "flip must be a probability, such as 0.5"),
        ({"flip": 50}, "flip must be a probability from 0 to 1"),
        ({"mean": 0.5}, "both mean and std"),
        ({"mean": (124, 116, 104), "std": 58}, "divide it by 255"),
        ({"mean": (0.5, 0.5), "std": 1}, "mean must be one finite number"),
        ({"mean": "imagenet", "std": 1}, "mean must be one finite number"),
        ({"mean": 0, "std": (1, 0, 1)}, "std must be above 0"),
        ({"resize": 0}, "resize must be at least 1"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options, complaint):
    kind = CenterCrop if "resize" in options else RandomResizedCrop
    with pytest.raises((TypeError, ValueError), match=complaint):
        kind(**{"size": 8, **options})


@pytest.mark.parametrize(
    ("image", "error", "complaint"),
    [
        (None, TypeError, "encoded bytes, a path, a PIL image or an array, got None"),
        ((b"", 3), TypeError, "encoded bytes"),
        (np.zeros((9, 9, 3)), TypeError, "uint8, got float64"),
        (np.zeros((3, 9, 9), np.uint8), ValueError, r"channels, got \(3, 9, 9\)"),
        (np.zeros((0, 9, 3), np.uint8), ValueError, "no pixels"),
        (b"", OSError, "it is empty"),
        (b"<html>", OSError, "no known image format"),
        ("missing.jpg", FileNotFoundError, "missing.jpg"),
    ],
    ids=range(8),
)
def test_what_is_not_an_image_is_refused(image, error, complaint):
    with pytest.raises(error, match=complaint):
        RandomResizedCrop(8)(image)
