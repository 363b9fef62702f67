"""Decodes no more of a JPEG than a crop needs: at a reduced scale, and down to its last row."""

from __future__ import annotations

import io
import math
from typing import TYPE_CHECKING

import numpy as np

from feedline.images import _pillow, _wheels
from feedline.images._geometry import ORIENTATIONS, Box, Pixels, Size
from feedline.images._jpeg_header import Header
from feedline.images._resize import resize

if TYPE_CHECKING:
    from PIL.Image import Image

# Each side of a crop is decoded with at least this many times the result's pixels. Decoding at a
# reduced scale only averages squares of pixels, so the resizing filter has to do the last part.
# At 1.1, a detailed photograph differs from Pillow's result by 4 levels.
_HEADROOM = 1.5
_BLOCK = 8  # pixels along each side of a JPEG block

# What libjpeg says when it has decoded every row, and passes over more data to the file's end.
_UNREAD_ROWS = "extraneous bytes before marker 0xd9"


class Jpeg:
    """A JPEG of which only the header has been read."""

    def __init__(self, header: Header, data: bytes, name: str) -> None:
        self._header, self._data, self._name = header, data, name
        self._orientation = ORIENTATIONS[1]
        if header.has_metadata:
            with _pillow.naming_errors(name):
                self._orientation = ORIENTATIONS[_pillow.orientation(self._open_in_pillow())]
        self.size = self._orientation.turned_size(header.size)

    @staticmethod
    def accepts(header: Header) -> bool:
        # The decoders work out the scale from the size that we ask for, and in an image smaller
        # than a block several scales give the same size. An image past Pillow's limit goes to
        # Pillow, which warns of it or refuses it.
        return min(header.size) >= _BLOCK and math.prod(header.size) <= _pillow.most_pixels()

    def resized(self, box: Box, size: Size) -> Pixels:
        box = self._orientation.stored_box(box, self._header.size)
        size = self._orientation.turned_size(size)
        spare = min(box.width / size.width, box.height / size.height) / _HEADROOM
        divisor = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1
        _, _, _, rows = box.window(size, self._header.size)
        pixels = self._decode_with_simplejpeg(divisor, rows)
        decoded = self._decode_with_pillow(divisor) if pixels is None else pixels
        return self._orientation.upright(resize(decoded, box.divided(divisor), size))

    def _decode_with_simplejpeg(self, divisor: int, rows: int) -> Pixels | None:
        """Decode at least the first `rows`. Return None if Pillow has to decode the file instead.

        Pillow gets any file with a flaw, so that the same files are readable as in `ImageFolder`.
        """
        if (simplejpeg := _wheels.load("simplejpeg")) is None:
            return None
        data, at, (width, height) = self._data, self._header.height_at, self._header.size
        rows += 2 * divisor  # A row's colour is interpolated from the rows around it.
        stops_early = rows < height and self._header.is_one_run
        if stops_early:
            # The decoder has no option to stop, so it gets a copy whose header claims fewer rows.
            height = rows
            data = b"".join([data[:at], rows.to_bytes(2, "big"), memoryview(data)[at + 2 :]])
        pixels = np.empty((math.ceil(height / divisor), math.ceil(width / divisor), 4), np.uint8)
        try:
            simplejpeg.decode_jpeg(
                data, colorspace="RGBX", min_width=pixels.shape[1], min_height=1, buffer=pixels
            )
        except ValueError as error:
            # A truncated file gets another message, wherever it is cut.
            if not (stops_early and str(error).endswith(_UNREAD_ROWS)):
                return None
        return pixels

    def _decode_with_pillow(self, divisor: int) -> Image:
        with _pillow.naming_errors(self._name):
            image = self._open_in_pillow()
            image.draft(None, (image.width // divisor, image.height // divisor))
            image.load()
            return _pillow.to_rgb(image)

    def _open_in_pillow(self) -> Image:
        return _pillow.open_image(io.BytesIO(self._data))
