"""The format in which the index cache holds a file's lines.

A cache file has a line that names its format and version, and a line of JSON. Then come the numbers
of the blank lines as little-endian int64, the sizes of all lines as little-endian uint32, and a
CRC-32 of everything before it. Compressing the numbers would take longer than scanning the file.
"""

from __future__ import annotations

import json
import zlib

import numpy as np

from feedline.datasets._json_lines.scan import FileIndex, scan
from feedline.datasets._storage import File
from feedline.datasets._storage.index_cache import cached

_VERSION = b"feedline json lines index 1\n"


def index_of(file: File) -> FileIndex:
    return cached(file, "jsonl", scan, dumps, loads)


def dumps(index: FileIndex, stamp: str) -> bytes:
    head = [stamp, index.compression, index.opening.hex(), len(index.blanks), len(index.sizes)]
    blanks, sizes = index.blanks.astype("<i8", copy=False), index.sizes.astype("<u4", copy=False)
    parts = _VERSION, json.dumps(head).encode() + b"\n", blanks.data, sizes.data
    return b"".join([*parts, _checksum(*parts)])


def loads(data: bytes, stamp: str) -> FileIndex:
    """Raises ValueError unless this is a whole index, in this format, of that version."""
    if not (data.startswith(_VERSION) and data.endswith(_checksum(memoryview(data)[:-4]))):
        raise ValueError("damaged, or in another format")
    start = data.index(b"\n", len(_VERSION)) + 1
    made_for, module, opening, blank_count, line_count = json.loads(data[len(_VERSION) : start])
    if made_for != stamp:
        raise ValueError("stale")
    blanks = np.frombuffer(data, "<i8", blank_count, start)
    sizes = np.frombuffer(data, "<u4", line_count, start + blanks.nbytes)
    return FileIndex(module, bytes.fromhex(opening), sizes, blanks)


def _checksum(*parts: bytes | memoryview) -> bytes:
    running = 0
    for part in parts:
        running = zlib.crc32(part, running)
    return running.to_bytes(4, "little")
