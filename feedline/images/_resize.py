"""Antialiased bilinear resizing of a box in an image, as Pillow's `resize` does it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.images import _wheels
from feedline.images._geometry import Box, Pixels, Size

if TYPE_CHECKING:
    from PIL.Image import Image


def resize(image: Pixels | Image, box: Box, size: Size) -> Pixels:
    """Resize the box of an RGB image. The result may be read-only."""
    # Both libraries copy what they are given, so they get only the pixels that they will read.
    left, top, right, bottom = window = box.window(size, size_of(image))
    part = image[top:bottom, left:right] if isinstance(image, np.ndarray) else image.crop(window)
    job = part.tobytes(), size_of(part), box.moved(-left, -top), size
    cykooz = _wheels.load("cykooz_resizer")
    resized = _with_pillow(*job) if cykooz is None else _with_cykooz(cykooz, *job)
    return np.frombuffer(resized, np.uint8).reshape(size.height, size.width, 3)


def size_of(image: Pixels | Image) -> Size:
    return Size(*image.shape[1::-1]) if isinstance(image, np.ndarray) else Size(*image.size)


def _with_cykooz(cykooz: Any, pixels: bytes, before: Size, box: Box, after: Size) -> bytes:
    source = cykooz.ImageData(*before, cykooz.PixelType.U8x3, pixels)
    target = cykooz.ImageData(*after, cykooz.PixelType.U8x3)
    options = cykooz.ResizeOptions(
        cykooz.ResizeAlg.convolution(cykooz.FilterType.bilinear),
        crop_box=cykooz.CropBox(box.left, box.top, box.width, box.height),
    )
    cykooz.Resizer().resize(source, target, options)
    resized: bytes = target.get_buffer()
    return resized


def _with_pillow(pixels: bytes, before: Size, box: Box, after: Size) -> bytes:
    import PIL.Image

    source = PIL.Image.frombytes("RGB", before, pixels)
    return source.resize(after, PIL.Image.Resampling.BILINEAR, box).tobytes()
