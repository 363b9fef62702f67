"""Keeps each shard's index in the user's cache folder, since the data's may be read-only.

A file is a line that names its format and version, and then zlib data, whose checksum shows damage.

- An index holds a line of JSON, its five arrays as little-endian int64, and its keys. It includes
  the samples in hidden folders, which `index.visible` leaves out.
- A listing holds every member's name and place, as JSON. It serves datasets with a `key=`
  function, whose results are never cached.
"""

from __future__ import annotations

import hashlib
import json
import os
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from feedline.datasets._storage import File, descriptors
from feedline.datasets._tar.compression import MODULES
from feedline.datasets._tar.headers import Member
from feedline.datasets._tar.index import ShardIndex, scan
from feedline.datasets._tar.members import Listing, list_members
from feedline.datasets._tar.names import raw, text

T = TypeVar("T")

_VERSION = b"feedline tar index 1\n"
_LISTING_VERSION = b"feedline tar listing 1\n"
_MOST_BYTES_PER_SHARD_BYTE = 1000  # An index that unpacks to more is no index of this shard.


def folder() -> Path:
    if own := os.environ.get("FEEDLINE_CACHE"):
        return Path(os.path.expanduser(own), "tar")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "feedline/tar")


def index_of(file: File) -> ShardIndex:
    return _cached(file, "", scan, dumps, loads)


def listing_of(file: File) -> Listing:
    return _cached(file, ".listing", list_members, dump_listing, load_listing)


def _cached(
    file: File,
    suffix: str,
    make: Callable[[File], T],
    dump: Callable[[T, str], bytes],
    load: Callable[[bytes, str, int], T],
) -> T:
    """From the cache, or else from the shard's headers."""
    # Two URLs may differ only in a query, which the name leaves out and the stamp reflects.
    name = file.name + file.stamp.partition("?")[2]
    path = folder() / (hashlib.sha256(raw(name)).hexdigest()[:32] + suffix)
    # Tools preserve a file's modification time, but none can preserve this one.
    stamp = file.stamp if file.remote else f"{file.stamp}-{os.stat(file.name).st_ctime_ns}"
    with suppress(OSError, ValueError):
        return load(descriptors.with_descriptor(path.read_bytes, f"read {path}"), stamp, file.size)
    made = make(file)
    try:
        write_whole(path, dump(made, stamp))
    except OSError as error:
        if descriptors.is_shortage(error):
            raise
        warnings.warn(
            f"Can't cache tar indexes in {path.parent} ({error.strerror}), so every run will scan "
            "the shards. Set FEEDLINE_CACHE to another folder.",
            stacklevel=1,
        )
    return made


def write_whole(path: Path, data: bytes) -> None:
    """Others, such as ranks that start at once, see all of the file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        descriptors.with_descriptor(lambda: draft.write_bytes(data), f"write {path}")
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
    line, _, rest = _inflated(data, _VERSION, shard_size).partition(b"\n")
    try:
        made_for, module, extensions, samples, members = json.loads(line)
        numbers = np.frombuffer(rest, "<i8", 2 * samples + 3 * members).astype(np.int64)
    except (TypeError, OverflowError) as error:
        raise ValueError("damaged") from error
    if made_for != stamp or module not in (None, *MODULES):
        raise ValueError("damaged or stale")
    arrays = np.split(numbers, np.cumsum([samples, samples, members, members]))
    return ShardIndex(module, extensions, rest[numbers.nbytes :], *arrays)


def dump_listing(listing: Listing, stamp: str) -> bytes:
    rows = [
        [text(name), offset, size, None if link is None else text(link)]
        for name, offset, size, link in listing.members
    ]
    body = json.dumps([stamp, listing.compression, rows]).encode()
    return _LISTING_VERSION + zlib.compress(body, 1)


def load_listing(data: bytes, stamp: str, shard_size: int) -> Listing:
    """Raises ValueError as `loads` does."""
    try:
        made_for, module, rows = json.loads(_inflated(data, _LISTING_VERSION, shard_size))
        members = [
            Member(raw(name), offset, size, None if link is None else raw(link))
            for name, offset, size, link in rows
        ]
    except (TypeError, AttributeError) as error:
        raise ValueError("damaged") from error
    if made_for != stamp or module not in (None, *MODULES):
        raise ValueError("damaged or stale")
    return Listing(module, members)


def _inflated(data: bytes, version: bytes, shard_size: int) -> bytes:
    if not data.startswith(version):
        raise ValueError("another format")
    inflater = zlib.decompressobj()
    try:
        body = inflater.decompress(data[len(version) :], _MOST_BYTES_PER_SHARD_BYTE * shard_size)
    except zlib.error as error:
        raise ValueError("damaged") from error
    if not inflater.eof:
        raise ValueError("damaged")
    return body
