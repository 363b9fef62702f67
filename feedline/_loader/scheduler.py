"""Keeps the workers supplied with a feed's tasks, as the tuner says.

It has no thread of its own. It runs inside `next()`, and leaves enough tasks queued for the workers
to be busy throughout the trainer's step.
"""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable
from time import perf_counter, sleep
from typing import Any

from feedline._autotune.measures import PoolState
from feedline._collate import is_plain
from feedline._errors import LoaderTimeout, Unsendable, summary, with_descriptor_advice
from feedline._loader import findings
from feedline._loader.crew import Crew
from feedline._loader.feed import Feed, task_ids
from feedline._loader.lane_feed import LaneFeed
from feedline._loader.options import Options
from feedline._loader.pilot import Pilot
from feedline._loader.recovery import Coroner, describe_stall
from feedline._loader.retries import Retries, failures_in
from feedline._ranks import jax_is_running
from feedline._transport.arena import why_unsupported
from feedline._workers.pool import Death, Pool, Ticket
from feedline._workers.tasks import Job
from feedline.datasets._traits import traits

STALL = 60.0  # Seconds of waiting for one batch after which we say what is holding it up.
_LONGEST_SLEEP = 0.25  # Neither close() nor, on Windows, Ctrl-C wakes a wait.

_log = logging.getLogger("feedline")


class OutOfTime(Exception):
    """The scheduler's `give_up_at` has passed."""


class Closed(RuntimeError):
    def __str__(self) -> str:
        return "This iterator was closed or interrupted before its end. Iterate the loader again."


