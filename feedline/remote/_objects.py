"""Opens a task's batches, which arrive as one object in Ray's store."""

from __future__ import annotations

from functools import partial

import numpy as np

from feedline._system.finalizers import WeakBag
from feedline._transport.regions import ALIGNMENT, Bytes, Lease, aligned_copy
from feedline._transport.wire import EncodedBatches

_MOST_LEASES = 16  # A user who holds on to more gets copies, so that the store doesn't fill up.
_STORED_FROM = 100 << 10  # By default Ray sends anything smaller inside its reply.

_leases: WeakBag[Lease] = WeakBag()


def batches_in(received: Bytes, lanes: int) -> EncodedBatches:
    return EncodedBatches(partial(_writable, received, _MOST_LEASES + lanes))


def _writable(received: Bytes, most_leases: int) -> tuple[Bytes, bool]:
    """A writable view of the object, or else a copy of it.

    Ray marks what it returns read-only because others may be reading it. Nobody can be reading
    this object: its only reference was ours. And the pages are writable, since `ray.put` fills
    objects through the same mapping of the store.
    """
    in_store = len(received) >= _STORED_FROM and received.ctypes.data % ALIGNMENT == 0
    if not in_store or len(list(_leases)) >= most_leases:
        return aligned_copy(received), False
    _leases.add(lease := Lease(received, received.ctypes.data, len(received)))
    return np.asarray(lease), False
