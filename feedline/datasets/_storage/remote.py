"""Files in object storage or on the web."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from feedline.datasets._storage import braces, names
from feedline.datasets._storage.failures import PermanentError, is_transient
from feedline.datasets._storage.file import File
from feedline.datasets._storage.protocols import Http, store_for
from feedline.datasets._storage.store import Entry, Store
from feedline.datasets._storage.urls import Url

# What an attempt is allowed before it counts as stalled.
_SECONDS_TO_ANSWER, _SECONDS_TO_LIST = 60, 1200
_SLOWEST_BYTES_A_SECOND = 50_000
_SIGNING = re.compile(
    r"x-amz-|x-goog-|awsaccess|googleaccess|expires|sig|s[et]=|policy|token", re.I
)


class RemoteFile(File):
    remote = True

    def __init__(self, store: Store, entry: Entry, relative: str, query: str) -> None:
        assert entry.size is not None
        # Without a version, a cached index may be out of date. A random stamp never matches one.
        stamp = f"{entry.size}-{entry.version or os.urandom(8).hex()}"
        if chosen := [part for part in query.split("&") if part and not _SIGNING.match(part)]:
            stamp += "?" + hashlib.sha256(os.fsencode("&".join(chosen))).hexdigest()[:12]
        super().__init__(f"{store.protocol}://{entry.path}", entry.size, stamp, relative)
        self._store, self._entry, self._query = store, entry, query

    def read(self, offset: int, length: int) -> bytes:
        return self.request(offset, length).result()

    def with_suffix(self, suffix: str) -> File | None:
        store, path = self._store, posixpath.splitext(self._entry.path)[0] + suffix
        doing = f"open {store.protocol}://{path}"
        looking = store.submit(lambda system: store.stat(system, path), doing, _SECONDS_TO_ANSWER)
        try:
            entry = looking.result()
        except (FileNotFoundError, PermissionError):  # A store may not admit that it is missing.
            return None
        if entry.size is None:
            return None
        return RemoteFile(store, entry, posixpath.basename(path), self._query)

    def request(self, offset: int, length: int) -> Future[bytes]:
        self._check_range(offset, length)

        async def attempt(system: Any) -> bytes:
            if not length:  # which HTTP can't ask for
                return b""
            path, _, expected = self._entry
            data, version = await self._store.read(system, path, offset, offset + length)
            if version and expected and version != expected:
                raise PermanentError(str(self._changed()))
            if len(data) != length:
                raise OSError(f"the reply has {len(data)} bytes")
            return data

        doing = f"read {length} bytes at offset {offset} of {self.name}"
        seconds = _SECONDS_TO_ANSWER + length / _SLOWEST_BYTES_A_SECOND
        return self._store.submit(attempt, doing, seconds)


def search(
    url: Url, suffixes: tuple[str, ...], options: Mapping[str, Any]
) -> list[Future[list[File]]]:
    """Begin to look for the files, with a future for each name in the braces."""
    store = store_for(url, options)
    is_web = isinstance(store, Http)
    if is_web and (url.path.endswith("/") or "*" in url.path):
        raise ValueError(f"{url} can't be listed over HTTP: name the files, or use a brace range")

    seconds = _SECONDS_TO_ANSWER if is_web else _SECONDS_TO_LIST
    folder = ""
    # A folder with braces in its name has to be found before the braces are expanded.
    if not is_web and "{" in (above := url.path[: url.path.rfind("/") + 1]):
        looking = store.submit(
            lambda system: _literal(store, system, above), f"open {url}", seconds
        )
        folder = looking.result()

    def look_up(path: str) -> Future[list[File]]:
        async def attempt(system: Any) -> list[File]:
            start = folder
            if not is_web and "[" in path[len(folder) :]:
                start = await _literal(store, system, path) or folder
            fixed = start if url.path.startswith(start) else folder
            root = fixed + names.fixed_folder(url.path[len(fixed) :])
            glob = "" if is_web or not names.GLOB.search(path, len(start)) else path[len(start) :]
            if glob:
                entries = []
                for match in sorted(await store.glob(system, start, glob), key=lambda e: e.path):
                    if names.is_wanted_match(_below(root, match.path), path, suffixes):
                        entries += await _files(store, system, match, suffixes)
            else:
                found = await store.stat(system, path)
                if path == url.path:
                    root = path if found.size is None else path[: path.rfind("/") + 1]
                entries = await _files(store, system, found, suffixes)
            if not entries:
                name = f"{url.protocol}://{path}"
                raise FileNotFoundError(names.nothing_at(name, glob, suffixes))
            return [
                RemoteFile(store, entry, _below(root, entry.path), url.query)
                for entry in dict.fromkeys(entries)  # `**` matches a folder and what is in it
            ]

        return store.submit(attempt, f"open {url.protocol}://{path}", seconds)

    return [look_up(folder + rest) for rest in braces.expand(url.path[len(folder) :])]


async def _literal(store: Store, system: Any, pattern: str) -> str:
    """The longest start of the pattern that has brackets and exists just as it is written."""
    for start in names.folders_with_brackets(pattern):
        try:
            await store.stat(system, start.rstrip("/"))
            return start
        except Exception as error:
            if is_transient(error):  # Otherwise the name is missing, forbidden or not a valid one.
                raise
    return ""


async def _files(store: Store, system: Any, top: Entry, suffixes: tuple[str, ...]) -> list[Entry]:
    """The files at `top`, sorted as they would be on a disk, so that a checkpoint fits both."""
    if top.size is not None:
        return [top]
    wanted = [
        entry
        for entry in await store.entries(system, "find", top.path)
        if entry.size is not None
        and names.has_suffix(entry.path, suffixes)
        and not any(
            names.is_hidden(part, suffixes) for part in _below(top.path, entry.path).split("/")
        )
    ]
    return sorted(wanted, key=lambda entry: entry.path.split("/"))


def _below(folder: str, path: str) -> str:
    return path.lstrip("/").removeprefix(folder.strip("/")).lstrip("/")
