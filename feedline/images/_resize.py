"""Antialiased bilinear resizing of a box in an image, as Pillow's `resize` does it."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.images import _wheels
from feedline.images._geometry import Box, Pixels, Size

if TYPE_CHECKING:
    from PIL.Image import Image

_thread = threading.local()  # Each thread keeps a resizer, which reuses its working memory.


def resize(image: Pixels | Image, box: Box, size: Size) -> Pixels:
    """Resize the box of an RGB image. The result may be read-only.

    An array may have a fourth channel, which is dropped. Pixels of four bytes resize faster.
    """
    # Both libraries copy what they are given, so they get only the pixels that they will read.
    left, top, right, bottom = window = box.window(size, size_of(image))
    if isinstance(image, np.ndarray):
        pixels, channels = image[top:bottom, left:right].tobytes(), image.shape[2]
    else:
        pixels, channels = image.crop(window).tobytes("raw", "RGBX"), 4
    job = pixels, channels, Size(right - left, bottom - top), box.moved(-left, -top), size
    cykooz = _wheels.load("cykooz_resizer")
    resized = _with_pillow(*job) if cykooz is None else _with_cykooz(cykooz, *job)
    return np.frombuffer(resized, np.uint8).reshape(size.height, size.width, -1)[..., :3]


def size_of(image: Pixels | Image) -> Size:
    return Size(*image.shape[1::-1]) if isinstance(image, np.ndarray) else Size(*image.size)


def _with_cykooz(
    cykooz: Any, pixels: bytes, channels: int, before: Size, box: Box, after: Size
) -> bytes:
    kind = cykooz.PixelType.U8x3 if channels == 3 else cykooz.PixelType.U8x4
    source, target = cykooz.ImageData(*before, kind, pixels), cykooz.ImageData(*after, kind)
    options = cykooz.ResizeOptions(
        cykooz.ResizeAlg.convolution(cykooz.FilterType.bilinear),
        use_alpha=False,
        crop_box=cykooz.CropBox(box.left, box.top, box.width, box.height),
    )
    if not hasattr(_thread, "resizer"):
        _thread.resizer = cykooz.Resizer()
    _thread.resizer.resize(source, target, options)
    resized: bytes = target.get_buffer()
    return resized


def _with_pillow(pixels: bytes, channels: int, before: Size, box: Box, after: Size) -> bytes:
    import PIL.Image

    source = PIL.Image.frombytes("RGB", before, pixels, "raw", "RGBX"[:channels])
    return source.resize(after, PIL.Image.Resampling.BILINEAR, box).tobytes()
