"""Makes a dataset of the data files that the command line names."""

from __future__ import annotations

import argparse
import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline import datasets
from feedline._cli.errors import CommandError
from feedline._system.checks import require
from feedline.datasets._json_lines import dataset as json_lines
from feedline.datasets._storage import File, find, redact
from feedline.datasets._tar import catalogue
from feedline.datasets._tokens import dataset as tokens

KINDS = "images, tar shards, Parquet, JSON Lines or token files"
_IMAGES_IN_SHARDS = ("jpg", "jpeg", "png", "webp")


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    open: Callable[[list[str], argparse.Namespace], Any]
    collate: Callable[[list[Any]], Any] | None = None


def _tar(paths: list[str], options: argparse.Namespace) -> Any:
    decoder = partial(_decode_square, size=options.image_size)
    return datasets.TarDataset(paths, decode=dict.fromkeys(_IMAGES_IN_SHARDS, decoder))


def _parquet(paths: list[str], options: argparse.Namespace) -> Any:
    return datasets.ParquetDataset(paths, mask_nulls=True)  # Nulls would otherwise be an error.


def _tokens(paths: list[str], options: argparse.Namespace) -> Any:
    return datasets.TokenDataset(paths, options.seq_len, dtype=options.dtype)


_JSON_LINES = Format(
    "JSON Lines", json_lines.SUFFIXES, lambda paths, _: datasets.JsonLinesDataset(paths), list
)
_TOKENS = Format("token files", tokens.SUFFIXES, _tokens)
# The samples of tar shards and JSON Lines may differ in their fields, so their batches are lists.
_FORMATS = (
    Format("tar shards", catalogue.SUFFIXES, _tar, list),
    Format("Parquet", (".parquet", ".parq", ".pq"), _parquet),
    _JSON_LINES,
    _TOKENS,
)


def dataset(paths: list[str], options: argparse.Namespace) -> tuple[Any, Any]:
    """The dataset, and the `collate_fn` that its samples need, if any."""
    try:
        if len(paths) == 1 and os.path.isdir(paths[0]) and options.dtype is None:
            try:
                squares = partial(_square, size=options.image_size)
                return datasets.ImageFolder(paths[0], transform=squares), None
            except (FileNotFoundError, ModuleNotFoundError) as no_images:
                if not _formats_of(find(paths)):
                    raise CommandError(
                        f"There are no {KINDS} in {paths[0]}. "
                        f"Reading it as an ImageFolder failed: {no_images}"
                    ) from None
        found = _TOKENS if options.dtype else _format_of(paths)
        return found.open(paths, options), found.collate
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise CommandError(str(error).replace("dtype=", "--dtype")) from None


def _format_of(paths: list[str]) -> Format:
    shown = redact(paths[0]) + " and the other paths" * (len(paths) > 1)
    files = find(paths)
    formats = _formats_of(files)
    if len(formats) > 1:
        names = " and ".join(each.name for each in formats)
        raise CommandError(
            f"There are {names} at {shown}. Name files of only one kind, for example with a glob."
        )
    if not formats and all(file.name.lower().endswith(".json") for file in files):
        return _JSON_LINES
    if not formats:
        raise CommandError(
            f"There are no {KINDS} at {shown}, judging by the endings of the files' names. "
            "To read the files as tokens, pass --dtype."
        )
    return formats[0]


def _formats_of(files: list[File]) -> list[Format]:
    names = [file.name.lower() for file in files]
    return [each for each in _FORMATS if any(name.endswith(each.suffixes) for name in names)]


def _decode_square(data: bytes, size: int) -> Any:
    return _square(require("PIL.Image", "images").open(io.BytesIO(data)).convert("RGB"), size)


def _square(image: Any, size: int) -> Any:
    """Images differ in size, and only equal ones can be batched."""
    from PIL import Image, ImageOps

    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))
