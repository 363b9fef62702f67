"""Keeps each data file's index in the user's cache folder, since the data's may be read-only."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from feedline.datasets._storage import descriptors
from feedline.datasets._storage.file import File

T = TypeVar("T")


def folder() -> Path:
    if own := os.environ.get("FEEDLINE_CACHE"):
        return Path(os.path.expanduser(own))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "feedline")


def cached(
    file: File,
    subfolder: str,
    scan: Callable[[File], T],
    dump: Callable[[T, str], bytes],
    load: Callable[[bytes, str], T],
    suffix: str = "",
) -> T:
    """The file's index from the cache, or else from `scan`.

    `dump` and `load` are given a stamp, which names this version of the file. `load` raises
    ValueError for an index that is damaged, or that was dumped with another stamp.
    """
    # Two URLs may differ only in a query, which the name leaves out and the stamp reflects.
    name = (file.name + file.stamp.partition("?")[2]).encode("utf-8", "surrogateescape")
    path = folder() / subfolder / (hashlib.sha256(name).hexdigest()[:32] + suffix)
    # Tools preserve a file's modification time, but none can preserve this one.
    stamp = file.stamp if file.remote else f"{file.stamp}-{os.stat(file.name).st_ctime_ns}"
    with suppress(OSError, ValueError):
        return load(descriptors.with_descriptor(path.read_bytes, f"read {path}"), stamp)
    index = scan(file)
    try:
        write_whole(path, dump(index, stamp))
    except OSError as error:
        if descriptors.is_shortage(error):
            raise
        warnings.warn(
            f"Can't cache indexes in {path.parent} ({error.strerror}), so every run will scan "
            "the files. Set FEEDLINE_CACHE to another folder.",
            stacklevel=1,
        )
    return index


def index_each(index: Callable[[int], T], count: int, pool: Executor) -> list[T]:
    """Call `index` with the number of each of `count` files, and return the results in order."""
    # Ranks that start at once begin at different files, and find the rest cached.
    first = int.from_bytes(os.urandom(4), "big") % count
    results = list(pool.map(index, [*range(first, count), *range(first)]))
    return results[count - first :] + results[: count - first]


def write_whole(path: Path, data: bytes) -> None:
    """Others, such as ranks that start at once, see all of the file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        descriptors.with_descriptor(lambda: draft.write_bytes(data), f"write {path}")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
