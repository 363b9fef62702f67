"""S3, GCS and HTTP. Their reads go below `cat_file`, which doesn't say what version it read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from feedline._system.checks import require
from feedline.datasets._storage.failures import BadStatus, PermanentError
from feedline.datasets._storage.store import MOST_REQUESTS, Entry, Store
from feedline.datasets._storage.urls import Url

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
_AS_WRITTEN = "%/:=&?~+!$,;'@()*[]"  # A signature covers the URL's exact spelling.


def store_for(url: Url, options: Mapping[str, Any]) -> Store:
    kinds = {"s3": S3, "s3a": S3, "gs": Gcs, "gcs": Gcs, "http": Http, "https": Http}
    return kinds.get(url.protocol, Store)(url, options)


def _byte_range(start: int, end: int) -> str:
    return f"bytes={start}-{end - 1}"


class S3(Store):
    def _settings(self, url: Url, options: dict[str, Any]) -> dict[str, Any]:
        require("s3fs", "s3")
        if url.login:
            key, _, secret = url.login.partition(":")
            options |= {"key": unquote(key), "secret": unquote(secret)}
        # Retries are ours alone: s3fs's and botocore's would multiply them.
        ours = {"max_pool_connections": MOST_REQUESTS, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = ours | (options.get("config_kwargs") or {})
        return super()._settings(url._replace(login=""), options)

    def _connect(self, **options: Any) -> Any:
        system = require("s3fs", "s3").S3FileSystem(**options)
        system.retries = 1
        return system

    async def read(self, system: Any, path: str, start: int, end: int) -> tuple[bytes, str]:
        bucket, key, _ = system.split_path(path)
        where = {"Bucket": bucket, "Key": key, "Range": _byte_range(start, end)}
        reply = await system._call_s3("get_object", **where, **system.req_kw)
        try:
            return await reply["Body"].read(), reply.get("ETag", "").strip('"')
        finally:
            reply["Body"].close()


class Gcs(Store):
    attempts = 2  # gcsfs makes six of its own for each, and can't be told otherwise

    def _settings(self, url: Url, options: dict[str, Any]) -> dict[str, Any]:
        require("gcsfs", "gcs")
        return super()._settings(url, options)

    def _connect(self, **options: Any) -> Any:
        # The package's default class adds gRPC, which doesn't survive a fork.
        return require("gcsfs.core", "gcs").GCSFileSystem(**options)

    async def read(self, system: Any, path: str, start: int, end: int) -> tuple[bytes, str]:
        wanted = {"Range": _byte_range(start, end)}
        headers, data = await system._call("GET", system.url(path), headers=wanted)
        return data, headers.get("x-goog-generation", "")


class Http(Store):
    """Asks only by GET, since a presigned URL allows no other method."""

    def _settings(self, url: Url, options: dict[str, Any]) -> dict[str, Any]:
        require("aiohttp", "http")
        login = ":".join(quote(unquote(part), safe="") for part in url.login.split(":", 1))
        self._before = f"{url.protocol}://{login}@" if login else f"{url.protocol}://"
        self._after = f"?{url.query}" if url.query else ""
        return {"encoded": True, **options}

    async def stat(self, system: Any, path: str) -> Entry:
        async with await self._get(system, path, 0, 1) as reply:
            part = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if reply.status not in (200, 206, 416):  # An empty file has no first byte.
                raise BadStatus(reply.status)
            if reply.status == 206 and part:
                await reply.read()  # which frees the connection for another request
                return Entry(path, int(part[2]), self._version(reply))
            if reply.status == 416 or reply.content_length == 0:
                return Entry(path, 0)
            raise self._no_ranges(path)

    async def read(self, system: Any, path: str, start: int, end: int) -> tuple[bytes, str]:
        async with await self._get(system, path, start, end) as reply:
            part = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if reply.status not in (200, 206):
                raise BadStatus(reply.status)
            is_whole = reply.status == 200 and (start, end) == (0, reply.content_length)
            if not (is_whole or (part and part[1] == str(start))):
                raise self._no_ranges(path)
            return await reply.read(), self._version(reply)

    async def _get(self, system: Any, path: str, start: int, end: int) -> Any:
        import aiohttp

        address = self._before + quote(path + self._after, safe=_AS_WRITTEN)
        options = {"timeout": aiohttp.ClientTimeout(sock_connect=10, sock_read=30), **system.kwargs}
        ours = {"Range": _byte_range(start, end), "Accept-Encoding": "identity"}
        options |= {"headers": {**options.get("headers", {}), **ours}, "auto_decompress": False}
        return (await system.set_session()).get(system.encode_url(address), **options)

    def _version(self, reply: Any) -> str:
        return str(reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")).strip('"')

    def _no_ranges(self, path: str) -> PermanentError:
        return PermanentError(
            f"the server ignores range requests for {self.protocol}://{path}: download the file, "
            "or serve it from elsewhere"
        )
