"""Reads compressed files by offset, through temporary files that hold what has been unpacked."""

from __future__ import annotations

import os
import tempfile
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import IO

import numpy as np

from feedline._random.permutation import Indices
from feedline._system.finalizers import WeakBag
from feedline.datasets._storage import compression, descriptors
from feedline.datasets._storage.file import File, Range

_MOST_SPOOLS = 32  # for one dataset
_SPOOLED_BYTES = 1 << 28  # beyond which only those that a shuffle window needs are kept
_MOST_WASTE = 50  # samples unpacked again for each range read
_STEP = 1 << 20  # bytes unpacked at a time
_WHOLE_FILE = 1 << 62

# Each spool holds a descriptor, so all datasets share one limit and one lock.
_of_all_datasets: WeakBag[Spools] = WeakBag()
_lock = threading.RLock()  # Making a spool may close the others.
_readers = descriptors.ThreadLimit(descriptors.SPOOLS_BEING_READ)


class Spool:
    """The bytes from `start` to `end` of an unpacked file, in a nameless temporary file.

    That file is a ring buffer, which holds at least the last `keep` bytes that were asked for.
    """

    def __init__(self, file: File, module: str, keep: int) -> None:
        self.file, self._module = file, module
        self._capacity = (keep // _STEP + 2) * _STEP  # No step is split by the ring's end.
        self._stream: compression.Stream | None = None
        self._ring = descriptors.with_descriptor(_temporary_file, f"unpack {file.name}")
        weakref.finalize(self, self._ring.close)
        self._lock = threading.Lock()
        self.start = self.end = 0

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            if offset < self.start:  # Another thread has moved on since this spool was chosen.
                self._stream, self.start, self.end = None, 0, 0
            # What would be overwritten before the range is reached need not be written.
            if (first := ((offset + length) // _STEP + 1) * _STEP - self._capacity) > self.end:
                self.start = self.end = first
            while self.end < offset + length:
                self._extend()
            data = b""
            while len(data) < length:  # One call stops at the ring's end, or after 2 GB.
                self._ring.seek((offset + len(data)) % self._capacity)
                data += self._ring.read(length - len(data))
            return data

    def _extend(self) -> None:
        # A stream that has failed is not used again.
        stream, self._stream = self._stream or compression.Stream(self.file, self._module), None
        if not (data := stream.read_at(self.end, _STEP)):
            raise compression.DecompressionError(
                f"{self.file.name} is truncated (at offset {self.end})"
            )
        self.start = max(self.start, self.end + len(data) - self._capacity)
        self._ring.seek(self.end % self._capacity)
        unwritten = memoryview(data)
        while unwritten:
            unwritten = unwritten[self._ring.write(unwritten) :]
        self._stream, self.end = stream, self.end + len(data)


class Spools:
    """The spools that one process keeps for one dataset.

    Args:
        lengths: How many samples each of the files has.
        window: How many neighbouring samples the dataset's shuffle mixes.
        remedy: What to tell a user who reads in an order that unpacks the files again and again.
        keep: How many bytes a spool has to keep. By default it keeps all of its file.
    """

    def __init__(
        self,
        files: Sequence[File],
        lengths: Indices,
        window: int,
        remedy: str,
        keep: int = _WHOLE_FILE,
    ) -> None:
        self._files, self._lengths, self._remedy, self._keep = files, lengths, remedy, keep
        # A window may cover the shortest files whole, and reach into one more at each end.
        self._fewest = 2 + int(np.searchsorted(np.sort(lengths[lengths > 0]).cumsum(), window))
        self._held: list[Spool] = []  # The one that was used last comes last.
        self._dropped: set[File] = set()
        self._reads = self._wasted = 0
        self._warned = False
        _of_all_datasets.add(self)

    def read(self, number: int, module: str, ranges: Sequence[Range]) -> list[bytes]:
        """These ranges of what the file of that number unpacks to."""
        with _readers.semaphore:
            # No variable holds a spool, so its file can close before the semaphore is released.
            return [self._spool(number, module, at).read(at, length) for at, length in ranges]

    def _spool(self, number: int, module: str, offset: int) -> Spool:
        """The spool that is closest behind the offset.

        A window that holds both a file's end and its start thus gets a spool for each.
        """
        with _lock:
            held, file = self._held, self._files[number]
            self._reads += 1
            if behind := [spool for spool in held if spool.file is file and spool.start <= offset]:
                held.remove(spool := max(behind, key=lambda spool: spool.start))
            else:
                _readers.update()
                _keep_at_most(descriptors.share(descriptors.KEPT_SPOOLS) - 1)
                spool = Spool(file, module, self._keep)
                if file in self._dropped:
                    self._count_waste(number)
            held.append(spool)
            while len(held) > _MOST_SPOOLS or (
                len(held) > self._fewest and sum(s.end - s.start for s in held) > _SPOOLED_BYTES
            ):
                self._drop_oldest()
            return spool

    def _drop_oldest(self) -> None:
        self._dropped.add(self._held.pop(0).file)

    def _count_waste(self, number: int) -> None:
        self._wasted += int(self._lengths[number])
        if self._wasted > _MOST_WASTE * self._reads and not self._warned:
            self._warned = True
            warnings.warn(
                f"Compressed files such as {self._files[number].name} are being unpacked again and "
                f"again, which is very slow. {self._remedy} A low limit on open files "
                "(`ulimit -n`) can cause this too.",
                RuntimeWarning,
                stacklevel=1,
            )


def _temporary_file() -> IO[bytes]:
    descriptors.check_one_is_free()  # tempfile would say that there is no temporary folder.
    return tempfile.TemporaryFile(buffering=0)


def _keep_at_most(count: int) -> None:
    """Limit the spools of all datasets. The dataset that has the most drops its oldest."""
    with _lock:
        datasets = list(_of_all_datasets)
        for _ in range(sum(len(spools._held) for spools in datasets) - count):
            max(datasets, key=lambda spools: len(spools._held))._drop_oldest()


descriptors.closers.append(lambda: _keep_at_most(0))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
