"""Sends a worker's warnings to the training process, where the user's filters and logs are."""

from __future__ import annotations

import warnings

_waiting: list[str] | None = None  # This is a list only in feedline's worker processes.


def start_collecting() -> None:
    global _waiting
    _waiting = []


def is_collecting() -> bool:
    return _waiting is not None


def warn(message: str) -> None:
    """In a worker process, the warning travels with the task's result."""
    if _waiting is None:
        warnings.warn(message, stacklevel=2)
    else:
        _waiting.append(message)


def take() -> list[str]:
    return [_waiting.pop(0) for _ in range(len(_waiting))] if _waiting else []
