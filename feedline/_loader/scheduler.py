"""Keeps the workers supplied with an epoch's tasks, as the tuner says.

It has no thread of its own. It runs inside `next()`, and leaves enough tasks queued for the workers
to be busy throughout the training step.
"""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable
from time import perf_counter, sleep
from typing import Any

from feedline._autotune.measures import PoolState
from feedline._batches.collate import is_plain
from feedline._loader import data_warnings
from feedline._loader.crashes import CrashDiagnosis, describe_stall
from feedline._loader.monitor import Monitor
from feedline._loader.options import Options
from feedline._loader.pool_manager import PoolManager
from feedline._loader.retries import Retries, failures_in
from feedline._sources.base import TaskQueue, task_ids
from feedline._sources.job import DatasetJob
from feedline._sources.streams.queue import LaneQueue
from feedline._system.errors import LoaderTimeout, Unsendable, summary, with_descriptor_advice
from feedline._system.ranks import jax_is_running
from feedline._transport.arena import why_unsupported
from feedline._workers.pool import PendingTask, Pool, WorkerDeath
from feedline.datasets._traits import traits

STALL = 60.0  # Seconds of waiting for one batch after which we say what is holding it up.
_SHORTEST_SLEEP = 1e-3  # This is also how often we ask a busy device whether it has finished.
_LONGEST_SLEEP = 0.25  # close() can't interrupt a sleep, and on Windows Ctrl-C can't either.

_log = logging.getLogger("feedline")


class OutOfTime(Exception):
    """The scheduler's `give_up_at` has passed."""


class Closed(RuntimeError):
    def __str__(self) -> str:
        return (
            "This iterator was closed or interrupted before its epoch ended, so it has no more "
            "batches. Start a new loop over the loader."
        )


