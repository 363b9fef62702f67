"""The formats in which the index cache holds what is known about a shard.

A file is a line that names its format and version, and then zlib data, whose checksum shows damage.

- An index holds a line of JSON, its five arrays as little-endian int64, and its keys. It includes
  the samples in hidden folders, which `index.visible` leaves out.
- A listing holds every member's name and place, as JSON. It serves datasets with a `key=`
  function, whose results are never cached.
"""

from __future__ import annotations

import json
import zlib
from functools import partial

import numpy as np

from feedline.datasets._storage import File
from feedline.datasets._storage.compression import MODULES
from feedline.datasets._storage.index_cache import cached
from feedline.datasets._tar.headers import Member
from feedline.datasets._tar.index import ShardIndex, scan
from feedline.datasets._tar.members import Listing, list_members
from feedline.datasets._tar.names import raw, text

_VERSION = b"feedline tar index 1\n"
_LISTING_VERSION = b"feedline tar listing 1\n"
_MOST_BYTES_PER_SHARD_BYTE = 1000  # An index that unpacks to more is no index of this shard.


def index_of(file: File) -> ShardIndex:
    return cached(file, "tar", scan, dumps, partial(loads, shard_size=file.size))


def listing_of(file: File) -> Listing:
    load = partial(load_listing, shard_size=file.size)
    return cached(file, "tar", list_members, dump_listing, load, ".listing")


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
