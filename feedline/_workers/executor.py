"""All that the loader knows about workers on other machines."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from feedline._workers.pool import Pool
from feedline._workers.tasks import Job


class Executor(ABC):
    """Where remote workers run. It holds only settings, so loaders may share and copy one."""

    @abstractmethod
    def _pool(self, job: Job) -> Pool[Any]:
        """A pool with no workers yet."""

    @abstractmethod
    def _room(self, held: int = 0) -> int:
        """The most workers to tune up to, for a loader that has `held` already. At least 1."""
