"""Moves batches, datasets and exceptions between processes, mostly through shared memory."""

from feedline._system import libc

__all__ = ["libc"]
