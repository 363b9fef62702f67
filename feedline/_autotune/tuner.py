"""The online tuner: takes windows of timings from the meter, and asks the policy about each."""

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
_BRISK = 0.1  # or if that left the loop fed
_SLOW = 0.3  # and otherwise
_IDLE = 0.75  # or while the loop is fed and memory is ample, when reviews are most of its wait
_AMPLE = 1.5  # between looks at memory, while there is plenty
_MOST_PATIENCE = 60.0
_FRESH_BYTES = 16 * MB
_POOLED: tuple[Kind, ...] = ("process", "thread", "remote")  # in the order to start with


class Tuner:
    """Chooses one loader's settings while it runs, and keeps what it learns across epochs.

    It has no thread: the scheduler reports timings, calls `review` once `due` has passed, and
    follows `settings` after that and after `begin_epoch`.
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
        self._policy = Policy(self._budget)
        self._prefetch = Prefetch(self._budget)
        self._meter = Meter()
        self._starved = True
        self._changed_at = self._look_at = -math.inf
        self._weighed = False
        self._starting_since: float | None = None
        self._warm_bytes = 0  # of slots that have been written to

        kind, workers, reason = self._opening()
        self.settings = self._prefetch.fit(kind, workers, None)[0]
        on_decision(self.settings, reason)

    @property
    def limit(self) -> str | None:
        """What stops the pool from growing right now, in a few words."""
        return "num_workers" if self._budget.choices.workers is not None else self._policy.limit

    @property
    def worker_bytes(self) -> int | None:
        """The private memory of one worker process, as last measured."""
        return self._budget.worker_bytes

    @property
    def queue(self) -> int:
        """The most tasks that one worker should hold."""
        return self._budget.choices.prefetch_factor or self._prefetch.queue

    @property
    def small_batches(self) -> bool:
        return self._budget.batch_bytes < MB / 4

    def begin_epoch(self, now: float, steps: int | None, room: int | None = None) -> None:
        self._budget.steps, self._budget.room = steps, room or self._budget.room
        if self._changed_at == -math.inf:
            self._changed_at = now
        if epochs := self._meter.next_epoch(stream=self._stream):
            self._observe(epochs)
            self._apply(now, self._decide(epochs))
        self._enforce(now)
        self._meter.begin(self.settings.workers)
        self.due = now + _QUICK

    def task_done(self, timing: TaskTiming) -> None:
        self._meter.task_done(timing)

    def delivered(self, timing: LoopTiming) -> None:
        self._meter.delivered(timing)

    def review(self, now: float, pool: PoolState) -> None:
        self._budget.room = pool.room
        self._note_start_up(now, pool)
        self._note_fresh_slots(pool)
        window = self._meter.take(self.settings.workers)
        # A worker shows its true size only once it has worked, and more may be about to follow.
        urgent = window is not None and not self._weighed
        if urgent or now >= self._look_at:
            self._look_at_host(now, pool, urgent)
        if not self._stream and self._enforce(now):
            window = None
        if window:
            self._observe(window)
            self._apply(
                now, None if self._meter.by_epoch or pool.starting else self._decide(window)
            )
        calm = not (self._starved or self._policy.trying) and self._look_at > now + _SLOW
        if now < self._changed_at + 1:
            self.due = now + (_QUICK if self._starved or self._policy.trying else _BRISK)
        else:
            self.due = now + (_IDLE if calm else _SLOW)

    def restrict(self, choices: Choices, reason: str) -> None:
        """Carries on under different choices."""
        self._budget.choices = choices
        self._policy = Policy(self._budget)
        kind, workers = self.settings[:2]
        if choices.workers is not None or kind not in choices.kinds or choices.max_workers == 0:
            kind, workers, _ = self._opening()
        workers = workers if choices.workers else min(workers, self._budget.hard_cap(kind).workers)
        self.settings = self._prefetch.fit(kind, workers, self.settings)[0]
        self._meter.changed(self.settings.depth)
        self._on_decision(self.settings, reason)

    @property
    def _stream(self) -> bool:
        return self._budget.choices.lanes is not None

    def _note_start_up(self, now: float, pool: PoolState) -> None:
        """A pool is judged only on what follows the arrival of its last worker."""
        since = self._starting_since
        if pool.starting and since is None:
            self._starting_since = now
        elif not pool.starting and since is not None:
            self._starting_since, self._changed_at = None, now
            self._meter.skip(pool.workers if self._policy.trying else 0)
            if self._budget.choices.remote:  # a worker that is slow to get is slow to be let go
                self._policy.patience = min(max(PATIENCE, 10 * (now - since)), _MOST_PATIENCE)

    def _note_fresh_slots(self, pool: PoolState) -> None:
        """Filling new memory can take many times a batch's cost, and look like slow storage."""
        if pool.slot_bytes > self._warm_bytes + _FRESH_BYTES:
            self._warm_bytes = pool.slot_bytes
            self._meter.restart()

    def _opening(self) -> Move:
        choices = self._budget.choices
        cores = math.ceil(self._budget.cores)
        pooled = [kind for kind in _POOLED if kind in choices.kinds]
        if (
            choices.workers == 0
            or not pooled
            or (choices.workers, choices.max_workers) == (None, 0)
        ):
            return Move("inline", 0, "loading inline, with no workers")
        kind = pooled[0]
        if choices.workers is not None:
            return Move(kind, choices.workers, f"{pool_of(kind, choices.workers)}, as asked")
        if choices.lanes is not None:
            # It may never get to change: err towards enough for lanes that wait on storage.
            workers = choices.lanes if choices.remote else min(choices.lanes, 4 * cores)
        elif "inline" in choices.kinds:
            return Move("inline", 0, "starting inline, to see what a batch costs")
        else:
            workers = 2 if choices.remote else min(2, cores)
        workers = min(workers, self._budget.hard_cap(kind, growing=True).workers)
        return Move(kind, workers, f"starting with {pool_of(kind, workers)}")

    def _observe(self, window: Window) -> None:
        self._budget.batch_bytes = window.batch_bytes
        self._starved = window.blocked_share > STARVED
        self._prefetch.observe(window, self.settings.kind == "inline")

    def _decide(self, window: Window) -> Move | None:
        choices, current = self._budget.choices, self.settings
        if choices.workers is not None or choices.max_workers == 0:
            return None
        # Timings from tasks of the wrong size say little about the workers that are needed.
        if self._prefetch.fit(current.kind, current.workers, current)[0].group >= 4 * current.group:
            return None
        return self._policy.decide(current, window)

    def _enforce(self, now: float) -> bool:
        """Backs off at once from a limit that has been passed."""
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
            self._weighed &= kind == old.kind and workers <= old.workers
            # Tasks that have turned out too long hold up the order until they are through.
            overlong = self._starved and self.settings.group <= old.group / 2
            self._meter.changed(self._aftermath(old), 2 * old.workers + 1 if overlong else 0)
        self._on_decision(self.settings, move.reason if move else reason)

    def _aftermath(self, old: Settings) -> int:
        """How many tasks will still be coloured by the settings just left."""
        kind, workers = self.settings[:2]
        if kind == old.kind and workers >= old.workers:
            return workers
        # Busy workers on their way out crowd the rest until they have finished their queues.
        return workers + 2 * old.workers if kind != old.kind or self._starved else 0

    def _look_at_host(self, now: float, pool: PoolState, urgent: bool) -> None:
        budget = self._budget
        budget.worker_bytes = self._host.worker_bytes(pool.pids, urgent)
        budget.spare = self._host.spare_memory()
        if urgent:
            budget.cores, budget.share = self._host.cores(), self._host.memory_share()
        budget.used = len(pool.pids) * (budget.worker_bytes or 0) + pool.slot_bytes
        self._weighed |= urgent
        ample = budget.spare > 4 * budget.used and budget.choices.memory_limit is None
        self._look_at = now + (_AMPLE if ample else _SLOW)
