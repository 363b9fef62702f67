"""Keeps a pool of the kind and size that the tuner asks for, within and between epochs."""

from __future__ import annotations

from typing import Any

from feedline._autotune.measures import Kind, Settings
from feedline._loader.options import Options
from feedline._sources.copies import holds_large_arrays
from feedline._sources.job import DatasetJob
from feedline._transport.arena import Arena
from feedline._workers.inline import InlinePool
from feedline._workers.pool import Pool
from feedline.datasets._traits import traits


class PoolManager:
    """Owns one scheduler's pool of workers, and the shared memory that they write to."""

    job: DatasetJob  # the job of the latest epoch

    def __init__(self, options: Options) -> None:
        self._options = options
        self.pool: Pool[Any] | None = None
        # Whether some batches were loaded in the training process or a fork of it. Those saw its
        # modules' global variables, which a fresh interpreter won't.
        self.has_seen_modules = False
        # For each earlier epoch of this pool, how many batches each lane was asked for.
        self.earlier_epochs: list[tuple[int, ...]] = []
        self.arena: Arena | None = None  # It is kept across pools, as new slots cost page faults.

    def begin_epoch(self, job: DatasetJob, settings: Settings) -> None:
        """Keep the last epoch's workers as they are, give them the new job, or close them."""
        self.job = job
        if (pool := self.pool) is None:
            return
        # A lane's copy of the stream can't move to another worker, so a resize needs a new pool.
        is_resized = (pool.kind, pool.size) != (settings.kind, max(1, settings.workers))
        is_stale = (
            pool.kind in ("inline", "thread")
            and pool.job.user_objects["dataset"] is not job.dataset
        )
        cannot_catch_up = pool.kind == "process" and job.epoch_setter.may_change_shared_memory()
        if is_stale or (job.stream and is_resized) or (cannot_catch_up and not pool.reusable):
            self.close_pool()
        elif (
            cannot_catch_up
            or not self._options.persistent_workers
            or (pool.kind == "inline" and not job.stream)
        ):
            pool.renew(job)

    def follow(self, settings: Settings, gradually: bool = False) -> Pool[Any]:
        """Resize the pool. If it is of the wrong kind, replace it as soon as it has no tasks.

        With `gradually`, it may take several calls to start all the workers on this machine.
        """
        if self.pool is not None and self.pool.kind != settings.kind and not self.pool.busy:
            self.close_pool()
        if self.pool is None:
            self.pool = self._new_pool(settings.kind, settings.workers)
            self.has_seen_modules |= self.pool.forked or settings.kind in ("inline", "thread")
        pool = self.pool
        if pool.kind != settings.kind:
            return pool
        if gradually and pool.kind != "remote" and 0 < pool.size <= settings.workers:
            pool.grow_towards(settings.workers)
        else:
            pool.resize(settings.workers)
        return pool

    def end_epoch(self, complete: bool) -> None:
        if self._options.persistent_workers:
            return
        if not complete:
            self.close()
        elif self.pool is not None and not self.pool.reusable:
            self.close_pool()

    def close_pool(self) -> None:
        if (pool := self.pool) is not None:
            self.pool, self.earlier_epochs = None, []
            pool.close()

    def close(self) -> None:
        self.close_pool()
        if (arena := self.arena) is not None:
            self.arena = None
            arena.close()

    def _new_pool(self, kind: Kind, workers: int) -> Pool[Any]:
        job, stream = self.job, self.job.stream
        if self._options.executor is not None:
            return self._options.executor._pool(job)
        if kind == "process":  # Imported here to keep `import feedline` quick.
            from feedline._workers.processes import ProcessPool, can_fork

            spawn = self._options.spawn or not traits(job.dataset).fork_safe
            # Lanes would each copy the large arrays. If we copy before the fork, they share that.
            lanes_copy = stream and (stream.restarts or workers < stream.lanes)
            if lanes_copy and can_fork() and not spawn and holds_large_arrays(job.dataset):
                job = job.with_copy()
            if self.arena is None and Arena.supported():
                self.arena = Arena()
            return ProcessPool(job, self.arena, spawn)
        if stream and stream.copied:  # Without a fork, the copy has to be made here.
            job = job.with_copy()
        if kind == "thread":
            from feedline._workers.threads import ThreadPool

            return ThreadPool(job)
        return InlinePool(job)
