"""Opens whatever a crop is given, so that its size is known before any JPEG is decoded."""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.images import _pillow
from feedline.images._geometry import Box, Pixels, Size
from feedline.images._jpeg import Jpeg
from feedline.images._jpeg_header import read_header
from feedline.images._resize import resize, size_of

if TYPE_CHECKING:
    from PIL.Image import Image


class Decoded:
    """An upright RGB image. An array may have a fourth channel."""

    def __init__(self, image: Pixels | Image) -> None:
        self._image, self.size = image, size_of(image)
        if 0 in self.size:
            raise ValueError(
                f"The image has no pixels: it is {self.size.width} by {self.size.height}"
            )

    def resized(self, box: Box, size: Size) -> Pixels:
        return resize(self._image, box, size)


Source = Jpeg | Decoded


def open_source(image: Any) -> Source:
    """The image's size, and a way to resize any box of it."""
    import PIL.Image

    if isinstance(image, (str, os.PathLike)):
        with open(image, "rb", buffering=0) as file:
            return _encoded(file.read(), os.fsdecode(image))
    if isinstance(image, (bytes, bytearray, memoryview)):
        return _encoded(bytes(image), "data")
    if isinstance(image, PIL.Image.Image):
        with _pillow.naming_errors(getattr(image, "filename", "") or "data"):
            image.load()
            return Decoded(_pillow.to_rgb(image))
    if not hasattr(image, "__array__"):
        raise TypeError(
            f"The image must be encoded bytes, a path, a PIL image or an array, got {image!r:.80}"
        )
    array = np.asarray(image)
    if array.dtype != np.uint8:
        raise TypeError(f"An image array must have the dtype uint8, got {array.dtype}")
    return _encoded(array.tobytes(), "data") if array.ndim == 1 else Decoded(_in_colour(array))


def _encoded(data: bytes, name: str) -> Source:
    if (header := read_header(data)) is not None and Jpeg.accepts(header):
        return Jpeg(header, data, name)
    return Decoded(_pillow.decode_rgb(io.BytesIO(data), name))


def _in_colour(array: Pixels) -> Pixels:
    """A view in which grey is repeated. A colour image keeps its alpha until it is resized."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        raise ValueError(
            "An image array must have the shape (height, width) or (height, width, channels), "
            f"with 1 to 4 channels, got {array.shape}. If its channels come first, move them last."
        )
    if pixels.shape[2] >= 3:
        return pixels
    return np.broadcast_to(pixels[..., :1], (*pixels.shape[:2], 3))