class Scheduler:
    _pool: Pool[Any]

    def __init__(self, options: Options, pilot: Pilot) -> None:
        self._options, self._pilot, self._tuner = options, pilot, pilot.tuner
        self._crew, self._coroner = Crew(options), Coroner()
        self._retries, self._restarted_at = Retries(), -math.inf
        self._open_following: Callable[[], Feed | None] | None = None
        self.following: Feed | None = None  # The next epoch, if it was started early.
        self.blocked = 0.0  # Seconds asleep, for the caller to read and reset.
        self.give_up_at = math.inf
        self.closing = False  # Set by another thread or a signal handler, to end a wait.

    def begin(self, job: Job, feed: Feed, open_following: Callable[[], Feed | None] | None) -> None:
        if self.following not in (None, feed):
            self._cancel()
        self._feed, self._is_stream, self.closing = feed, job.stream is not None, False
        self.following, self._open_following = None, open_following
        try:
            self._crew.begin_epoch(job, self._tuner.settings)
        except Unsendable as error:
            self._fall_back(error)
        if isinstance(feed, LaneFeed):
            feed.earlier_passes = tuple(self._crew.earlier_passes)
        self._follow_settings()
        self._warn_of_fresh_workers()
        self.refill()

    @property
    def job(self) -> Job:
        return self._crew.job

    def take_own_copy(self) -> None:
        """Processes have their copies already, and so do a stream's lanes."""
        if not self._is_stream and {"inline", "thread"} & {*self._pilot.choices.kinds}:
            self._crew.job = self.job.with_copy()
            self._crew.dismiss()
            self._restart()

    def next_ticket(self) -> Ticket | None:
        """Wait until the feed has a batch to take. None at its end."""
        feed, tuner = self._feed, self._tuner
        patience = self._options.timeout or STALL
        since = now = perf_counter()
        self._collect(0.0)
        while True:
            since = max(since, self._restarted_at)
            if now >= tuner.due:
                self._review(now)
            if (ticket := feed.ready()) is not None or feed.finished:
                return ticket
            if self.closing:
                raise Closed
            if now >= self.give_up_at:
                raise OutOfTime
            if now >= since + patience and self._pool.kind != "inline":
                self._report_stall(now - since)
                patience = math.inf
            self._top_up()
            if self._pool.busy and feed.ready() is None:
                wake = min(since + patience, tuner.due, self.give_up_at)
                before = perf_counter()
                self._collect(min(max(wake - before, 1e-3), _LONGEST_SLEEP))
                now = perf_counter()
                self.blocked += now - before
            else:
                self._collect(0.0)
                now = perf_counter()

    def poll(self) -> Ticket | None:
        """Like `next_ticket`, but None rather than wait."""
        self._collect(0.0)
        return self._feed.ready()

    def refill(self) -> None:
        """Hand out what there is room for. Inline loading waits until a batch is asked for."""
        if self._pool.kind != "inline":
            self._top_up(eager=True)

    def end(self, complete: bool) -> None:
        """Leave the epoch, keeping what the next one can use."""
        self._open_following = self._retries.alone = None
        if (
            isinstance(self._feed, LaneFeed)
            and self.job.seed_worker
            and self._pool.kind != "inline"
        ):
            self._crew.earlier_passes.append(self._feed.issued)
        if not complete:
            self._feed.abandon()
        if not complete or self._is_stream:
            self._feed.drop_tickets()
            # What a worker that is seeded once draws next depends on all that it was given.
            if not (self._options.in_turn and self._options.persistent_workers):
                self._cancel()
        self._crew.end_epoch(complete)

    def close(self) -> None:
        self._open_following = None
        self._cancel()
        self._crew.close()

    def pool_state(self) -> PoolState:
        workers = [] if self._pool.kind == "inline" else list(self._pool.workers.values())
        return PoolState(
            workers=self._pool.size if workers else 0,
            starting=sum(not worker.ready for worker in workers),
            pids=tuple(worker.pid for worker in workers if worker.pid),
            slot_bytes=self._crew.arena.nbytes if self._crew.arena else 0,
            room=self._pool.room(),
        )

    def _top_up(self, eager: bool = False) -> None:
        feed, (kind, _, depth, group) = self._feed, self._tuner.settings
        if self._retries.alone is not None:
            return
        if kind != self._pool.kind and not self._is_stream:
            if self._pool.busy:
                return
            self._follow_settings()
        pool = self._pool
        if pool.kind == "inline":
            if feed.starved and not eager and (ticket := feed.issue(group, 0)):
                self._submit(ticket, 0)
            return

        queue, pinned = self._tuner.queue, self._options.in_turn or self._is_stream
        while feed.starved or self._ahead() < depth:
            if (worker := 0 if pinned else pool.least_loaded(queue)) is None:
                return
            ticket = feed.issue(group, pool.size) or self._issue_following(group)
            if ticket is None:
                return
            self._submit(ticket, worker if ticket.pin is None else ticket.pin % pool.size)

    def _submit(self, ticket: Ticket, worker: int) -> None:
        if ticket.result is None:  # The feed answers some itself, with an error.
            self._pool.submit(ticket, worker)

    def _ahead(self) -> int:
        return self._feed.ahead + (self.following.ahead if self.following else 0)

    def _issue_following(self, group: int) -> Ticket | None:
        if self._open_following is not None and self._pool.kind in ("process", "remote"):
            self.following, self._open_following = self._open_following(), None
        return self.following.issue(group, self._pool.size) if self.following else None

    def _collect(self, timeout: float) -> None:
        try:
            events = self._pool.collect(timeout)
            stories = [self._recover(event) for event in events if isinstance(event, Death)]
        except Exception as error:
            self._fall_back(error)
            return
        restarted_at = self._restarted_at
        for event in events:
            if isinstance(event, Ticket) and event.result:
                if event.result.items:
                    self._coroner.survived(event.worker)
                self._pilot.task_done(event.worker, event.result)
                if self._pilot.chooses_workers and restarted_at == self._restarted_at:
                    self._check_for_failures(event)
        for story in stories:
            self._pilot.recorder.fault(story)
            warnings.warn(f"{story}, and was replaced", RuntimeWarning, stacklevel=2)

    def _check_for_failures(self, ticket: Ticket) -> None:
        """A task that failed is tried again, in case the number of workers was to blame."""
        pool, retries = self._pool, self._retries
        if pool.cells.is_cancelled(ticket.task.id):
            return
        if self._is_stream:  # Only at its start can a lane be read again at little cost.
            note = ticket.result.items[0][2] if ticket.result and ticket.result.items else None
            error = note.error if note and not ticket.task.start else None
            if error and self._pilot.back_off(f"a lane began with {summary(error)}"):
                self._restart()
            return
        workers, was_alone = len(pool.workers), ticket is retries.alone
        is_fewest = workers == 1 and pool.kind == self._pilot.fewest_workers().kind
        verdict = retries.judge(ticket, workers, is_fewest)
        if verdict == "too many workers":
            self._pilot.back_off(f"samples raised {retries.error}, and then loaded when retried")
        if verdict == "retry":
            ticket.reset()
            self._submit(ticket, retries.good_worker % pool.size)
        elif verdict != "deliver" or was_alone:
            self._restart(keep=ticket if verdict == "deliver" else None)

    def _review(self, now: float) -> None:
        if self._retries.alone is not None:  # These timings say nothing about the usual pool.
            return
        self._pilot.review(now, self.pool_state())
        if not self._is_stream:
            self._follow_settings()
        if self._crew.arena is not None:
            self._crew.arena.trim(max(0, self._tuner.settings.depth - self._ahead()) + 3)

    def _follow_settings(self) -> None:
        try:
            self._pool = self._crew.follow(self._tuner.settings)
        except Exception as error:
            self._fall_back(error)
        if self._pool.kind == "process":
            self._pilot.recorder.no_shared_memory = "" if self._crew.arena else why_unsupported()
            if not self._pool.forked:
                self._warn_of_fresh_workers()

    def _warn_of_fresh_workers(self) -> None:
        pool, job = self._pool, self.job
        is_forked_for_good = pool.forked and self._options.persistent_workers
        is_switch = self._crew.has_seen_modules and pool.kind == "process" and jax_is_running()
        if is_switch and not is_forked_for_good:
            self._crew.has_seen_modules = False
            if traits(job.dataset).draws or not is_plain(job.collate):
                self._pilot.findings.add([findings.FRESH_INTERPRETERS])

    def _fall_back(self, error: Exception) -> None:
        """The pool can't run. Go on with another, if the user left that choice to us."""
        if isinstance(error, Unsendable):
            goes_on = self._pilot.do_without_processes(str(error))
        else:
            is_local = self._options.executor is None and self._feed.replayable
            goes_on = is_local and self._pilot.back_off(f"a worker failed with {summary(error)}")
        if not goes_on:
            raise with_descriptor_advice(error)
        self._restart()

    def _restart(self, keep: Ticket | None = None) -> None:
        """Replace the workers, and submit again what is unfinished or has failed, but `keep`."""
        self._drop_following()
        pool = self._crew.pool
        if pool is None or self._is_stream or not pool.end_workers():
            self._crew.dismiss()
        alone, tickets = self._retries.alone, self._feed.tickets()
        if alone not in tickets:  # It belonged to the next epoch, which will now start afresh.
            alone = self._retries.alone = None
        for ticket in tickets:
            is_pending = ticket.worker >= 0 and not ticket.taken and ticket is not keep
            if is_pending and (self._is_stream or failures_in(ticket)):
                ticket.reset()
            ticket.attempts = ticket.attempts if ticket is alone else []
        if alone is not None:
            sleep(self._retries.pause)
        try:
            settings = self._tuner.settings if alone is None else self._pilot.fewest_workers()
            self._pool = pool = self._crew.follow(settings)
        except Exception as error:
            self._fall_back(error)
            return
        self._restarted_at = perf_counter()
        for worker in range(pool.size):
            self._feed.rehost(worker, pool.size)
        for number, ticket in enumerate(tickets if alone is None else [alone]):
            self._submit(ticket, (number if ticket.pin is None else ticket.pin) % pool.size)

    def _recover(self, death: Death) -> str:
        story = self._coroner.examine(death)
        if not self._feed.replayable:
            raise RuntimeError(f"{story}. The dataset is an iterator, so it can't be replayed.")
        self._feed.rehost(death.worker, self._pool.size)
        for ticket in death.tickets:
            if not self._pool.cells.is_cancelled(ticket.task.id):
                self._submit(ticket, death.worker)
        return story

    def _report_stall(self, seconds: float) -> None:
        story = describe_stall(self._pool, self._feed.awaited())
        self._pilot.recorder.fault(f"No batch for {seconds:.3g} s. {story.splitlines()[0]}")
        if timeout := self._options.timeout:
            raise LoaderTimeout(f"DataLoader timed out after {timeout} seconds. {story}")
        _log.warning("No batch for %.3g s, and still waiting. %s", seconds, story)

    def _cancel(self) -> None:
        """Workers skip whatever they have been given so far."""
        self._drop_following()
        if self._crew.pool is not None:
            self._crew.pool.cells.cancel_through(next(task_ids))

    def _drop_following(self) -> None:
        if self.following is not None:
            self.following.drop_tickets()
        self.following = None
