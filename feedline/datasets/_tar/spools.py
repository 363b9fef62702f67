"""The compressed shards that one process keeps unpacked."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Sequence
from itertools import starmap

import numpy as np

from feedline._system.finalizers import WeakBag
from feedline.datasets._storage import File, Range, descriptors
from feedline.datasets._tar.compression import Spool
from feedline.datasets._tar.table import Table

_MOST_SPOOLS = 32  # for one dataset
_SPOOLED_BYTES = 1 << 28  # beyond which only those that a shuffle window needs are kept
_WINDOW, _WINDOW_BYTES = 1000, 1 << 30
_MOST_WASTE = 50  # samples unpacked again for each member read

# Each spool holds a descriptor, so all datasets share one limit and one lock.
_of_all_datasets: WeakBag[Spools] = WeakBag()
_lock = threading.RLock()  # Making a spool may close the others.
_readers = descriptors.ThreadLimit(descriptors.SPOOLS_BEING_READ)


def default_window(files: Sequence[File], samples: int) -> int:
    """Each worker unpacks a window's samples to its disk, so large samples get a short window."""
    fitting = _WINDOW_BYTES * samples // max(sum(file.size for file in files), 1)
    return max(1, min(_WINDOW, fitting))


class Spools:
    def __init__(self, files: Sequence[File], table: Table, window: int) -> None:
        self._files, self._lengths = files, table.lengths
        # A window may cover the shortest shards whole, and reach into one more at each end.
        shortest = np.sort(table.lengths[table.lengths > 0])
        self._fewest = 2 + int(np.searchsorted(shortest.cumsum(), window))
        self._held: dict[int, Spool] = {}
        self._dropped: set[int] = set()
        self._members = self._wasted = 0
        self._warned = False
        _of_all_datasets.add(self)

    def read(self, shard: int, module: str, ranges: Sequence[Range]) -> list[bytes]:
        """These ranges of the unpacked shard."""
        with _readers.semaphore:
            # No variable holds the spool, so its file can close before the semaphore is released.
            return list(starmap(self._spool(shard, module, len(ranges)).read, ranges))

    def _spool(self, shard: int, module: str, members: int) -> Spool:
        """The shard's spool, from which this many members are about to be read."""
        with _lock:
            held = self._held
            self._members += members
            if (spool := held.pop(shard, None)) is None:
                _readers.update()
                _keep_at_most(descriptors.share(descriptors.KEPT_SPOOLS) - 1)
                spool = Spool(self._files[shard], module)
                if shard in self._dropped:
                    self._count_waste(shard)
            held[shard] = spool  # now the newest
            while len(held) > _MOST_SPOOLS or (
                len(held) > self._fewest and sum(s.size for s in held.values()) > _SPOOLED_BYTES
            ):
                self._drop_oldest()
            return spool

    def _drop_oldest(self) -> None:
        self._dropped.add(oldest := next(iter(self._held)))
        del self._held[oldest]

    def _count_waste(self, shard: int) -> None:
        self._wasted += int(self._lengths[shard])
        if self._wasted > _MOST_WASTE * self._members and not self._warned:
            self._warned = True
            warnings.warn(
                f"Compressed shards such as {self._files[shard].name} are being unpacked again and "
                "again, which is very slow. Use plain tars, or give the TarDataset itself to "
                "feedline.DataLoader with shuffle=True, which takes a few shards at a time. "
                "A low limit on open files (`ulimit -n`) can cause this too.",
                RuntimeWarning,
                stacklevel=1,
            )


def _keep_at_most(count: int) -> None:
    """Limit the spools of all datasets. The dataset that has the most drops its oldest."""
    with _lock:
        datasets = list(_of_all_datasets)
        for _ in range(sum(len(spools._held) for spools in datasets) - count):
            max(datasets, key=lambda spools: len(spools._held))._drop_oldest()


descriptors.closers.append(lambda: _keep_at_most(0))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
