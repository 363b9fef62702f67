"""Matches glob patterns on a disk.

The `glob` module takes a folder that it fails to list for an empty one. A shortage of descriptors
would then leave out files without a word.
"""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterator, Sequence

from feedline.datasets._storage import descriptors, names


def matches(folder: str, pattern: str) -> list[str]:
    """The sorted paths that match `pattern` under `folder`, whose own name is no pattern."""
    return sorted(_matches(folder, pattern.replace(os.sep, "/").split("/")))


def listing(folder: str) -> list[str]:
    return descriptors.with_descriptor(lambda: os.listdir(folder or "."), f"list {folder or '.'}")


def _matches(path: str, parts: Sequence[str]) -> Iterator[str]:
    if not parts:
        if os.path.lexists(path):
            yield path
    elif not names.GLOB.search(parts[0]):
        yield from _matches(os.path.join(path, parts[0]), parts[1:])
    elif parts[0] != "**":
        for name in _matching_names(path, parts[0]):
            yield from _matches(os.path.join(path, name), parts[1:])
    else:
        yield from _matches(os.path.join(path, ""), parts[1:])
        for below in _descendants(path):
            if len(parts) == 1 or os.path.isdir(below):
                yield from _matches(below, parts[1:])


def _descendants(folder: str) -> Iterator[str]:
    for name in _matching_names(folder, "*"):
        yield (path := os.path.join(folder, name))
        if os.path.isdir(path):
            yield from _descendants(path)


def _matching_names(folder: str, pattern: str) -> list[str]:
    try:
        found = listing(folder)
    except PermissionError:  # A wildcard may meet a folder such as `lost+found`.
        return []
    except OSError:
        if os.path.isdir(folder or "."):
            raise
        return []
    return [name for name in fnmatch.filter(found, pattern) if name[0] != "." or pattern[0] == "."]
