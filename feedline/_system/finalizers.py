"""Cleans up after an object without losing a Ctrl-C.

Python runs a signal's handler in whichever Python code comes next, and drops any exception that is
raised in a `__del__` or in a weak reference's callback. So the tools here either run no Python
code when an object dies, or raise the interrupt again afterwards.
"""

from __future__ import annotations

import _thread
import functools
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Claim(functools.partial[Any]):
    """Calls a built-in function, such as a deque's `append`, when it dies."""

    __del__ = functools.partial.__call__


class WeakBag(Generic[T]):
    """A weak set whose members leave it without running Python."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def discard(self, member: T) -> None:
        self._references.discard(weakref.ref(member))

    def __iter__(self) -> Iterator[T]:
        members = (reference() for reference in self._references.copy())
        return (member for member in members if member is not None)


def finalizer(clean_up: Callable[[], object]) -> object:
    """An object that calls `clean_up` when it dies, and a second time if that is interrupted."""
    # A `__del__` can be interrupted before it reaches its `try`. A generator waits inside one.
    waiting = _wait_to(clean_up)
    next(waiting)
    return waiting


def _wait_to(clean_up: Callable[[], object]) -> Generator[None, None, None]:
    is_finalizing = sys.is_finalizing
    try:
        try:
            yield
        finally:
            if not is_finalizing():  # By then `atexit` has run, and modules may have been emptied.
                clean_up()
    except KeyboardInterrupt:
        _again = Claim(_thread.interrupt_main)  # This interrupts after the frame has ended.
        clean_up()
