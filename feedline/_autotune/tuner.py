"""The tuner takes windows of timings from the meter, and asks the policy about each."""

from __future__ import annotations

import math
from collections.abc import Callable

from feedline._autotune.budget import MB, Budget
from feedline._autotune.experiment import STARVED
from feedline._autotune.host import Host
from feedline._autotune.measures import Choices, Kind, LoopTiming, PoolState, Settings, TaskTiming
from feedline._autotune.meter import Meter
from feedline._autotune.policy import PATIENCE, Move, Policy, pool_of
from feedline._autotune.prefetch import Prefetch
from feedline._autotune.window import Window

_QUICK = 0.03  # seconds between reviews just after a change
_QUICK_IF_FED = 0.1
_SLOW = 0.3  # seconds between later reviews
_SLOW_IF_FED = 0.75  # With memory to spare, reviews are most of a fed loop's wait.
_AMPLE = 1.5  # seconds between checks of memory, while there is plenty
_MOST_PATIENCE = 60.0
_FRESH_BYTES = 16 * MB
_FIRST_AMONG_RANKS = 32  # the most workers to start with
_POOLED: tuple[Kind, ...] = ("process", "thread", "remote")  # in the order to start with


class Tuner:
    """Chooses one loader's settings while it runs, and keeps what it learns across epochs.

    It has no thread: the loader passes timings to `task_done` and `delivered`, and calls `review`
    once `due` has passed. It follows `settings` after each `review` and `begin_epoch`.
    """

    def __init__(
        self,
        choices: Choices,
        on_decision: Callable[[Settings, str], None],
        host: Host | None = None,
    ) -> None:
        self.due = 0.0
        self._on_decision = on_decision
        self._host = host or Host()
        self._budget = Budget(choices, self._host.cores(), open_files=self._host.open_files())
        self._budget.has_other_ranks = self._host.has_other_ranks()
        self._policy = Policy(self._budget)
        self._prefetch = Prefetch(self._budget)
        self._meter = Meter()
        # `next()` only queues its timings. They are summed together, which is cheaper, when needed.
        self._timings: list[TaskTiming | LoopTiming] = []
        self.task_done = self.delivered = self._timings.append
        self.queue = choices.prefetch_factor or self._prefetch.queue  # the most tasks per worker
        self.small_batches = True
        self._starved = True
        self._changed_at = self._check_host_at = -math.inf
        self._worker_measured = False
        self._starting_since: float | None = None
        self._warm_bytes = 0  # of slots that have been written to

        kind, workers, reason = self._first_pool()
        self.settings = self._prefetch.fit(kind, workers, None)[0]
        on_decision(self.settings, reason)

    @property
    def limit(self) -> str | None:
        """What stops the pool from growing right now, in a few words."""
        return "num_workers" if self._budget.choices.workers is not None else self._policy.limit

    @property
    def tasks_at_once(self) -> int:
        """How many finished tasks the loop may take in together, which costs it less."""
        return 1 if self._policy.experiment else self._prefetch.tasks_at_once(self.settings)

    @property
    def worker_bytes(self) -> int | None:
        """The private memory of one worker process, as last measured."""
        return self._budget.worker_bytes

    def begin_epoch(self, now: float, steps: int | None, room: int | None = None) -> None:
        self._sum_timings()
        self._budget.steps, self._budget.room = steps, room or self._budget.room
        self._budget.has_other_ranks = self._host.has_other_ranks()  # It may have joined since.
        if self._changed_at == -math.inf:
            self._changed_at = now
        if epochs := self._meter.end_epoch(stream=self._stream):
            self._observe(epochs)
            self._apply(now, self._decide(epochs))
        self._enforce_cap(now)
        self._meter.begin_epoch(self.settings.workers)
        self.due = now + _QUICK

    def review(self, now: float, pool: PoolState) -> None:
        self._sum_timings()
        self._budget.room = pool.room
        unstarted = max(0, self.settings.workers - pool.workers)  # A pool grows a few at a time.
        pool = pool._replace(starting=pool.starting + unstarted)
        self._note_start_up(now, pool)
        if pool.slot_bytes > self._warm_bytes + _FRESH_BYTES:
            # Filling new memory can take many times a batch's cost, and look like slow storage.
            self._warm_bytes = pool.slot_bytes
            self._meter.restart()
        window = self._meter.take(self.settings.workers)
        # A worker shows its true size only once it has worked, and more may be about to follow.
        urgent = window is not None and not self._worker_measured
        if urgent or now >= self._check_host_at:
            self._check_host(now, pool, urgent)
        if not self._stream and self._enforce_cap(now):
            window = None
        if window:
            self._observe(window)
            may_move = not (self._meter.by_epoch or pool.starting)
            self._apply(now, self._decide(window) if may_move else None)
        fed = not (self._starved or self._policy.experiment)
        if pool.workers < self.settings.workers:
            self.due = now + _QUICK
        elif now < self._changed_at + 1:
            self.due = now + (_QUICK_IF_FED if fed else _QUICK)
        else:
            self.due = now + (_SLOW_IF_FED if fed and self._check_host_at > now + _SLOW else _SLOW)

    def restrict(self, choices: Choices, reason: str) -> None:
        """Carry on under different choices."""
        self._sum_timings()
        self._budget.choices, self.queue = choices, choices.prefetch_factor or self._prefetch.queue
        self._policy = Policy(self._budget)
        kind, workers = self.settings[:2]
        if choices.workers is not None or kind not in choices.kinds or choices.max_workers == 0:
            kind, workers, _ = self._first_pool()
        workers = workers if choices.workers else min(workers, self._budget.hard_cap(kind).workers)
        self.settings = self._prefetch.fit(kind, workers, self.settings)[0]
        self._meter.changed(self.settings.depth)
        self._on_decision(self.settings, reason)

    @property
    def _stream(self) -> bool:
        return self._budget.choices.lanes is not None

    def _sum_timings(self) -> None:
        timings = self._timings.copy()
        del self._timings[: len(timings)]  # Another thread's iterator may have appended since.
        self._meter.add(timings)

    def _note_start_up(self, now: float, pool: PoolState) -> None:
        """A pool is judged only on what follows the arrival of its last worker."""
        since = self._starting_since
        if pool.starting and since is None:
            self._starting_since = now
        elif not pool.starting and since is not None:
            self._starting_since, self._changed_at = None, now
            self._meter.restart(pool.workers if self._policy.experiment else 0)
            if self._budget.choices.remote:  # Keep workers longer if they are slow to start.
                self._policy.patience = min(max(PATIENCE, 10 * (now - since)), _MOST_PATIENCE)

    def _first_pool(self) -> Move:
        choices = self._budget.choices
        cores = math.ceil(self._budget.cores)
        pooled = [kind for kind in _POOLED if kind in choices.kinds]
        most = choices.max_workers if choices.workers is None else choices.workers
        if most == 0 or not pooled:
            return Move("inline", 0, "loading inline, with no workers")
        kind = pooled[0]
        if choices.workers is not None:
            return Move(kind, choices.workers, f"{pool_of(kind, choices.workers)}, as asked")
        if choices.lanes is not None:
            # The count may never get to change, so allow for lanes that wait on storage.
            workers = choices.lanes if choices.remote else min(choices.lanes, 4 * cores)
        elif "inline" in choices.kinds:
            return Move("inline", 0, "starting inline, to see what a batch costs")
        elif choices.remote:
            workers = 2
        else:
            # A step's true length shows only once every rank is fed, so ranks start with plenty.
            workers = min(cores, _FIRST_AMONG_RANKS if self._budget.has_other_ranks else 2)
        workers = min(workers, self._budget.hard_cap(kind, growing=True).workers)
        return Move(kind, workers, f"starting with {pool_of(kind, workers)}")

    def _observe(self, window: Window) -> None:
        self._budget.batch_bytes = window.batch_bytes
        self._starved = window.blocked_share > STARVED
        window.inline = self.settings.kind == "inline"
        self._prefetch.observe(window)
        self.queue = self._budget.choices.prefetch_factor or self._prefetch.queue
        self.small_batches = window.batch_bytes < MB / 4

    def _decide(self, window: Window) -> Move | None:
        choices, current = self._budget.choices, self.settings
        if choices.workers is not None or choices.max_workers == 0:
            return None
        # Timings from tasks of the wrong size say little about the workers that are needed.
        if self._prefetch.fit(current.kind, current.workers, current)[0].group >= 4 * current.group:
            return None
        return self._policy.decide(current, window)

    def _enforce_cap(self, now: float) -> bool:
        """Shrink the pool at once if it is over a limit. Return whether it was."""
        kind, workers = self.settings[:2]
        if self._budget.choices.workers or workers <= self._budget.hard_cap(kind).workers:
            return False
        workers, why = self._budget.hard_cap(kind, growing=True)
        self._policy.interrupt()
        self._policy.limit = why
        self._apply(now, Move(kind, workers, f"limited by {why}"))
        return True

    def _apply(self, now: float, move: Move | None) -> None:
        old = self.settings
        kind, workers = (move or old)[:2]
        self.settings, reason = self._prefetch.fit(kind, workers, old)
        if self.settings == old:
            return
        self._prefetch.changed(old, self.settings)
        if move or not old.group / 2 < self.settings.group < old.group * 2:
            self._changed_at = now
            self._worker_measured &= kind == old.kind and workers <= old.workers
            # Tasks that have turned out too long hold up the order until they are through.
            overlong = self._starved and self.settings.group <= old.group / 2
            self._meter.changed(self._tasks_to_skip(old), 2 * old.workers + 1 if overlong else 0)
        self._on_decision(self.settings, move.reason if move else reason)

    def _tasks_to_skip(self, old: Settings) -> int:
        """How many more tasks will have timings that the `old` settings affect."""
        kind, workers = self.settings[:2]
        if kind == old.kind and workers >= old.workers:
            return workers
        # Busy workers on their way out crowd the rest until they have finished their queues.
        return workers + 2 * old.workers if kind != old.kind or self._starved else 0

    def _check_host(self, now: float, pool: PoolState, urgent: bool) -> None:
        budget = self._budget
        budget.worker_bytes = self._host.worker_bytes(pool.pids, urgent)
        budget.spare = self._host.spare_memory()
        if urgent:
            budget.cores, budget.share = self._host.cores(), self._host.memory_share()
        budget.used = len(pool.pids) * (budget.worker_bytes or 0) + pool.slot_bytes
        self._worker_measured |= urgent
        ample = budget.spare > 4 * budget.used and budget.choices.memory_limit is None
        self._check_host_at = now + (_AMPLE if ample else _SLOW)
