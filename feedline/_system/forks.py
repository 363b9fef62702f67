"""Closes a loader's sockets and files in every forked child, whoever forked it.

A stray copy of a socket would hide its owner's death. A copy of a slot file would keep its memory.
"""

from __future__ import annotations

import os
import socket
import threading
from typing import Any, TypeVar

from feedline._system.finalizers import WeakBag

T = TypeVar("T")

# Every fork holds this. It is re-entrant because the garbage collector may close a loader anywhere.
lock = threading.RLock()
_private: WeakBag[Any] = WeakBag()


def private(resource: T) -> T:
    """Have forked children call `resource.close()`. Hold `lock` from its creation until now."""
    with lock:
        _private.add(resource)
    return resource


def socket_pair() -> tuple[socket.socket, socket.socket]:
    with lock:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)  # The user may have called socket.setdefaulttimeout.
        return private(ours), private(theirs)


def _after_fork_in_child() -> None:
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    for resource in _private:
        resource.close()
        _private.discard(resource)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=_after_fork_in_child
    )
