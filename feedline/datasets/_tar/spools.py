"""The compressed shards that one process keeps unpacked."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence

import numpy as np

from feedline.datasets._storage import File
from feedline.datasets._tar.compression import Spool
from feedline.datasets._tar.table import Table

_MOST_SPOOLS = 32  # Each holds a descriptor.
_SPOOLED_BYTES = 1 << 28  # beyond which only those that a shuffle window needs are kept
_WINDOW, _WINDOW_BYTES = 1000, 1 << 30
_MOST_WASTE = 50  # samples unpacked again for each member read


def default_window(files: Sequence[File], samples: int) -> int:
    """Every worker has a window's samples on its disk, so large ones make for a short window."""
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
        self._lock = threading.Lock()

    def get(self, shard: int, module: str, members: int) -> Spool:
        """The shard's spool, from which this many members are about to be read."""
        with self._lock:
            held = self._held
            self._members += members
            if (spool := held.pop(shard, None)) is None:
                spool = Spool(self._files[shard], module)
                if shard in self._dropped:
                    self._count_waste(shard)
            held[shard] = spool  # now the newest
            while len(held) > _MOST_SPOOLS or (
                len(held) > self._fewest and sum(s.size for s in held.values()) > _SPOOLED_BYTES
            ):
                self._dropped.add(oldest := next(iter(held)))
                del held[oldest]
            return spool

    def _count_waste(self, shard: int) -> None:
        self._wasted += int(self._lengths[shard])
        if self._wasted > _MOST_WASTE * self._members and not self._warned:
            self._warned = True
            warnings.warn(
                f"Compressed shards such as {self._files[shard].name} are being unpacked again and "
                "again, which is very slow. Use plain tars, or give the TarDataset itself to "
                "feedline.DataLoader with shuffle=True, which takes a few shards at a time.",
                RuntimeWarning,
                stacklevel=1,
            )
