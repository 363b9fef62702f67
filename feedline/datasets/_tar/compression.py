"""Compressed shards, which can only be read from their start."""

from __future__ import annotations

import importlib
import sys
import tempfile
import threading
import weakref
import zlib
from typing import IO, Any

from feedline.datasets._storage import File, descriptors
from feedline.datasets._storage.sequential import SequentialReader
from feedline.datasets._tar.headers import BLOCK, ShardError, is_header

_MAGIC = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma", b"\x28\xb5\x2f\xfd": "zstd"}
# A zstd file may start with any of sixteen kinds of skippable frame, as pzstd's files do.
_MAGIC |= {(0x184D2A50 + kind).to_bytes(4, "little"): "zstd" for kind in range(16)}
MODULES = tuple(dict.fromkeys(_MAGIC.values()))
_UNSUPPORTED = {b"\x04\x22\x4d\x18": "lz4", b"PK\3\4": "zip"}
_STEP = 1 << 20


def detect(start: bytes, shard: str) -> str | None:
    """The module that decompresses a file with this first block, whatever the file's name."""
    if len(start) == BLOCK and is_header(start):
        return None
    for magic, name in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise ShardError(
                f"{shard} is a {name} file; shards are tar, or gzip, bzip2, xz or zstd of it"
            )
    return next((module for magic, module in _MAGIC.items() if start.startswith(magic)), None)


def _open(
    source: SequentialReader, module: str, name: str
) -> tuple[Any, tuple[type[Exception], ...]]:
    """A file object that decompresses `source`, and the errors that it raises for bad data."""
    if module != "zstd":
        library: Any = importlib.import_module(module)
        errors = EOFError, OSError, zlib.error, getattr(library, "LZMAError", OSError)
        return library.open(source), errors
    zstd = _zstd(name)
    # The library's default refuses the windows of over 128 MiB that `zstd --long` can write.
    window = zstd.DecompressionParameter.window_log_max
    stream = zstd.open(source, options={window: window.bounds()[1]})
    return stream, (EOFError, OSError, zstd.ZstdError)


def _zstd(name: str) -> Any:
    if sys.version_info >= (3, 14):
        module, remedy = "compression.zstd", "Use a Python that was built with zstd."
    else:
        module, remedy = "backports.zstd", "Run `pip install backports.zstd`."
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name} is a zstd file, and reading it needs {module}. {remedy}", name=error.name
        ) from None


class Stream:
    """Reads the archive inside a compressed file. Each offset must be past the last read."""

    def __init__(self, file: File, module: str) -> None:
        self._name = file.name
        self._stream, self._errors = descriptors.with_descriptor(  # An import opens files.
            lambda: _open(SequentialReader(file), module, file.name), f"decompress {file.name}"
        )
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
            if descriptors.is_shortage(error):
                raise
            where = f"offset {self.at} of the archive{self.context}"
            raise ShardError(f"{self._name} can't be decompressed: {error} (at {where})") from None
        self.at += len(data)
        return data


class Spool:
    """A shard unpacked into a nameless temporary file, as far as it has been asked for."""

    def __init__(self, file: File, module: str) -> None:
        self._file, self._module = file, module
        self._stream: Stream | None = None
        self._unpacked = descriptors.with_descriptor(_temporary_file, f"unpack {file.name}")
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
        self._unpacked.seek(self.size)
        while data:
            written = self._unpacked.write(data)
            data, self.size = data[written:], self.size + written
        self._stream = stream


def _temporary_file() -> IO[bytes]:
    descriptors.check_one_is_free()  # tempfile would say that there is no temporary folder.
    return tempfile.TemporaryFile(buffering=0)
