"""`RandomResizedCrop` and `CenterCrop`."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._random.context import uniform
from feedline._system.checks import amount, integer, optional_integer, require
from feedline.images import _wheels
from feedline.images._geometry import Box, Pixels, Size
from feedline.images._sources import Source, open_source

PerChannel = float | Sequence[float] | None

_ATTEMPTS = 10  # as in torchvision
_LONGEST_SIDE = 16_384


class Crop(ABC):
    """Opens the image and lays out the result. A subclass chooses the pixels."""

    def __init__(self, size: int | Sequence[int], mean: PerChannel, std: PerChannel) -> None:
        require("PIL", "images")
        _wheels.load_all()
        self._size = _checked_size(size)
        self._normalisation = _gain_and_offset(mean, std)

    def __call__(self, image: Any) -> NDArray[Any]:
        """Return a new array of shape (3, height, width).

        Args:
            image: Encoded bytes, a path, a PIL image, or a uint8 array with its channels last.
        """
        # Reordering bytes and then converting them is quicker than doing both at once.
        planes = self._pixels(open_source(image)).transpose(2, 0, 1).copy()
        if self._normalisation is None:
            return planes
        gain, offset = self._normalisation
        normalised: NDArray[np.float32] = planes * gain
        normalised += offset
        return normalised

    @functools.cached_property
    def thread_safe(self) -> bool:
        """Whether threads may share the crop, as they may unless `__call__` is overridden."""
        return is_plain_crop(self)

    @abstractmethod
    def _pixels(self, source: Source) -> Pixels: ...


def is_plain_crop(function: Any) -> bool:
    """Whether calling it runs one of our crops, and no code of the user's."""
    return isinstance(function, Crop) and type(function).__call__ is Crop.__call__


