"""Collects the evidence that several lanes of a stream yield the same samples."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Mapping, Sequence
from time import thread_time
from typing import Any

from feedline._batches.digest import digest
from feedline._batches.tree import fields_of
from feedline._workers.tasks import DataWarning

_BEGINNING = 32  # samples
_MOST_SECONDS = 0.2  # of hashing in one lane

_MESSAGE = (
    "Each {0} reads its own copy of this stream, and they yield the same samples, so the data is "
    "duplicated. Make __iter__ call get_worker_info() and yield only that {0}'s share, or use only "
    "one {0}."
)


class DuplicateCheck:
    """Hashes the set of a lane's first samples and, if the lane is short, of all its samples."""

    def __init__(self, lane: int, is_a_worker: bool) -> None:
        self._lane, self._message = lane, _MESSAGE.format("worker" if is_a_worker else "lane")
        self._seen: set[bytes] = set()
        self._count, self._seconds_left = 0, _MOST_SECONDS

    def see(self, samples: Sequence[Any]) -> list[DataWarning]:
        """`samples` is the next sample, or is empty at the lane's end."""
        if self._seconds_left <= 0:
            return []
        start = thread_time()
        try:
            self._seen.update(digest(sample, _describe) for sample in samples)
        except Exception:  # Samples that can't be compared are no evidence.
            self._seconds_left = 0
            return []
        self._count += len(samples)
        self._seconds_left -= thread_time() - start if samples else _MOST_SECONDS
        # Correct lanes may well yield the same few values over and over, such as labels.
        are_distinct = len(self._seen) > max(1, 0.9 * self._count)
        if are_distinct and (not samples or self._count == _BEGINNING):
            return [DataWarning(self._message, digest(sorted(self._seen)), self._lane)]
        return []


def _describe(value: Any) -> Any:
    if isinstance(value, (Mapping, tuple, list)):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if dataclasses.is_dataclass(value):
        return fields_of(value)
    return pickle.dumps(value)
