"""Real photographs, and what Pillow makes of them."""

import functools
import importlib.util
import io
from pathlib import Path

import numpy as np
from PIL import Image

_FOLDER = Path(importlib.util.find_spec("sklearn").origin).parent / "datasets/images"


@functools.cache
def photo(name="china"):
    """640 by 427 pixels. The roofs and trees of "china" have fine detail."""
    return Image.open(_FOLDER / f"{name}.jpg").convert("RGB")


def encoded(image, format="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), format, **{"quality": 90, **options})
    return file.getvalue()


def planes(image):
    return np.asarray(image).transpose(2, 0, 1)


def difference(first, second):
    """The mean, in levels of 255."""
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()
