"""Rectangles in an image, and the eight ways in which an image can be turned."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # of shape (height, width, channels)


class Size(NamedTuple):
    width: int
    height: int


class Box(NamedTuple):
    """A rectangle whose edges may lie inside pixels."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def divided(self, divisor: int) -> Box:
        return Box(
            self.left / divisor, self.top / divisor, self.right / divisor, self.bottom / divisor
        )

    def moved(self, x: int, y: int) -> Box:
        return Box(self.left + x, self.top + y, self.right + x, self.bottom + y)

    def window(self, size: Size, image: Size) -> tuple[int, int, int, int]:
        """The edges of the pixels that are read to resize this box of an image to `size`."""
        # The filter reaches half an output pixel past the box, or half an input pixel if more.
        x, y = max(1, self.width / size.width) / 2, max(1, self.height / size.height) / 2
        return (
            max(0, math.floor(self.left - x)),
            max(0, math.floor(self.top - y)),
            min(image.width, math.ceil(self.right + x)),
            min(image.height, math.ceil(self.bottom + y)),
        )


class Orientation(NamedTuple):
    """What turns a stored image upright: first the mirrorings, and then the transposition."""

    mirrors_x: bool = False
    mirrors_y: bool = False
    transposes: bool = False

    def turned_size(self, size: Size) -> Size:
        return Size(size.height, size.width) if self.transposes else size

    def stored_box(self, box: Box, stored: Size) -> Box:
        """Where a box of the upright image lies in the stored one."""
        left, top, right, bottom = box
        if self.transposes:
            left, top, right, bottom = top, left, bottom, right
        if self.mirrors_x:
            left, right = stored.width - right, stored.width - left
        if self.mirrors_y:
            top, bottom = stored.height - bottom, stored.height - top
        return Box(left, top, right, bottom)

    def upright(self, pixels: Pixels) -> Pixels:
        """A view of the stored pixels."""
        pixels = pixels[:: -1 if self.mirrors_y else 1, :: -1 if self.mirrors_x else 1]
        return pixels.swapaxes(0, 1) if self.transposes else pixels


# By the value of the EXIF tag.
ORIENTATIONS = {
    1: Orientation(),
    2: Orientation(mirrors_x=True),
    3: Orientation(mirrors_x=True, mirrors_y=True),
    4: Orientation(mirrors_y=True),
    5: Orientation(transposes=True),
    6: Orientation(mirrors_y=True, transposes=True),
    7: Orientation(mirrors_x=True, mirrors_y=True, transposes=True),
    8: Orientation(mirrors_x=True, transposes=True),
}