class Scheduler:
    """Submits tasks, collects their results, and recovers from workers that fail."""

    _pool: Pool[Any]

    def __init__(self, options: Options, monitor: Monitor) -> None:
        self._options, self._monitor, self._tuner = options, monitor, monitor.tuner
        self._pools, self._crashes = PoolManager(options), CrashDiagnosis()
        self._retries, self._restarted_at = Retries(), -math.inf
        self._open_following: Callable[[], TaskQueue | None] | None = None
        self.following: TaskQueue | None = None  # The next epoch, if it was started early.
        # The epoch reads and resets these three sums of seconds.
        self.blocked = 0.0  # asleep until a worker answered
        self.loading = 0.0  # loading inline
        self.overlapped = 0.0  # doing either while the device was busy, and not counted above
        self.give_up_at = math.inf
        self.closing = False  # Another thread or a signal handler sets this to end a wait.

    def begin(
        self,
        job: DatasetJob,
        queue: TaskQueue,
        open_following: Callable[[], TaskQueue | None] | None,
    ) -> None:
        if self.following not in (None, queue):
            self._cancel()
        self._queue, self._is_stream, self.closing = queue, job.stream is not None, False
        self.following, self._open_following = None, open_following
        try:
            self._pools.begin_epoch(job, self._tuner.settings)
        except Unsendable as error:
            self._fall_back(error)
        if isinstance(queue, LaneQueue):
            queue.earlier_epochs = tuple(self._pools.earlier_epochs)
        self._follow_settings()
        self._warn_of_fresh_workers()
        self.refill()

    @property
    def job(self) -> DatasetJob:
        return self._pools.job

    def take_own_copy(self) -> None:
        """Go on with a copy of the dataset. Worker processes and lanes have one already."""
        if not self._is_stream and {"inline", "thread"} & {*self._monitor.choices.kinds}:
            self._pools.job = self.job.with_copy()
            self._pools.close_pool()
            self._restart()

    def wait_for_task(self) -> PendingTask | None:
        """Wait until the queue has a batch to take. Return None at the end of the epoch."""
        queue, tuner = self._queue, self._tuner
        patience = self._options.timeout or STALL
        since = now = perf_counter()
        device, is_running, is_busy = self._monitor.device, None, False
        self._collect(0.0)
        while True:
            since = max(since, self._restarted_at)
            if now >= tuner.due:
                self._review(now)
            if (pending := queue.ready()) is not None or queue.finished:
                return pending
            if self.closing:
                raise Closed
            if now >= self.give_up_at:
                raise OutOfTime
            if now >= since + patience and self._pool.kind != "inline":
                self._report_stall(now - since)
                patience = math.inf
            if is_running is None and device.is_watched:
                is_running = device.queued_work(now, "wait")
                is_busy = is_running is not None and is_running()
            before = perf_counter()
            self.refill(is_waiting=True)
            if sleeps := self._pool.busy and queue.ready() is None:
                before = perf_counter()
                wake = 0.0 if is_busy else min(since + patience, tuner.due, self.give_up_at)
                self._collect(min(max(wake - before, _SHORTEST_SLEEP), _LONGEST_SLEEP))
            else:
                self._collect(0.0)
            now = perf_counter()
            if is_busy := is_busy and is_running is not None and is_running():
                self.overlapped += now - before
            elif sleeps:
                self.blocked += now - before
            else:
                self.loading += now - before

    def poll(self) -> PendingTask | None:
        """Like `wait_for_task`, but return None rather than wait."""
        self._collect(0.0)
        if (now := perf_counter()) >= self._tuner.due:
            self._review(now)
        return self._queue.ready()

    def end(self, complete: bool) -> None:
        """End the epoch, and keep the workers and tasks that the next epoch can use."""
        self._open_following = self._retries.alone = None
        queue = self._queue
        is_seeded_once = self.job.seed_worker is not None and self._options.persistent_workers
        if isinstance(queue, LaneQueue) and is_seeded_once and self._pool.kind != "inline":
            self._pools.earlier_epochs.append(queue.issued)
        if not complete:
            self._queue.abandon()
        if not complete or self._is_stream:
            self._queue.drop_pending()
            # A persistent worker that is seeded only once has to finish its tasks, or else its
            # later random numbers would depend on when the loop left.
            if not (self._monitor.rules.round_robin and self._options.persistent_workers):
                self._cancel()
        self._pools.end_epoch(complete)

    def close(self) -> None:
        self._open_following = None
        self._cancel()
        self._pools.close()

    def pool_state(self) -> PoolState:
        workers = [] if self._pool.kind == "inline" else list(self._pool.workers.values())
        return PoolState(
            workers=self._pool.size if workers else 0,
            starting=sum(not worker.ready for worker in workers),
            pids=tuple(worker.pid for worker in workers if worker.pid),
            slot_bytes=self._pools.arena.nbytes if self._pools.arena else 0,
            room=self._pool.room(),
        )

    def refill(self, is_waiting: bool = False) -> None:
        """Submit the tasks that there is room for. Inline, do so only if the loop `is_waiting`."""
        queue, (kind, _, depth, group) = self._queue, self._tuner.settings
        if self._retries.alone is not None or (self._pool.kind == "inline" and not is_waiting):
            return
        if kind != self._pool.kind and not self._is_stream:
            if self._pool.busy:
                return
            self._follow_settings()
        pool = self._pool
        if pool.kind == "inline":
            if queue.starved and is_waiting and (pending := queue.issue(group, 0)):
                self._submit(pending, 0)
            return

        limit = self._monitor.tasks_per_worker
        while (
            queue.starved or queue.ahead + (self.following.ahead if self.following else 0) < depth
        ):
            if (worker := 0 if queue.pinned else pool.least_loaded(limit)) is None:
                return
            pending = queue.issue(group, pool.size) or self._issue_following(group)
            if pending is None:
                return
            self._submit(pending, worker if pending.pin is None else pending.pin % pool.size)

    def _submit(self, pending: PendingTask, worker: int) -> None:
        if pending.result is None:  # A task that carries a sampler's error needs no worker.
            self._pool.submit(pending, worker)

    def _issue_following(self, group: int) -> PendingTask | None:
        if self._open_following is not None and self._pool.kind in ("process", "remote"):
            self.following, self._open_following = self._open_following(), None
        return self.following.issue(group, self._pool.size) if self.following else None

    def _collect(self, timeout: float) -> None:
        """Take in the pool's finished tasks, and recover from any worker that has died."""
        monitor, results, deaths = self._monitor, [], []
        try:
            for event in self._pool.collect(timeout):
                if isinstance(event, WorkerDeath):
                    deaths.append(self._recover(event))
                elif event.result is not None:
                    results.append((event, event.result))
        except Exception as error:
            self._fall_back(error)
            return
        restarted_at = self._restarted_at
        for pending, result in results:
            if result.items and self._crashes.unexplained:
                self._crashes.unexplained.pop(pending.worker, None)
            if result.data_warnings:
                monitor.warnings.add(result.data_warnings)
            if result.timing is not None:  # A brief task is timed together with a later one.
                monitor.timings.append((result.finished, pending.worker, result.timing))
            may_retry = monitor.chooses_workers and restarted_at == self._restarted_at
            if may_retry and self._retries.needs_a_look(pending):
                self._check_for_failures(pending)
        for description in deaths:
            monitor.recorder.fault(description)
            message = f"{description}, and was replaced. Its batches will be loaded again."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _check_for_failures(self, pending: PendingTask) -> None:
        """Try a failed task again, in case it failed only because there are too many workers."""
        pool, retries = self._pool, self._retries
        if pool.statuses.is_cancelled(pending.task.id):
            return
        if self._is_stream:  # A lane is retried only at its start, where nothing has to be reread.
            items = pending.result.items if pending.result else []
            metadata = items[0][2] if items else None
            error = metadata.error if metadata and not pending.task.start else None
            if error and self._monitor.back_off(f"a lane's first batch raised {summary(error)}"):
                self._restart()
            return
        workers, was_alone = len(pool.workers), pending is retries.alone
        is_fewest = workers == 1 and pool.kind == self._monitor.fewest_workers().kind
        verdict = retries.judge(pending, workers, is_fewest)
        if verdict == "too many workers":
            self._monitor.back_off(f"samples raised {retries.error}, and then loaded when retried")
        if verdict == "retry":
            pending.reset()
            self._submit(pending, retries.good_worker % pool.size)
        elif verdict != "deliver" or was_alone:
            self._restart(keep=pending if verdict == "deliver" else None)

    def _review(self, now: float) -> None:
        if self._retries.alone is not None:  # A task is being retried alone, so timings mislead.
            return
        self._monitor.review(now, self.pool_state())
        if not self._is_stream:
            self._follow_settings(gradually=not self._queue.pinned)
        if self._pools.arena is not None:
            ahead = self._queue.ahead + (self.following.ahead if self.following else 0)
            self._pools.arena.trim(max(0, self._tuner.settings.depth - ahead) + 3)

    def _follow_settings(self, gradually: bool = False) -> None:
        try:
            self._pool = self._pools.follow(self._tuner.settings, gradually)
        except Exception as error:
            self._fall_back(error)
        if self._pool.kind == "process":
            context = self._monitor.recorder.context
            context.no_shared_memory = "" if self._pools.arena else why_unsupported()
            context.workers_are_forked = self._pool.forked
            if not self._pool.forked:
                self._warn_of_fresh_workers()

    def _warn_of_fresh_workers(self) -> None:
        """Warn if JAX has started since earlier batches, so that workers can no longer fork."""
        pool, job = self._pool, self.job
        is_forked_for_good = pool.forked and self._options.persistent_workers
        is_switch = self._pools.has_seen_modules and pool.kind == "process" and jax_is_running()
        if is_switch and not is_forked_for_good:
            self._pools.has_seen_modules = False
            if traits(job.dataset).draws or not is_plain(job.collate):
                self._monitor.warnings.add([data_warnings.FRESH_INTERPRETERS])

    def _fall_back(self, error: Exception) -> None:
        """Replace a pool that has failed, or raise if the user's options allow no other."""
        if isinstance(error, Unsendable):
            goes_on = self._monitor.do_without_processes(str(error))
        else:
            is_local = self._options.executor is None and self._queue.replayable
            goes_on = is_local and self._monitor.back_off(f"a worker failed with {summary(error)}")
        if not goes_on:
            raise with_descriptor_advice(error)
        self._restart()

    def _restart(self, keep: PendingTask | None = None) -> None:
        """Replace the workers, and submit again the unfinished and failed tasks, except `keep`."""
        self._drop_following()
        pool = self._pools.pool
        if pool is None or self._is_stream or not pool.end_workers():
            self._pools.close_pool()
        alone, pending_tasks = self._retries.alone, self._queue.pending_tasks()
        if alone not in pending_tasks:  # It belonged to the next epoch, which now starts afresh.
            alone = self._retries.alone = None
        for pending in pending_tasks:
            is_pending = pending.worker >= 0 and not pending.taken and pending is not keep
            if is_pending and (self._is_stream or failures_in(pending)):
                pending.reset()
            pending.attempts = pending.attempts if pending is alone else []
        if alone is not None:
            sleep(self._retries.pause)
        try:
            settings = self._tuner.settings if alone is None else self._monitor.fewest_workers()
            self._pool = pool = self._pools.follow(settings)
        except Exception as error:
            self._fall_back(error)
            return
        self._restarted_at = perf_counter()
        for worker in range(pool.size):
            self._queue.worker_replaced(worker, pool.size)
        for number, pending in enumerate(pending_tasks if alone is None else [alone]):
            self._submit(pending, (number if pending.pin is None else pending.pin) % pool.size)

    def _recover(self, death: WorkerDeath) -> str:
        description = self._crashes.examine(death)
        if not self._queue.replayable:
            raise RuntimeError(
                f"{description}. The dataset is an iterator, so a new worker can't read the lost "
                "batches again. Pass an object whose __iter__ starts the stream afresh."
            )
        self._queue.worker_replaced(death.worker, self._pool.size)
        for pending in death.pending_tasks:
            if not self._pool.statuses.is_cancelled(pending.task.id):
                self._submit(pending, death.worker)
        return description

    def _report_stall(self, seconds: float) -> None:
        description = describe_stall(self._pool, self._queue.awaited())
        self._monitor.recorder.fault(f"No batch for {seconds:.3g} s. {description.splitlines()[0]}")
        if timeout := self._options.timeout:
            raise LoaderTimeout(f"DataLoader timed out after {timeout} seconds. {description}")
        _log.warning("No batch for %.3g s. The loader is still waiting. %s", seconds, description)

    def _cancel(self) -> None:
        """Make the workers skip every task that they have been given so far."""
        self._drop_following()
        if self._pools.pool is not None:
            self._pools.pool.cancel_through(next(task_ids))

    def _drop_following(self) -> None:
        if self.following is not None:
            self.following.drop_pending()
        self.following = None
