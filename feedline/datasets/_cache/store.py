"""Keeps one record of bytes for each sample, in a file that only ever grows.

The file is laid out as follows, in memory as on a disk. Numbers are little-endian uint64.

1. The line `feedline sample cache 1`.
2. The number of samples kept, and the length of the identity.
3. The identity, which is JSON that tells the dataset from others.
4. The index, with an entry for each sample: its record's offset, its size and its checksum. The
   entry of a sample that isn't kept is all zeros.
5. The records, in the order in which they came.

A writer holds the file's lock, and writes the entry after the record. Readers take no lock. The
checksum is XXH3-64 with the sample's number as its seed, and nothing that fails it is believed.
"""

from __future__ import annotations

import json
import os
import shutil
import struct
import time
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from feedline._system import machine, units, worker_warnings
from feedline.datasets._cache import shared_file

FILE_NAME = "feedline-samples.cache"

_FORMAT = b"feedline sample cache "
_VERSION = _FORMAT + b"1\n"
_NUMBER, _HEAD, _ENTRY = struct.Struct("<Q"), struct.Struct("<QQ"), struct.Struct("<QQQ")
_IDENTITY_START = len(_VERSION) + _HEAD.size
_LOCK_TIMEOUT = 10.0
_SECONDS_BETWEEN_CHECKS = 0.05  # of the free memory or disk space


class Full(Exception):
    """There is no room for a record. The message says which limit has been reached."""


class Damaged(Exception):
    """A record or its entry isn't as it was written."""


class Store:
    """The records of samples 0 to `length`, in memory or under `folder`.

    Without `max_bytes`, it takes up to half of the space that is free now. It stops sooner if
    only a quarter is left, since other caches and other ranks may be filling the same space.

    Attributes:
        identity: What the file's maker gave, which may have been another run.
    """

    def __init__(
        self, length: int, max_bytes: int | None, folder: str | None = None, identity: Any = None
    ) -> None:
        self.folder, self._length = folder, length
        self._lock_timeout, self._next_check = _LOCK_TIMEOUT, 0.0
        if folder is None:
            self._file = shared_file.in_memory()
        else:
            self._file = shared_file.on_disk(os.path.join(folder, FILE_NAME))
        self._open(identity)
        space = self._free_space() + self._file.size()
        self.max_bytes = space // 2 if max_bytes is None else max_bytes
        self._least_free = space // 4 if max_bytes is None else 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _next_check=0.0)  # Another host has another clock.
        if self.folder is None and not self._file.size():
            worker_warnings.warn(
                "A CachedDataset has been sent to where it can't reach its shared memory, such as "
                "another host, so each process there fills a cache of its own. Pass path= to have "
                "each host's processes share one."
            )
        self._open(state["identity"])
        if self.identity != state["identity"]:
            raise ValueError(
                f"The cache in {self.folder} has been filled from other data since this "
                "CachedDataset was made. Delete it, or pass another path."
            )

    @property
    def nbytes(self) -> int:
        return self._file.size()

    @property
    def count(self) -> int:
        """The number of samples kept."""
        count = int.from_bytes(self._file.read(len(_VERSION), _NUMBER.size), "little")
        return min(count, self._length)

    def get(self, number: int) -> NDArray[np.uint8] | None:
        """A private copy of the sample's record, or None if there is none. Raises `Damaged`."""
        try:
            offset, size, checksum = self._entry(number)
            if not offset:
                return None
            if offset + size <= self._file.size():
                record = np.empty(size, np.uint8)
                self._file.read_into(record, offset)
                if xxh3_64_intdigest(record.data, number) == checksum:
                    return record
        except OSError as error:
            raise Damaged from error
        raise Damaged

    def put(self, number: int, record: bytes) -> None:
        """Keep the record, unless another writer was quicker. Raises `Full` or OSError."""
        file, checksum, was_kept = self._file, xxh3_64_intdigest(record, number), False
        try:
            with file.locked(self._lock_timeout):
                self._lock_timeout = _LOCK_TIMEOUT
                try:
                    if self.get(number) is not None:
                        return
                except Damaged:
                    was_kept = True
                offset = self._append(record)
                entry = _ENTRY.pack(offset, len(record), checksum)
                file.write(self._index_start + number * _ENTRY.size, entry)
                file.write(len(_VERSION), _NUMBER.pack(self.count + (not was_kept)))
        except TimeoutError:
            self._lock_timeout = 0.0  # Waiting for a suspended job once is enough.
            raise

    def _entry(self, number: int) -> tuple[int, ...]:
        entry = bytearray(_ENTRY.size)  # Whatever lies past the file's end stays zero.
        self._file.read_into(entry, self._index_start + number * _ENTRY.size)
        return _ENTRY.unpack(entry)

    def _append(self, data: bytes) -> int:
        """Write after the last record, and return the offset."""
        offset = max(self._file.size(), self._index_start + self._length * _ENTRY.size)
        if offset + len(data) > self.max_bytes:
            raise Full(f"it has reached its max_bytes of {units.size(self.max_bytes)}")
        if self._least_free and (now := time.monotonic()) >= self._next_check:
            if self._free_space() - len(data) < self._least_free:
                raise Full(f"too little {'disk space' if self.folder else 'memory'} is left")
            self._next_check = now + _SECONDS_BETWEEN_CHECKS
        self._write_at_end(offset, data)
        return offset

    def _write_at_end(self, offset: int, data: bytes) -> None:
        size = self._file.size()
        try:
            self._file.write(offset, data)
        except OSError:
            with suppress(OSError):  # A full disk gets back the part that was written.
                self._file.resize(size)
            raise

    def _free_space(self) -> int:
        return shutil.disk_usage(self.folder).free if self.folder else machine.available_memory()

    def _open(self, identity: Any) -> None:
        """Write the header of a new file, and read the header that the file then has."""
        file = self._file
        with suppress(ValueError):  # The file may be empty, or its maker still writing.
            return self._read_header()
        with file.locked(_LOCK_TIMEOUT):
            if not file.size():
                text = json.dumps(identity).encode()
                self._write_at_end(0, _VERSION + _HEAD.pack(0, len(text)) + text)
                os.fsync(file.descriptor)
            return self._read_header()

    def _read_header(self) -> None:
        file = self._file
        start = file.read(0, _IDENTITY_START)
        problem = "is not a cache that feedline wrote"
        if start.startswith(_VERSION):
            problem = "has a damaged header"
            with suppress(ValueError, struct.error, RecursionError):
                _, size = _HEAD.unpack(start[len(_VERSION) :])
                self.identity = json.loads(file.read(_IDENTITY_START, min(size, file.size())))
                self._index_start = _IDENTITY_START + size
                if self._index_start <= file.size():
                    return
        elif start.startswith(_FORMAT):
            problem = "is in a format that this version of feedline can't read"
        raise ValueError(f"{file.path} {problem}. Delete it, or pass another path.")
