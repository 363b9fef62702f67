"""An fsspec file system, with a client for each process and bounded retries."""

from __future__ import annotations

import asyncio
import os
import random
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from feedline._system.checks import require
from feedline.datasets._storage import descriptors, failures, names
from feedline.datasets._storage.urls import Url

T = TypeVar("T")

MOST_REQUESTS = 64  # at once, to one store, from one process
_FIRST_PAUSE = 0.1  # seconds, doubling with each attempt
_jitter = random.SystemRandom()  # The global generator's draws belong to the batch.


class Entry(NamedTuple):
    path: str
    size: int | None  # None for a folder
    version: str = ""  # empty if the store tells none


class _Client(NamedTuple):
    system: Any
    loop: asyncio.AbstractEventLoop
    request_limit: asyncio.Semaphore


# By process id. A child never drops its parent's: that would close the parent's connections.
_clients: dict[tuple[int, str], _Client] = {}
_locks: dict[int, threading.Lock] = {}


class Store:
    """A store holds only settings, so it pickles. Its coroutines run on fsspec's event loop."""

    attempts = 8

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        self.protocol, self._options = url.protocol, self._settings(url, dict(options))
        self._private = [url.login, url.query, options]
        tokenize = require("fsspec.utils", "http").tokenize
        self._key: str = tokenize(self.protocol, self._options)

    def submit(
        self, action: Callable[[Any], Awaitable[T]], doing: str, seconds: float
    ) -> Future[T]:
        """Begin `action(file system)`, allowing each attempt at it this long."""
        client = self._client(doing)
        retried = self._retry(client, action, doing, seconds)
        return asyncio.run_coroutine_threadsafe(retried, client.loop)

    async def stat(self, system: Any, path: str) -> Entry:
        system.invalidate_cache()
        return self._entry(await _call(system, "info", path))

    async def glob(self, system: Any, folder: str, pattern: str) -> list[Entry]:
        """What matches `pattern` under `folder`, whose own name is no pattern."""
        if not names.GLOB.search(folder):
            return await self.entries(system, "glob", folder + pattern)
        # Given an escaped name, fsspec would list all that lies beside the folder too.
        from fsspec.utils import glob_translate

        fixed = names.fixed_folder(pattern)
        folder, pattern = folder + fixed, pattern[len(fixed) :]
        depth = None if "**" in pattern else pattern.rstrip("/").count("/") + 1
        wanted = re.compile(glob_translate(pattern))
        found = []
        for entry in await self.entries(system, "find", folder, maxdepth=depth, withdirs=True):
            below = entry.path.strip("/")[len(folder.lstrip("/")) :]
            if wanted.match(below + "/" if entry.size is None and pattern[-1] == "/" else below):
                found.append(entry)
        return found

    async def read(self, system: Any, path: str, start: int, end: int) -> tuple[bytes, str]:
        """The bytes, and the version that they came from if the store tells it."""
        return await _call(system, "cat_file", path, start=start, end=end), ""

    async def entries(self, system: Any, method: str, path: str, **options: Any) -> list[Entry]:
        """What the file system's `find` or `glob` method lists, without its cache."""
        system.invalidate_cache()
        found = await _call(system, method, path, detail=True, **options)
        return [self._entry(info) for info in found.values()]

    def _settings(self, url: Url, options: dict[str, Any]) -> dict[str, Any]:
        if url.login or url.query:
            raise ValueError(f"{url} has a login or a query: put those in storage_options")
        return options

    def _connect(self, **options: Any) -> Any:
        import fsspec

        return fsspec.filesystem(self.protocol, **options)

    def _entry(self, info: Mapping[str, Any]) -> Entry:
        marks = ("generation", "ETag", "etag", "blob_id", "mtime", "last_modified", "created")
        version = next((str(info[mark]) for mark in marks if info.get(mark)), "")
        is_folder = info["type"] == "directory" or info["name"].endswith("/")
        path = info["name"].removeprefix(f"{self.protocol}://")
        return Entry(path, None if is_folder else info["size"], version.strip('"'))

    def _client(self, doing: str) -> _Client:
        pid = os.getpid()
        with _locks.setdefault(pid, threading.Lock()):
            try:
                if (pid, self._key) not in _clients:
                    _clients[pid, self._key] = descriptors.with_descriptor(self._new_client, doing)
                return _clients[pid, self._key]
            except Exception as error:
                failure = failures.reported(error, doing, 1, self._private)
        raise failure  # out here, so that the original is not even its context

    def _new_client(self) -> _Client:
        loop = _event_loop()
        system = self._connect(**{**self._options, "skip_instance_cache": True})
        requests = min(MOST_REQUESTS, descriptors.share(descriptors.CONNECTIONS))
        return _Client(system, loop, asyncio.Semaphore(requests))

    async def _retry(
        self, client: _Client, action: Callable[[Any], Awaitable[T]], doing: str, seconds: float
    ) -> T:
        for attempt in range(1, self.attempts + 1):
            try:
                async with client.request_limit:
                    return await asyncio.wait_for(action(client.system), seconds)
            except Exception as error:
                failure = failures.reported(error, doing, attempt, self._private)
                if descriptors.is_shortage(failure):
                    descriptors.close_unused()
                if attempt == self.attempts or not failures.is_transient(error):
                    break
            await asyncio.sleep(_FIRST_PAUSE * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1.5))
        raise failure


def _event_loop() -> asyncio.AbstractEventLoop:
    import fsspec.asyn

    # Before 2025.3.2, fsspec gives a forked child its parent's loop, which no thread runs there.
    thread = fsspec.asyn.iothread[0]
    if thread is not None and not thread.is_alive():
        fsspec.asyn.reset_lock()  # This forgets the loop too.
    loop: asyncio.AbstractEventLoop = fsspec.asyn.get_loop()
    return loop


async def _call(system: Any, method: str, path: str, **options: Any) -> Any:
    if system.async_impl:
        return await getattr(system, f"_{method}")(path, **options)
    return await asyncio.to_thread(getattr(system, method), path, **options)
