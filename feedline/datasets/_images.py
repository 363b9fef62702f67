"""Image files, with a folder for each class."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline._system.checks import require
from feedline.datasets._gather import position
from feedline.datasets._shared_list import SharedList
from feedline.datasets._traits import Builtin, Traits, running
from feedline.images._crops import is_plain_crop
from feedline.images._pillow import read_rgb

_FORMATS = "avif bmp gif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp"
_EXTENSIONS = tuple(f".{extension}" for extension in _FORMATS.split())


class ImageFolder(Builtin):
    """Images from a folder for each class. A sample is the pair `(image, label)`.

    The label is the class's place among the sorted names of the folders, counted from 0. The
    arguments work as they do in torchvision's class of this name.

    Args:
        root: The folder that holds a folder for each class. Those are searched at any depth.
        transform: A function that takes an upright RGB PIL image, and returns the image to give.
            A crop from `feedline.images` gets the path instead, so that it decodes only what it
            needs. Without a transform, the image is a uint8 array of shape (height, width, 3).
        target_transform: A function that takes a label, and returns the label to give.
        loader: A function that takes a path, and replaces feedline's decoding. `transform` then
            gets whatever it returns.

    Attributes:
        classes (list[str]): The sorted names of the classes.
        class_to_idx (dict[str, int]): The label for each class's name.
        paths (SharedList): The path of each image.
        targets (numpy.ndarray): The label of each image.

    Examples:
        >>> train = ImageFolder("train", RandomResizedCrop(224))
        >>> train.classes
        ['cat', 'dog']
        >>> image, label = train[0]
        >>> image.shape, label
        ((3, 224, 224), 0)
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        loader: Callable[[str], Any] | None = None,
    ) -> None:
        require("PIL", "images")
        given = {"transform": transform, "target_transform": target_transform, "loader": loader}
        for name, function in given.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, got {function!r}")
        self.root = os.path.abspath(os.path.expanduser(root))
        self.transform, self.target_transform = transform, target_transform
        self.loader = read_rgb if loader is None else loader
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
                f"There are no images in the subfolders of {self.root}. Pass the folder that has "
                f"one subfolder for each class, holding {_FORMATS.replace(' ', ', ')} files."
            )
        if empty := [name for name, count in counts.items() if not count]:
            warnings.warn(f"classes with no images in {self.root}: {empty!r:.300}", stacklevel=2)
        if loose := [e.name for e in entries if _is_image(e) and not e.is_dir()]:
            warnings.warn(f"images in no class folder are left out: {loose!r:.300}", stacklevel=2)

    @functools.cached_property
    def samples(self) -> list[tuple[str, int]]:
        """A list of `(path, label)`. As in torchvision, changing it changes the dataset.

        The list is made when you first use it. From then on, the dataset reads it in place of
        `paths` and `targets`. Prefer those two if you have millions of files, because each worker
        process gradually makes its own copy of a Python list.
        """
        return list(zip(self.paths, self.targets.tolist(), strict=True))

    @functools.cached_property
    def imgs(self) -> list[tuple[str, int]]:
        """torchvision's older name for `samples`."""
        return self.samples

    def __len__(self) -> int:
        return len(vars(self).get("samples", self.paths))

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        if "samples" in vars(self):
            path, label = self.samples[position(index, len(self.samples))]
        else:
            at = position(index, len(self.targets))
            path, label = self.paths[at], self.targets.item(at)
        image = self._image(path)
        return image, label if self.target_transform is None else self.target_transform(label)

    def _image(self, path: str) -> Any:
        transform, loader = self.transform, self.loader
        if transform is None:
            return np.array(read_rgb(path)) if loader is read_rgb else loader(path)
        return transform(path if loader is read_rgb and is_plain_crop(transform) else loader(path))

    def _traits(self) -> Traits:
        users_loader = None if self.loader is read_rgb else self.loader
        known = running([self.transform, self.target_transform, users_loader])
        # A loader may open files or connections and keep them, as any dataset of the user's may.
        return known._replace(inline_safe=users_loader is None or known.thread_safe)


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
