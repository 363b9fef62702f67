"""Decides the kind and the number of workers. It reads no clock and makes no system call.

The number needed is a batch's cost divided by the loop's pace, so the policy goes straight there.
That ignores saturated storage, the GIL, and a step that needs the cores. So each change is an
experiment, and one that gains nothing is undone and remembered.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from feedline._autotune.backoff import Backoff
from feedline._autotune.budget import Budget
from feedline._autotune.experiment import GAIN, STARVED, Experiment, ExperimentAmongRanks, period
from feedline._autotune.measures import Kind, Settings
from feedline._autotune.window import Window
from feedline._system.units import count, duration, number, percent

_HEADROOM = 1.1
_NEVER_IDLE = 0.95  # the share of their time that workers are busy
PATIENCE = 1.5  # seconds of timings needed for any move but adding workers that are lacking
_STEADY = 0.4  # seconds
_HANDOVER = 15e-6  # about what the loop pays for a small batch that a worker made
_GIL_FULL = 0.6  # cores' worth of Python at which threads start to queue


class Move(NamedTuple):
    kind: Kind
    workers: int
    reason: str


def pool_of(kind: Kind, workers: int) -> str:
    if kind == "inline":
        return "loading inline"
    return count(workers, "thread" if kind == "thread" else "worker")


class Policy:
    """Looks at each window of timings, and may answer with a move to another pool."""

    def __init__(self, budget: Budget) -> None:
        self.limit: str | None = None
        self.patience = PATIENCE
        self._budget = budget
        self._backoff = Backoff()
        self.experiment: Experiment | None = None
        self._evidence: list[Window] = []  # since the last move, or the last review of it
        self._uncontended_cost = math.inf  # a batch's cost before workers got in each other's way
        self._may_have_overshot = False  # The latest growth has made loading far slower.

    def interrupt(self) -> None:
        """Drop the experiment under way, and the timings collected so far."""
        self.experiment, self._evidence, self._may_have_overshot = None, [], False

    def decide(self, current: Settings, w: Window) -> Move | None:
        self._backoff.now += w.seconds
        if experiment := self.experiment:
            experiment.after = w = experiment.after + w
            keep = experiment.verdict(current)
            if keep is None:
                return None
            self.interrupt()
            if not keep:
                return self._undo(experiment, current)
            self._keep(experiment, current)

        if current.kind == "inline":
            self._uncontended_cost = w.cost
            return self._leave_inline(current, w)
        self._uncontended_cost = min(self._uncontended_cost, w.cost * (1 + 2 * w.error))
        if not experiment:  # An experiment's timings include the wait for new workers.
            self._evidence.append(w)
        if self._may_have_overshot:  # Try fewer workers before more, once the timings are steady.
            if (steady := sum(self._evidence, Window())).seconds < _STEADY:
                return None
            self._may_have_overshot = False
            if steady.blocked_share > STARVED and (move := self._try_fewer(current, steady)):
                return move
        short = self._need(w) > current.workers * (1 + min(0.5, w.error + 2 * w.step_error))
        is_starved, holds_up_ranks = w.blocked_share > STARVED, self._may_hold_up_ranks(current, w)
        if not (is_starved or holds_up_ranks):
            self.limit = None
        elif (short or holds_up_ranks) and (move := self._speed_up(current, w)):
            return move
        return self._review_evidence(current)

    def _review_evidence(self, current: Settings) -> Move | None:
        """Consider the moves that can wait for a second or two of timings."""
        windows = self._evidence
        if sum(w.seconds for w in windows) < self.patience:
            return None
        w = sum(windows, Window())
        if w.delivered < 8 and len(windows) < 4:
            return None
        self.interrupt()
        if move := self._go_inline(current, w):
            return move
        # One long wait, such as for a slow sample, doesn't show a lack of workers.
        one_off = max(window.blocked for window in windows) if len(windows) > 1 else 0
        if w.blocked - one_off <= STARVED * w.seconds:
            # The earlier timings may date from when another rank was holding the loop up.
            later = sum(windows[len(windows) // 2 :], Window())
            return self._shrink(current, max(w, later, key=self._need))
        return self._speed_up(current, w) or self._try_fewer(current, w)

    def _leave_inline(self, current: Settings, w: Window) -> Move | None:
        self.limit = None
        if w.cost <= 2 * _HANDOVER or w.waiting <= STARVED * w.seconds:
            return None
        waits = w.cpu < w.cost / 2
        kinds: list[Kind] = ["thread", "process"] if waits else ["process", "thread"]
        for kind in kinds:
            if self._may_try(kind, w):
                workers = self._size(kind, w.cost / w.pace(), w.cpu / w.cost, w, 0)
                doing = "waiting" if waits else "computing"
                reason = f"a batch takes {duration(w.cost)} to load, mostly {doing}"
                return self._try(current, w, Move(kind, workers, reason))
        if len(self._budget.choices.kinds) > 1:
            self.limit = "workers were no faster"
        return None

    def _go_inline(self, current: Settings, w: Window) -> Move | None:
        cheap = w.cost <= _HANDOVER or (w.pace(inline=True) + w.cost) * GAIN < w.period
        if not (cheap and self._may_try("inline", w)):
            return None
        reason = f"loading a batch takes {duration(w.cost)}, less than getting it from a worker"
        return self._try(current, w, Move("inline", 0, reason))

    def _speed_up(self, current: Settings, w: Window) -> Move | None:
        kind, now = current.kind, current.workers
        cap, self.limit = self._budget.cap(kind, w.cpu / w.cost)
        busy = (w.cpu + (w.waiting - w.blocked) / w.delivered) / period(w, current)  # in cores
        if cap > now and kind != "remote" and busy > 0.92 * self._budget.cores:
            cap, self.limit = now, "cores"
        if move := self._change_kind(current, w, capped=cap <= now):
            return self._try(current, w, move)

        wanted = self._size(kind, self._need(w), w.cpu / w.cost, w, now)
        if wanted <= now:  # There are enough workers on average, and yet the loop waits.
            wanted = self._fit_lanes(now + math.ceil(now / 4))
        reason = f"{_waited(w)}: {_costs(w)}"
        if self._may_hold_up_ranks(current, w):
            # The timings can't say how many are needed. Ranks that all double stay equal, so none
            # takes another's share of the storage. Remote workers start too slowly for small steps.
            wanted = max(self._fit_lanes(2 * now), wanted if kind == "remote" else 0)
            reason = f"the workers are never idle, so all ranks may be waiting: {_costs(w)}"
        wanted = min(wanted, cap)
        if wanted <= now or (wanted < 1.1 * now and self._need(w) > cap):
            return None
        if failed := self._backoff.failed_count("more", w):  # Go only part of the way there.
            wanted = min(wanted, self._fit_lanes(round(math.sqrt(now * failed))))
            if not 1.2 * now <= wanted < failed:
                self.limit = "more workers were no faster"
                return None
        elif failed := self._backoff.failed_count("more", w, even_expired=True):
            wanted = min(wanted, self._fit_lanes(max(failed, math.ceil(1.5 * now))))
        self.limit = None
        self._backoff.record("fewer", now, w)
        return self._try(current, w, Move(kind, wanted, reason))

    def _change_kind(self, current: Settings, w: Window, capped: bool) -> Move | None:
        kind: Kind
        if current.kind == "thread":
            # Their cost includes any wait for the GIL, which processes wouldn't have.
            kind, cost, cores = "process", max(w.cpu, self._uncontended_cost), self._budget.cores
            suits = w.cpu / period(w, current) > _GIL_FULL
            why = "threads may be queueing for the GIL"
        else:
            kind, cost, cores, suits = "thread", w.cost, _GIL_FULL, capped
            why = "workers mostly wait, which threads do in less memory"
        if not (suits and self._may_try(kind, w)):
            return None
        workers = self._size(kind, cost / w.pace(), w.cpu / cost, w, current.workers)
        if 1.25 * max(w.pace(), cost / workers, w.cpu / cores) > period(w, current):
            return None
        return Move(kind, workers, f"{_waited(w)}, and {why}")

    def _shrink(self, current: Settings, w: Window) -> Move | None:
        """Remove workers that a fed loop doesn't need."""
        # Among ranks, workers have to stay visibly idle, or `_may_hold_up_ranks` would add more.
        need = self._need(w) / (_NEVER_IDLE if self._budget.has_other_ranks else 1)
        too_few = self._backoff.failed_count("fewer", w) or 0
        wanted = self._fit_lanes(max(_enough(need, w.spread, 2 * w.error), too_few + 1))
        if wanted >= current.workers:
            return None
        if not self._budget.has_other_ranks:  # Another rank's workers may still be in the way.
            self._uncontended_cost = math.inf
        reason = f"{_costs(w)}, so {pool_of(current.kind, wanted)} can keep the loop fed"
        return Move(current.kind, wanted, reason)

    def _try_fewer(self, current: Settings, w: Window) -> Move | None:
        """Try fewer workers for a loop that waits anyway, if fewer might load as fast."""
        kind, now = current.kind, current.workers
        cap, why = self._budget.cap(kind, w.cpu / w.cost)
        if why == "cores" and now > 1.5 * cap:
            reason = f"loading is limited by the {number(self._budget.cores)} cores that it may use"
            return Move(kind, cap, reason)
        # A rank that gave up workers alone would only lose its share of what they compete for.
        if self._backoff.failed_count("trim", w) or self._budget.has_other_ranks:
            return None
        busy = self._need(w) * w.pace() / period(w, current)
        # So many would load as much if they weren't slowing each other down.
        useful = busy * min(1, self._uncontended_cost / w.cost)
        wanted = self._fit_lanes(max(_enough(useful, w.spread), now // 4))
        if wanted > 0.75 * now:
            return None
        reason = f"{pool_of(kind, now)} sit idle or slow each other down, so fewer may be as fast"
        return self._try(current, w, Move(kind, wanted, reason))

    def _may_hold_up_ranks(self, current: Settings, w: Window) -> bool:
        """Ranks wait for each other within the step, so one that looks fed may be slowed by data.

        If all are short of workers, each sees a long step that its workers can just keep up with.
        """
        busy_share = w.wall / w.loaded / w.pace() / current.workers
        return self._budget.has_other_ranks and busy_share > _NEVER_IDLE + w.error

    def _need(self, w: Window) -> float:
        """The number of workers that the loop would keep busy."""
        # With a fixed prefetch_factor, only more workers get far enough ahead of a slow task.
        factor = self._budget.choices.prefetch_factor or math.inf
        return max(w.cost, w.longest_task / factor) / w.pace()

    def _size(self, kind: Kind, need: float, cpu_share: float, w: Window, now: int) -> int:
        """The count that meets `need`, within the budget and not too far above `now`."""
        doubt = min(0.25, 2 * (w.error + w.step_error))
        wanted = self._fit_lanes(min(_enough(need, w.spread, doubt), max(64, 16 * now)))
        return min(wanted, self._budget.cap(kind, cpu_share).workers)

    def _fit_lanes(self, workers: int) -> int:
        """Lanes take turns, so a stream is as slow as the worker that hosts the most of them."""
        lanes = self._budget.choices.lanes
        return math.ceil(lanes / max(1, lanes // workers)) if lanes else workers

    def _may_try(self, kind: Kind, w: Window) -> bool:
        allowed = kind in self._budget.choices.kinds
        return allowed and self._backoff.failed_count(kind, w) is None

    def _try(self, current: Settings, w: Window, move: Move) -> Move:
        self.interrupt()
        if self._budget.has_other_ranks and move.kind == current.kind:
            self.experiment = ExperimentAmongRanks(current, w, Window(), self._uncontended_cost)
        else:
            self.experiment = Experiment(current, w)
        return move

    def _keep(self, experiment: Experiment, current: Settings) -> None:
        old, w = experiment.old, experiment.after
        if current.kind == old.kind and current.workers < old.workers:
            self._backoff.record("more", current.workers, w)
        elif current.workers > old.workers:
            if w.cost > 1.5 * experiment.before.cost:
                # It is faster, but the workers slow each other down, so grow in smaller steps.
                self._backoff.record("more", 4 * current.workers, w)
            self._may_have_overshot = w.cost > 1.4 * self._uncontended_cost

    def _undo(self, experiment: Experiment, current: Settings) -> Move:
        old, w = experiment.old, experiment.before
        before, after = experiment.periods(current)
        if current.kind != old.kind:
            self._backoff.record(current.kind, current.workers, w)
        elif current.workers < old.workers:
            self._backoff.record("trim", current.workers, w)
            self._uncontended_cost = math.inf  # Contention was not why the cost rose.
        else:
            # If many more workers did harm, a few more may help. If they did nothing, none will.
            hurt = after > GAIN * before
            self._backoff.record("more", current.workers if hurt else old.workers, w)
        reason = (
            f"{pool_of(current.kind, current.workers)} did not help: a batch every "
            f"{duration(after)}, against {duration(before)} before"
        )
        return Move(old.kind, old.workers, reason)


def _enough(need: float, spread: float, doubt: float = 0.0) -> int:
    """Workers for an average load of `need`, with more to spare where costs are uneven."""
    uneven = min(need, 0.4 * spread * math.sqrt(need))
    return max(1, math.ceil(max(need * _HEADROOM, need * (1 + doubt) + uneven)))


def _waited(w: Window) -> str:
    return f"the loop waited {percent(w.blocked_share)} of the time"


def _costs(w: Window) -> str:
    return f"a batch takes {duration(w.cost)} to load and {duration(w.pace())} to use"
