"""Decodes any image with Pillow, as a viewer shows it: upright, and in 8-bit RGB."""

from __future__ import annotations

import errno
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION = 0x0112
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # two TIFF tags, and a value


def read_rgb(path: str) -> Image:
    with open(path, "rb") as file:
        return decode_rgb(file, path)


def decode_rgb(file: BinaryIO, name: str) -> Image:
    with naming_errors(name):
        return _decode(open_image(file))


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Turn whatever Pillow raises for a bad image into an OSError that names the image."""
    import PIL.Image

    try:
        yield
    except (OSError, ValueError, SyntaxError, EOFError, PIL.Image.DecompressionBombError) as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            raise  # Pillow had no descriptor to import a plugin with, and the image may be fine.
        raise OSError(f"can't read the image {name}: {error}") from error


def open_image(file: BinaryIO) -> Image:
    """Read the header. Pillow refuses an image of more than twice `most_pixels()` here."""
    import PIL.Image

    try:
        image = PIL.Image.open(file)
    except PIL.UnidentifiedImageError:
        cause = "it is in no known image format" if file.seek(0, os.SEEK_END) else "it is empty"
        raise OSError(cause) from None
    if image.format == "EPS":
        raise OSError("it is a PostScript program, which would have to be run")
    return image


def most_pixels() -> float:
    """The size past which Pillow warns. The user may change it, or switch it off."""
    import PIL.Image

    return PIL.Image.MAX_IMAGE_PIXELS or math.inf


def _decode(image: Image) -> Image:
    """Decode the pixels that follow a header."""
    import PIL.ImageOps

    image.load()
    # Pillow turns a TIFF upright as it loads it, and version 10.0 leaves the tag there.
    if image.format != "TIFF" and orientation(image) != 1:
        with suppress(Exception):  # It may fail to rewrite broken metadata, once it has turned it.
            PIL.ImageOps.exif_transpose(image, in_place=True)
    return to_rgb(image)


def orientation(image: Image) -> int:
    """The value of the EXIF tag, which is 1 for an image that is stored upright."""
    try:
        value = image.getexif().get(_ORIENTATION, 1)
    except Exception:  # Broken metadata doesn't spoil the pixels.
        return 1
    return int(value) if value in range(1, 9) else 1


def to_rgb(image: Image) -> Image:
    """Transparency is dropped. The given image isn't changed."""
    import PIL.Image

    if image.mode.startswith(("I", "F")):  # Pillow would clip these rather than scale them
        image = PIL.Image.fromarray(_to_8_bits(np.asarray(image), _white(image)))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # straight to RGB, Pillow warns
    return image if image.mode == "RGB" else image.convert("RGB")


def _white(image: Image) -> int:
    """The value that stands for white in a grey image of more than 8 bits."""
    if image.mode == "F":
        return 1
    if image.format == "TIFF":
        tags = image.tag_v2  # type: ignore[attr-defined]
        is_unsigned_16_bit = image.mode.startswith("I;16") and tags[_BITS_PER_SAMPLE][0] == 16
        if is_unsigned_16_bit and tags.get(_PHOTOMETRIC) != _WHITE_IS_ZERO:
            return 65535
    elif image.format in ("PNG", "PPM", "JPEG2000"):  # Pillow gives these the whole 16-bit range.
        return 65535
    return 255  # Other integers have no agreed range, so they keep their values, as in Pillow.


def _to_8_bits(grey: np.ndarray[Any, Any], white: int) -> np.ndarray[Any, Any]:
    low, high = grey.min(), grey.max()
    remedy = "Convert it to 8 bits, or read its stored values with a decoder of your own"
    if not (low >= 0 and high <= white):
        raise ValueError(f"its values run from {low} to {high}, not 0 to {white}. {remedy}")
    if white != 255 and 0 < high <= white / 255:  # such as a mask, or 8-bit values in 16 bits
        raise ValueError(
            f"its values run only from {low} to {high}, where white is {white}, so it would be "
            f"black in 8 bits. {remedy}"
        )
    scaled: np.ndarray[Any, Any] = np.rint(grey * (255 / white)).astype(np.uint8)
    return scaled
