"""Keeps a pool of the kind and size that the tuner asks for, within and between epochs."""

from __future__ import annotations

from typing import Any

from feedline._autotune.measures import Kind, Settings
from feedline._loader.options import Options
from feedline._transport.arena import Arena
from feedline._workers.inline import InlinePool
from feedline._workers.pool import Pool
from feedline._workers.tasks import Job


class Crew:
    def __init__(self, options: Options) -> None:
        self._persistent, self._spawn = options.persistent_workers, options.spawn
        self._executor = options.executor
        self.pool: Pool[Any] | None = None
        self.arena: Arena | None = None  # It outlives pools: fresh slots cost page faults.

    def begin_epoch(self, job: Job, settings: Settings) -> None:
        self._job = job
        if (pool := self.pool) is None:
            return
        # Each lane's copy of the dataset lives in the worker that hosts it.
        if job.stream and (pool.kind, pool.size) != (settings.kind, max(1, settings.workers)):
            self.dismiss()
        elif not self._persistent or (pool.kind == "inline" and not job.stream):
            pool.renew(job)

    def follow(self, settings: Settings) -> Pool[Any]:
        """A pool of another kind than the settings' is replaced once it has drained."""
        if self.pool is not None and self.pool.kind != settings.kind and not self.pool.busy:
            self.dismiss()
        if self.pool is None:
            self.pool = self._hire(settings.kind)
        if self.pool.kind == settings.kind:
            self.pool.resize(settings.workers)
        return self.pool

    def end_epoch(self, complete: bool) -> None:
        if self._persistent:
            return
        if not complete:
            self.close()
        elif self.pool is not None and not self.pool.reusable:
            self.dismiss()

    def dismiss(self) -> None:
        if (pool := self.pool) is not None:
            self.pool = None
            pool.close()

    def close(self) -> None:
        self.dismiss()
        if (arena := self.arena) is not None:
            self.arena = None
            arena.close()

    def _hire(self, kind: Kind) -> Pool[Any]:
        if self._executor is not None:
            return self._executor._pool(self._job)
        # Imported here to keep `import feedline` quick.
        if kind == "thread":
            from feedline._workers.threads import ThreadPool

            return ThreadPool(self._job)
        if kind == "process":
            from feedline._workers.processes import ProcessPool

            if self.arena is None and Arena.supported():
                self.arena = Arena()
            return ProcessPool(self._job, self.arena, self._spawn)
        return InlinePool(self._job)
