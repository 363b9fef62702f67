"""Decodes no more of a JPEG than a crop needs: at a reduced scale, and down to its last row."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.images import _pillow, _wheels
from feedline.images._geometry import ORIENTATIONS, Box, Pixels, Size
from feedline.images._resize import resize

if TYPE_CHECKING:
    from PIL.Image import Image

# A reduced crop keeps this many times the pixels of the result, along each side. With exactly as
# many, the resize only interpolates between pixels that are averages already, which blurs them.
_HEADROOM = 1.1
_BLOCK = 8  # pixels along each side of a JPEG block

_BASELINE_FRAME, _START_OF_SCAN, _RESTART_INTERVAL = 0xC0, 0xDA, 0xDD
# What libjpeg says when it has decoded every row, and passes over more data to the file's end.
_UNREAD_ROWS = "extraneous bytes before marker 0xd9"


class Jpeg:
    """An RGB or grey JPEG, of which Pillow has read only the header."""

    def __init__(self, header: Image, data: bytes, name: str) -> None:
        self._header, self._data, self._name = header, data, name
        self._stored = Size(*header.size)
        self._orientation = ORIENTATIONS[_pillow.orientation(header)]
        self.size = self._orientation.turned_size(self._stored)

    @staticmethod
    def accepts(header: Image) -> bool:
        # Cameras write MPO, which is a JPEG with further pictures after it. The decoders are asked
        # for a scale by the size that it gives, which is ambiguous for less than a block.
        is_jpeg = header.format in ("JPEG", "MPO")
        return is_jpeg and header.mode in ("RGB", "L") and min(header.size) >= _BLOCK

    def resized(self, box: Box, size: Size) -> Pixels:
        box = self._orientation.stored_box(box, self._stored)
        size = self._orientation.turned_size(size)
        spare = min(box.width / size.width, box.height / size.height) / _HEADROOM
        divisor = next((divisor for divisor in (8, 4, 2) if divisor <= spare), 1)
        decoded = self._decode(divisor, rows=box.window(size, self._stored)[3])
        return self._orientation.upright(resize(decoded, box.divided(divisor), size))

    def _decode(self, divisor: int, rows: int) -> Pixels | Image:
        """At least the first `rows` of the stored image, reduced by `divisor`."""
        if (simplejpeg := _wheels.load("simplejpeg")) is not None:
            pixels = _decode_top(simplejpeg, self._data, self._stored, divisor, rows)
            if pixels is not None:
                return pixels
        with _pillow.naming_errors(self._name):
            self._header.draft(
                None, (self._stored.width // divisor, self._stored.height // divisor)
            )
            self._header.load()
            return _pillow.to_rgb(self._header)


def _decode_top(simplejpeg: Any, data: bytes, size: Size, divisor: int, rows: int) -> Pixels | None:
    """Return None if the file has any flaw. Pillow then decides whether it can be read."""
    # A row's colour is interpolated from the rows around it, so a few more are decoded.
    width, height = size.width, min(size.height, rows + 2 * divisor)
    if height < size.height and (at := _offset_of_height(data)) is not None:
        # The decoder has no option to stop early, so it gets a copy that claims fewer rows.
        data = b"".join([data[:at], height.to_bytes(2, "big"), memoryview(data)[at + 2 :]])
    else:
        height = size.height
    pixels = np.empty((math.ceil(height / divisor), math.ceil(width / divisor), 3), np.uint8)
    try:
        simplejpeg.decode_jpeg(data, min_width=pixels.shape[1], min_height=1, buffer=pixels)
    except ValueError as error:
        # A truncated file gets another message, wherever it is cut.
        if height == size.height or not str(error).endswith(_UNREAD_ROWS):
            return None
    return pixels


def _offset_of_height(data: bytes) -> int | None:
    """Where the header holds the height, if the rows follow in one run with no marker in it."""
    at, found = 2, None
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _START_OF_SCAN:
            return found
        if marker == _RESTART_INTERVAL or marker < _BASELINE_FRAME or marker == 0xFF:
            break
        if marker == _BASELINE_FRAME:
            found = at + 5
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return None
