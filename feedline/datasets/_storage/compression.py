"""Compressed files, which can only be read from their start."""

from __future__ import annotations

import importlib
import sys
import zlib
from typing import Any

from feedline.datasets._storage import descriptors
from feedline.datasets._storage.file import File
from feedline.datasets._storage.sequential import SequentialReader

_MAGIC = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma", b"\x28\xb5\x2f\xfd": "zstd"}
# A zstd file may start with any of sixteen kinds of skippable frame, as pzstd's files do.
_MAGIC |= {(0x184D2A50 + kind).to_bytes(4, "little"): "zstd" for kind in range(16)}
MODULES = tuple(dict.fromkeys(_MAGIC.values()))
_UNSUPPORTED = {b"\x04\x22\x4d\x18": "lz4", b"PK\3\4": "zip"}
_STEP = 1 << 20


class DecompressionError(OSError):
    """A compressed file is damaged, or is of a kind that can't be read."""


def detect(start: bytes, name: str) -> str | None:
    """The module that decompresses a file with these first bytes, whatever the file's name."""
    for magic, kind in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise DecompressionError(
                f"{name} is a {kind} file. Unpack it, or compress it with gzip, bzip2, xz or zstd."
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
    """Reads what a compressed file unpacks to. Each offset must be past the last read."""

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
            raise DecompressionError(
                f"{self._name} can't be decompressed: {error} (at offset {self.at} of the unpacked "
                f"data{self.context})"
            ) from None
        self.at += len(data)
        return data
