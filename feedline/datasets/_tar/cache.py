"""Keeps each shard's index in the user's cache folder, since the data's may be read-only.

A file is the line `_VERSION`, then zlib data, whose checksum shows damage: a line of JSON, the
index's five arrays as little-endian int64, and its keys.
"""

from __future__ import annotations

import hashlib
import json
import os
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from feedline.datasets._storage import File
from feedline.datasets._tar.index import ShardIndex, raw, scan

_VERSION = b"feedline tar index 1\n"
_MOST_BYTES_PER_SHARD_BYTE = 1000  # An index that unpacks to more is no index of this shard.


def folder() -> Path:
    if own := os.environ.get("FEEDLINE_CACHE"):
        return Path(os.path.expanduser(own), "tar")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "feedline/tar")


def index_of(file: File) -> ShardIndex:
    """From the cache, or else from the shard's headers."""
    # Two URLs may differ only in a query, which the name leaves out and the stamp reflects.
    name = file.name + file.stamp.partition("?")[2]
    path = folder() / hashlib.sha256(raw(name)).hexdigest()[:32]
    # Tools preserve a file's modification time, but none can preserve this one.
    stamp = file.stamp if file.remote else f"{file.stamp}-{os.stat(file.name).st_ctime_ns}"
    with suppress(OSError, ValueError):
        return loads(path.read_bytes(), stamp, file.size)
    index = scan(file)
    try:
        write_whole(path, dumps(index, stamp))
    except OSError as error:
        warnings.warn(
            f"Can't cache tar indexes in {path.parent} ({error.strerror}), so every run will scan "
            "the shards. Set FEEDLINE_CACHE to another folder.",
            stacklevel=1,
        )
    return index


def write_whole(path: Path, data: bytes) -> None:
    """Others, such as ranks that start at once, see all of the file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def dumps(index: ShardIndex, stamp: str) -> bytes:
    head = [stamp, index.compression, index.extensions, len(index.counts), len(index.kinds)]
    arrays = [index.key_sizes, index.counts, index.kinds, index.offsets, index.sizes]
    numbers = np.concatenate(arrays).astype("<i8").tobytes()
    return _VERSION + zlib.compress(json.dumps(head).encode() + b"\n" + numbers + index.keys, 1)


def loads(data: bytes, stamp: str, shard_size: int) -> ShardIndex:
    """Raises ValueError unless this is a whole index, in this format, of that version."""
    if not data.startswith(_VERSION):
        raise ValueError("another format")
    inflater = zlib.decompressobj()
    try:
        body = inflater.decompress(data[len(_VERSION) :], _MOST_BYTES_PER_SHARD_BYTE * shard_size)
        line, _, rest = body.partition(b"\n")
        made_for, module, extensions, samples, members = json.loads(line)
        numbers = np.frombuffer(rest, "<i8", 2 * samples + 3 * members).astype(np.int64)
    except (zlib.error, TypeError, OverflowError) as error:
        raise ValueError("damaged") from error
    if not inflater.eof or made_for != stamp or module not in (None, "gzip", "bz2", "lzma"):
        raise ValueError("damaged or stale")
    arrays = np.split(numbers, np.cumsum([samples, samples, members, members]))
    return ShardIndex(module, extensions, rest[numbers.nbytes :], *arrays)
