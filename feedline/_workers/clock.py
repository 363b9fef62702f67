"""How long a thread has waited for a core, which tells a busy machine from slow storage."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def runnable_clock() -> Iterator[Callable[[], float]]:
    """A clock for the calling thread. It stands still where the kernel doesn't keep count."""
    try:
        fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        yield float
        return
    try:
        yield lambda: int(os.pread(fd, 96, 0).split()[1]) / 1e9
    finally:
        os.close(fd)