class RandomResizedCrop(Crop):
    """Resizes a random part of an image, which it chooses in the same way as torchvision.

    Call it with an image. It returns a new NumPy array of shape (3, height, width), which is
    float32 if you give `mean` and `std`, and otherwise uint8. The image may be any of these:

    - A path, as a string or a `Path`. The image is turned upright by its EXIF tag.
    - The bytes of an image file, as `bytes`, a `bytearray`, a `memoryview` or a flat uint8 array.
      They are treated like a file.
    - A PIL image. It isn't turned upright, because you may have done that already.
    - A uint8 array of shape (height, width) or (height, width, channels).

    A grey image is converted to RGB, and an alpha channel is dropped. A file that can't be decoded
    raises an OSError.

    Args:
        size: The side of the result, or its (height, width). A side is at most 16,384.
        scale: The least and the greatest share of the image's area that the part may have.
        ratio: The least and the greatest value of the part's width divided by its height.
        flip: The probability of mirroring the result from left to right.
        mean: What to subtract from the pixels, after they have been scaled to run from 0 to 1. It
            is one number, or one for each of red, green and blue.
        std: What to divide the pixels by after that, in the same form as `mean`. Give both or
            neither.

    Examples:
        >>> crop = RandomResizedCrop(224, flip=0.5, mean=0.5, std=0.25)
        >>> pixels = crop("train/cat/0.jpg")
        >>> pixels.shape, pixels.dtype.name
        ((3, 224, 224), 'float32')
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        scale: Sequence[float] = (0.08, 1),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        flip: float = 0,
        mean: PerChannel = None,
        std: PerChannel = None,
    ) -> None:
        super().__init__(size, mean, std)
        self._scale, self._ratio = _checked_range("scale", scale), _checked_range("ratio", ratio)
        self._flip = amount("flip", flip, "a probability, such as 0.5")
        if self._scale[0] > 1:
            raise ValueError(f"scale is a share of the area, so it can't start above 1: {scale!r}")
        if self._ratio[0] == 0:
            raise ValueError(f"ratio must be above 0, got {ratio!r}")
        if self._flip > 1:
            raise ValueError(f"flip must be a probability from 0 to 1, got {flip!r}")

    def _pixels(self, source: Source) -> Pixels:
        box, is_flipped = self._random_box(source.size), uniform(0, 1) < self._flip
        pixels = source.resized(box, self._size)
        return pixels[:, ::-1] if is_flipped else pixels

    def _random_box(self, image: Size) -> Box:
        narrowest, widest = self._ratio
        for _ in range(_ATTEMPTS):
            area = image.width * image.height * uniform(*self._scale)
            ratio = math.exp(uniform(math.log(narrowest), math.log(widest)))
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < width <= image.width and 0 < height <= image.height:
                left = int(uniform(0, image.width - width + 1))
                top = int(uniform(0, image.height - height + 1))
                return Box(left, top, left + width, top + height)
        # Nothing has fitted, so take the largest central part that has an allowed ratio.
        width = max(1, min(image.width, round(image.height * widest)))
        height = max(1, min(image.height, round(image.width / narrowest)))
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return Box(left, top, left + width, top + height)


class CenterCrop(Crop):
    """Takes the middle of an image, as torchvision's `Resize` and then its `CenterCrop` do.

    It takes the same kinds of image as `RandomResizedCrop`, and returns the same kind of array. An
    image that is smaller than `size` is padded with black.

    Args:
        size: The side of the result, or its (height, width). A side is at most 16,384.
        resize: The length to which the image's shorter side is resized before the crop. With None,
            the image isn't resized.
        mean: As in `RandomResizedCrop`.
        std: As in `RandomResizedCrop`.

    Examples:
        >>> image, label = ImageFolder("val", CenterCrop(224, resize=256))[0]
        >>> image.shape, image.dtype.name
        ((3, 224, 224), 'uint8')
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        resize: int | None = None,
        mean: PerChannel = None,
        std: PerChannel = None,
    ) -> None:
        super().__init__(size, mean, std)
        self._resize = optional_integer("resize", resize, 1)

    def _pixels(self, source: Source) -> Pixels:
        # The whole image is never resized. The crop is found in it, and only that part is.
        shorter, size = min(source.size), self._size
        resized = Size(*(side * (self._resize or shorter) // shorter for side in source.size))
        kept = Size(*map(min, size, resized))
        left, right = _middle(kept.width, resized.width, source.size.width)
        top, bottom = _middle(kept.height, resized.height, source.size.height)
        pixels = source.resized(Box(left, top, right, bottom), kept)
        if kept == size:
            return pixels
        x, y = size.width - kept.width, size.height - kept.height
        return np.pad(pixels, [(y // 2, y - y // 2), (x // 2, x - x // 2), (0, 0)])


def _middle(kept: int, resized: int, original: int) -> tuple[float, float]:
    """Where the middle `kept` pixels of a resized side start and end in the original."""
    start = round((resized - kept) / 2)
    return start * original / resized, (start + kept) * original / resized


def _checked_size(size: Any) -> Size:
    sides = list(size) if isinstance(size, (tuple, list)) else [size]
    if len(sides) not in (1, 2):
        raise ValueError(f"size must be one integer or (height, width), got {size!r}")
    checked = Size(integer("size", sides[-1], 1), integer("size", sides[0], 1))
    if max(checked) > _LONGEST_SIDE:
        raise ValueError(f"size must be at most {_LONGEST_SIDE}, got {size!r}")
    return checked


def _checked_range(name: str, given: Any) -> tuple[float, float]:
    if not isinstance(given, (tuple, list)) or len(given) != 2:
        raise TypeError(f"{name} must be a pair (least, greatest), got {given!r}")
    least, greatest = (amount(name, bound, "a pair of numbers") for bound in given)
    if least > greatest or greatest == 0:
        raise ValueError(f"{name} must be (least, greatest), with greatest above 0, got {given!r}")
    return least, greatest


def _gain_and_offset(mean: Any, std: Any) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Two terms for which `pixel * gain + offset` is `(pixel / 255 - mean) / std`."""
    if mean is None and std is None:
        return None
    if mean is None or std is None:
        raise ValueError("Give both mean and std, or neither. For 0 to 1, pass mean=0, std=1.")
    means, stds = _per_channel("mean", mean), _per_channel("std", std)
    if (means > 1).any():
        raise ValueError(f"mean is for pixels from 0 to 1, so divide it by 255: got {mean!r}")
    if (stds <= 0).any():
        raise ValueError(f"std must be above 0, got {std!r}")
    return (1 / (255 * stds)).astype(np.float32), (-means / stds).astype(np.float32)


def _per_channel(name: str, given: Any) -> NDArray[np.float64]:
    problem = f"{name} must be one finite number, or one for each of 3 channels, got {given!r}"
    try:
        values = np.asarray(given, np.float64).reshape(-1, 1, 1)
    except (TypeError, ValueError):
        raise TypeError(problem) from None
    if len(values) not in (1, 3) or not np.isfinite(values).all():
        raise ValueError(problem)
    return values
