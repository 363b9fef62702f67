"""Image files, with a folder for each class."""

from __future__ import annotations

import errno
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from feedline._system.checks import require
from feedline.datasets._gather import position
from feedline.datasets._shared_list import SharedList
from feedline.datasets._traits import Builtin, Traits, running

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = "avif bmp gif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp"
_EXTENSIONS = tuple(f".{extension}" for extension in _FORMATS.split())
_ORIENTATION = 0x0112
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # two TIFF tags, and a value


class ImageFolder(Builtin):
    """`(image, label)` for each image file at any depth under `root/<class>/`.

    `transform` gets an upright RGB PIL image; without one, the image is a uint8 array of shape
    (height, width, 3). Labels number the sorted `classes`. `paths` and `targets` list the files
    and their labels. Hidden files and folders are ignored.
    """

    def __init__(
        self, root: str | os.PathLike[str], transform: Callable[[Image], Any] | None = None
    ) -> None:
        require("PIL", "images")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function, got {transform!r}")
        self.root = os.path.abspath(os.path.expanduser(root))
        self.transform = transform
        entries = _visible(self.root)
        self.classes = [entry.name for entry in entries if entry.is_dir()]
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        counts = dict.fromkeys(self.classes, 0)

        def paths() -> Iterator[str]:
            for name in self.classes:
                for path in _images(os.path.join(self.root, name), (os.path.realpath(self.root),)):
                    counts[name] += 1
                    yield path

        self.paths = SharedList(paths())
        self.targets = np.repeat(np.arange(len(counts), dtype=np.int64), list(counts.values()))
        if not self.paths:
            raise FileNotFoundError(
                f"found no images in {os.path.join(self.root, '<class>')}, where each class has "
                f"its own folder of {_FORMATS.replace(' ', ', ')} files"
            )
        if empty := [name for name, count in counts.items() if not count]:
            warnings.warn(f"classes with no images in {self.root}: {empty!r:.300}", stacklevel=2)
        if loose := [e.name for e in entries if _is_image(e) and not e.is_dir()]:
            warnings.warn(f"images in no class folder are left out: {loose!r:.300}", stacklevel=2)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> tuple[Any, int]:
        at = position(index, len(self.targets))
        path = self.paths[at]
        with open(path, "rb") as file:
            image = decode_rgb(file, path)
        sample = np.array(image) if self.transform is None else self.transform(image)
        return sample, self.targets.item(at)

    def _traits(self) -> Traits:
        return running([self.transform])


def decode_rgb(file: BinaryIO, name: str) -> Image:
    """The picture as a viewer shows it, in 8-bit RGB. Transparency is dropped."""
    import PIL.Image
    import PIL.ImageOps

    try:
        image: Image = PIL.Image.open(file)
        image.load()
        with suppress(Exception):  # broken metadata doesn't spoil the pixels
            # Pillow turns a TIFF upright as it loads it, and version 10.0 leaves the tag there.
            if image.format != "TIFF" and image.getexif().get(_ORIENTATION, 1) != 1:
                PIL.ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these rather than scale them
            image = PIL.Image.fromarray(_to_8_bits(np.asarray(image), _white(image)))
        elif image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # straight to RGB, Pillow warns
        return image if image.mode == "RGB" else image.convert("RGB")
    except PIL.UnidentifiedImageError:
        cause = "it is in no known image format" if file.seek(0, os.SEEK_END) else "it is empty"
        raise OSError(f"can't read the image {name}: {cause}") from None
    except (OSError, ValueError, SyntaxError, EOFError, PIL.Image.DecompressionBombError) as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            raise  # Pillow had no descriptor to import a plugin with, and the image may be fine.
        raise OSError(f"can't read the image {name}: {error}") from error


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


def _visible(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [e for e in entries if e.name[0] != "." and e.name not in ("__MACOSX", "@eaDir")]
    return sorted(shown, key=lambda entry: entry.name)


def _images(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    """Follows links, except back to a folder that it is already in."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images(entry.path, (*above, real))
        elif _is_image(entry):
            yield entry.path


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(_EXTENSIONS)
