"""Keeps the files and connections of all datasets within the process's limit on descriptors."""

from __future__ import annotations

import errno
import os
import queue
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# What each use may take of the limit. Together they leave half of it to the rest of the program.
KEPT_FILES, FILES_BEING_READ = 1 / 16, 1 / 8
KEPT_SPOOLS, SPOOLS_BEING_READ = 1 / 8, 1 / 16
CONNECTIONS = 1 / 8

_LARGEST_LIMIT = 8192  # This is the limit on Windows, and we have no use for a higher one.
_SHORTAGES = (errno.EMFILE, errno.ENFILE)

# Each of these closes files that are kept open only to save time.
closers: list[Callable[[], None]] = []


def limit() -> int:
    """The limit at this moment, since a program may change it."""
    if sys.platform == "win32":
        return _LARGEST_LIMIT
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft if 0 <= soft < _LARGEST_LIMIT else _LARGEST_LIMIT


def share(fraction: float) -> int:
    return max(2, int(limit() * fraction))


class _Semaphore(queue.SimpleQueue[object]):
    """Runs no Python code, so Ctrl-C can't leave it locked, as it can a `threading.Semaphore`."""

    __enter__ = queue.SimpleQueue.get
    __exit__ = queue.SimpleQueue.put  # The exception's type, or None, serves as the token.


class ThreadLimit:
    """Limits the threads that read at once, since each keeps a file open until it is done."""

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction
        self._reset()
        if hasattr(os, "register_at_fork"):  # Threads that hold a token don't exist in a child.
            os.register_at_fork(after_in_child=self._reset)

    def update(self) -> None:
        """Follow any change in the process's limit."""
        if share(self._fraction) != self._size:
            self._reset()

    def _reset(self) -> None:
        size, semaphore = share(self._fraction), _Semaphore()
        for _ in range(size):
            semaphore.put(None)
        self._size, self.semaphore = size, semaphore


def close_unused() -> None:
    for close in closers:
        close()


def with_descriptor(action: Callable[[], T], doing: str) -> T:
    """Run an action that opens a file. If no descriptor is free, free some and try once more."""
    try:
        return action()
    except OSError as error:
        if not is_shortage(error):
            raise
    close_unused()
    try:
        return action()
    except OSError as error:
        if not is_shortage(error):
            raise
        raise shortage(doing, error.errno or errno.EMFILE) from None


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def check_one_is_free() -> None:
    """For libraries that would report a shortage as something else."""
    os.close(os.open(os.devnull, os.O_RDONLY))


def shortage(doing: str, number: int) -> OSError:
    if number == errno.ENFILE:
        cause = "the whole system has run out of file descriptors"
    else:
        cause = (
            "this process has run out of file descriptors. Close other files, or raise the limit "
            "with `ulimit -n`"
        )
    return OSError(number, f"Too many open files: can't {doing}, because {cause}")
