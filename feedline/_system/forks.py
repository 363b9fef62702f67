"""Keeps a loader's sockets and files out of every forked child, ours or anyone's.

A stray copy of a socket would hide its owner's death, and one of a slot file would pin its memory.
"""

from __future__ import annotations

import os
import socket
import threading
from typing import Protocol, TypeVar

from feedline._system.finalizers import WeakBag


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)

# Held across every fork. Re-entrant, since the garbage collector may close a loader anywhere.
lock = threading.RLock()
_private: WeakBag[Closable] = WeakBag()


def private(resource: C) -> C:
    """Have children close this resource. Hold `lock` from its creation until now."""
    with lock:
        _private.add(resource)
    return resource


def socket_pair() -> tuple[socket.socket, socket.socket]:
    with lock:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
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
