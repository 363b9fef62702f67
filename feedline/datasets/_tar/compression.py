"""Compressed shards, which can only be read from their start."""

from __future__ import annotations

import importlib
import os
import tempfile
import threading
import weakref
import zlib
from typing import Any

from feedline.datasets._storage import File
from feedline.datasets._storage.sequential import Forward
from feedline.datasets._tar.headers import BLOCK, ShardError, is_header

_MODULES = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_UNSUPPORTED = {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"PK\3\4": "zip"}
_STEP = 1 << 20


def detect(start: bytes, shard: str) -> str | None:
    """The module that decompresses a file with this first block, whatever the file's name."""
    if len(start) == BLOCK and is_header(start):
        return None
    for magic, name in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise ShardError(
                f"{shard} is a {name} file; shards are tar, or gzip, bzip2 or xz of it"
            )
    return next((module for magic, module in _MODULES.items() if start.startswith(magic)), None)


class Stream:
    """The archive inside a compressed file, at offsets that never go back."""

    def __init__(self, file: File, module: str) -> None:
        self._name = file.name
        library: Any = importlib.import_module(module)
        self._errors = (EOFError, OSError, zlib.error, getattr(library, "LZMAError", OSError))
        self._stream = library.open(Forward(file))
        self.at = 0
        self.context = ""  # for errors

    def read_at(self, offset: int, length: int) -> bytes:
        while self.at < offset and self.read(min(_STEP, offset - self.at)):
            pass
        return self.read(length)

    def read(self, length: int) -> bytes:
        try:
            data: bytes = self._stream.read(length)
        except self._errors as error:
            where = f"offset {self.at} of the archive{self.context}"
            raise ShardError(f"{self._name} can't be decompressed: {error} (at {where})") from None
        self.at += len(data)
        return data


class Spool:
    """A shard unpacked into a nameless temporary file, as far as it has been asked for."""

    def __init__(self, file: File, module: str) -> None:
        self._file, self._module = file, module
        self._stream: Stream | None = None
        self._unpacked = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._unpacked.close)
        self._lock = threading.Lock()
        self.size = 0

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            while self.size < offset + length:
                self._extend()
            self._unpacked.seek(offset)
            data = self._unpacked.read(length)
            while len(data) < length:  # one call gives 2 GB at most
                data += self._unpacked.read(length - len(data))
            return data

    def _extend(self) -> None:
        # A stream that has failed is not used again.
        stream, self._stream = self._stream or Stream(self._file, self._module), None
        if not (data := memoryview(stream.read_at(self.size, _STEP))):
            raise ShardError(f"{self._file.name} is truncated (at offset {self.size})")
        self._unpacked.seek(self.size, os.SEEK_SET)
        while data:
            written = self._unpacked.write(data)
            data, self.size = data[written:], self.size + written
        self._stream = stream
