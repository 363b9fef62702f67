"""Turns what the user wrote as `paths` into files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from feedline.datasets._storage import braces, globs, names, urls
from feedline.datasets._storage.file import File
from feedline.datasets._storage.local import LocalFile

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find(
    paths: Paths,
    suffixes: tuple[str, ...] = (),
    storage_options: Mapping[str, Any] | None = None,
    argument: str = "paths",
) -> list[File]:
    """The files that a path, folder, glob, brace range or URL names, or a list of those.

    Lists and braces keep their order; folders and globs are sorted. Folders are searched at any
    depth, for visible files with one of the lower-case `suffixes` if there are any. Whatever
    names no file is a FileNotFoundError.
    """
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    found: list[File | Future[list[File]]] = []  # Stores are asked about all names at once.
    try:
        for pattern in _patterns(paths, argument):
            url = urls.parse(pattern, argument)
            if url is None or url.protocol == "file":
                found += _on_disk(url.path if url else pattern, suffixes)
            else:
                from feedline.datasets._storage import remote

                found += remote.search(url, suffixes, storage_options or {})
        return [f for item in found for f in ([item] if isinstance(item, File) else item.result())]
    finally:
        for item in found:
            if isinstance(item, Future):
                item.cancel()


def _patterns(paths: Any, argument: str) -> list[str]:
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    given = [paths] if single else list(paths)
    if isinstance(paths, set | frozenset):
        given.sort(key=str)  # a set's order differs between ranks
    for path in given:
        if not isinstance(path, str | bytes | os.PathLike):
            raise TypeError(
                f"{argument} must be a path or a list of paths, not {type(path).__name__}"
            )
    patterns = [os.fsdecode(path) for path in given]
    if not (patterns and all(patterns)):
        problem = "holds an empty string" if any(patterns) else "is empty"
        raise ValueError(f"{argument} {problem}")
    return patterns


def _on_disk(pattern: str, suffixes: tuple[str, ...]) -> Iterator[File]:
    pattern = os.path.expanduser(pattern)
    literal = os.path.exists(pattern)  # whatever brackets and braces its name has
    folder, rest = (pattern, "") if literal else _split(pattern)
    root = os.path.abspath(folder + names.fixed_folder(rest))
    for choice in braces.expand(rest):
        name, glob = folder + choice, ""
        if os.path.exists(name) or not names.GLOB.search(choice):
            found = [name]
        else:
            start, glob = _split(name)  # Braces may have led to more folders with brackets.
            found = [
                match
                for match in globs.matches(start, glob)
                if names.is_wanted_match(os.path.relpath(match, root), name, suffixes)
            ]
        paths = dict.fromkeys(  # `**` matches a folder, and also what is in it
            path for match in found for path in _files(os.path.abspath(match), suffixes, ())
        )
        if not paths:
            raise FileNotFoundError(names.nothing_at(name, glob, suffixes))
        for path in paths:
            relative = os.path.relpath(path, root)
            yield LocalFile(path, None if relative == "." else relative.replace(os.sep, "/"))


def _split(pattern: str) -> tuple[str, str]:
    """The leading folders that are taken as they are written, and the rest of the pattern."""
    slashed = pattern.replace(os.sep, "/")
    folder = next(filter(os.path.isdir, names.folders_with_brackets(slashed)), "")
    end = len(folder) + len(names.fixed_folder(slashed[len(folder) :]))
    return pattern[:end], pattern[end:]


def _files(path: str, suffixes: tuple[str, ...], above: tuple[str, ...]) -> Iterator[str]:
    """Follows links, except back to a folder that it is already in."""
    if not os.path.isdir(path):
        if not above or names.has_suffix(path, suffixes):
            yield path
    elif (real := os.path.realpath(path)) not in above:
        for name in sorted(globs.listing(path)):
            if not names.is_hidden(name, suffixes):
                yield from _files(os.path.join(path, name), suffixes, (*above, real))
