"""Which kind of worker, and how many. Pure logic: no clock and no system calls.

Workers needed = a batch's cost / the loop's pace, so the policy jumps straight there. What that
model can't see (saturated storage, the GIL, a step that needs the cores) shows when the jump is
tried, and a jump that bought nothing is undone and remembered.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from feedline._autotune.backoff import Backoff, Load
from feedline._autotune.budget import Budget
from feedline._autotune.experiment import GAIN, STARVED, Experiment, period
from feedline._autotune.measures import Kind, Settings
from feedline._autotune.window import Window
from feedline._system.units import count, duration, number, percent

_HEADROOM = 1.1
PATIENCE = 1.5  # seconds of evidence for anything but a plain shortage of workers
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
    """Turns each window of timings into a move, or none."""

    def __init__(self, budget: Budget) -> None:
        self.limit: str | None = None
        self.patience = PATIENCE
        self._budget = budget
        self._lessons = Backoff()
        self._trial: Experiment | None = None
        self._evidence: list[Window] = []  # since the last move, or the last patient look
        self._uncrowded = math.inf  # a batch's cost before workers got in each other's way

    @property
    def trying(self) -> bool:
        return self._trial is not None

    def interrupt(self) -> None:
        """Drops the comparison under way."""
        self._trial, self._evidence = None, []

    def decide(self, current: Settings, w: Window) -> Move | None:
        self._lessons.age(w.seconds)
        if trial := self._trial:
            trial.after = w = trial.after + w
            keep = trial.verdict(current)
            if keep is None:
                return None
            self.interrupt()
            if not keep:
                return self._undo(trial, current)
            self._keep(trial, current)

        if current.kind == "inline":
            self._uncrowded = w.cost
            return self._leave_inline(current, w)
        self._uncrowded = min(self._uncrowded, w.cost * (1 + 2 * w.error))
        if not trial:  # which includes the wait for the new workers to catch up
            self._evidence.append(w)
        short = self._need(w) > current.workers * (1 + min(0.5, w.error + 2 * w.step_error))
        if w.blocked_share <= STARVED:
            self.limit = None
        elif short and (move := self._speed_up(current, w)):
            return move
        return self._look_back(current)

    def _look_back(self, current: Settings) -> Move | None:
        """The moves that can wait for a second or two of evidence."""
        windows = self._evidence
        if sum(w.seconds for w in windows) < self.patience:
            return None
        w = sum(windows, Window())
        if w.delivered < 8 and len(windows) < 4:
            return None
        self.interrupt()
        if move := self._go_inline(current, w):
            return move
        hiccup = max(window.blocked for window in windows) if len(windows) > 1 else 0
        if w.blocked - hiccup <= STARVED * w.seconds:
            return self._shrink(current, w)
        return self._speed_up(current, w) or self._trim(current, w)

    def _leave_inline(self, current: Settings, w: Window) -> Move | None:
        self.limit = None
        if w.cost <= 2 * _HANDOVER:
            return None
        waits = w.cpu < w.cost / 2
        kinds: list[Kind] = ["thread", "process"] if waits else ["process", "thread"]
        for kind in kinds:
            if self._untried(kind, w, current):
                workers = self._size(kind, w.cost / w.pace(inline=True), w.cpu / w.cost, w, 0)
                doing = "waiting" if waits else "computing"
                reason = f"a batch takes {duration(w.cost)} to load, mostly {doing}"
                return self._try(current, w, Move(kind, workers, reason))
        if len(self._budget.choices.kinds) > 1:
            self.limit = "workers were no faster"
        return None

    def _go_inline(self, current: Settings, w: Window) -> Move | None:
        cheap = w.cost <= _HANDOVER or (w.pace(inline=True) + w.cost) * GAIN < w.period
        if not (cheap and self._untried("inline", w, current)):
            return None
        reason = f"a batch takes {duration(w.cost)} to load, less than it takes to hand over"
        return self._try(current, w, Move("inline", 0, reason))

    def _speed_up(self, current: Settings, w: Window) -> Move | None:
        kind, now, load = current.kind, current.workers, _load(w, current)
        cap, self.limit = self._budget.cap(kind, w.cpu / w.cost)
        busy = (w.cpu + w.overhead) / period(w, current)
        if cap > now and kind != "remote" and busy > 0.92 * self._budget.cores:
            cap, self.limit = now, "cores"
        if move := self._change_kind(current, w, capped=cap <= now):
            return self._try(current, w, move)

        wanted = self._size(kind, self._need(w), w.cpu / w.cost, w, now)
        if wanted <= now:  # enough on average, and yet the loop waits
            wanted = self._even(now + math.ceil(now / 4))
        wanted = min(wanted, cap)
        if wanted <= now or (wanted < 1.1 * now and self._need(w) > cap):
            return None
        if futile := self._lessons.recall("more", load):
            wanted = min(wanted, self._even(round(math.sqrt(now * futile))))
            if not 1.2 * now <= wanted < futile:
                self.limit = "more workers were no faster"
                return None
        elif futile := self._lessons.recall("more", load, lapsed=True):
            wanted = min(wanted, self._even(max(futile, math.ceil(1.5 * now))))
        self.limit = None
        self._lessons.learn("fewer", now, load)
        return self._try(current, w, Move(kind, wanted, f"{_waited(w)}: {_costs(w)}"))

    def _change_kind(self, current: Settings, w: Window, capped: bool) -> Move | None:
        kind: Kind
        if current.kind == "thread":
            # Their cost includes any wait for the GIL, which processes wouldn't have.
            kind, cost, cores = "process", max(w.cpu, self._uncrowded), self._budget.cores
            suits = w.cpu / period(w, current) > _GIL_FULL
            why = "threads may be queueing for the GIL"
        else:
            kind, cost, cores, suits = "thread", w.cost, _GIL_FULL, capped
            why = "workers mostly wait, which threads do in less memory"
        if not (suits and self._untried(kind, w, current)):
            return None
        workers = self._size(kind, cost / w.pace(), w.cpu / cost, w, current.workers)
        if 1.25 * max(w.pace(), cost / workers, w.cpu / cores) > period(w, current):
            return None
        return Move(kind, workers, f"{_waited(w)}, and {why}")

    def _shrink(self, current: Settings, w: Window) -> Move | None:
        """Lets go of workers that a fed loop doesn't need."""
        too_few = self._lessons.recall("fewer", _load(w, current)) or 0
        wanted = self._even(max(_enough(self._need(w), w.spread, 2 * w.error), too_few + 1))
        if wanted >= current.workers:
            return None
        self._uncrowded = math.inf
        reason = f"{_costs(w)}, so {pool_of(current.kind, wanted)} can keep the loop fed"
        return Move(current.kind, wanted, reason)

    def _trim(self, current: Settings, w: Window) -> Move | None:
        """Tries fewer workers for a loop that waits anyway, if fewer could do as much."""
        kind, now, load = current.kind, current.workers, _load(w, current)
        cap, why = self._budget.cap(kind, w.cpu / w.cost)
        if why == "cores" and now > 1.5 * cap:
            reason = f"loading is limited by the {number(self._budget.cores)} cores that it may use"
            return Move(kind, cap, reason)
        if self._lessons.recall("trim", load):
            return None
        could = self._need(w) * w.pace() / period(w, current) * min(1, self._uncrowded / w.cost)
        wanted = self._even(max(_enough(could, w.spread, 2 * w.error), now // 4))
        if wanted > 0.75 * now:
            return None
        reason = f"{pool_of(kind, now)} get in the way of each other or of the step"
        return self._try(current, w, Move(kind, wanted, reason))

    def _need(self, w: Window) -> float:
        """Workers that the loop would keep busy."""
        # With a fixed prefetch_factor, only more workers get far enough ahead of a slow task.
        factor = self._budget.choices.prefetch_factor or math.inf
        return max(w.cost, w.longest_task / factor) / w.pace()

    def _size(self, kind: Kind, need: float, cpu_share: float, w: Window, now: int) -> int:
        """The count for a need, within the budget and one leap of the present count."""
        doubt = min(0.25, 2 * (w.error + w.step_error))
        wanted = self._even(min(_enough(need, w.spread, doubt), max(64, 16 * now)))
        return min(wanted, self._budget.cap(kind, cpu_share).workers)

    def _even(self, workers: int) -> int:
        """Lanes take turns, so a stream is as slow as the worker that hosts the most of them."""
        lanes = self._budget.choices.lanes
        return math.ceil(lanes / max(1, lanes // workers)) if lanes else workers

    def _untried(self, kind: Kind, w: Window, current: Settings) -> bool:
        allowed = kind in self._budget.choices.kinds
        return allowed and self._lessons.recall(kind, _load(w, current)) is None

    def _try(self, current: Settings, w: Window, move: Move) -> Move:
        self._trial, self._evidence = Experiment(current, w), []
        return move

    def _keep(self, trial: Experiment, current: Settings) -> None:
        old, load = trial.old, _load(trial.after, current)
        if current.kind == old.kind and current.workers < old.workers:
            self._lessons.learn("more", current.workers, load)
        elif current.workers > old.workers and load.cost > 1.5 * trial.before.cost:
            # Faster, but something is filling up: go on in short steps.
            self._lessons.learn("more", 4 * current.workers, load)

    def _undo(self, trial: Experiment, current: Settings) -> Move:
        old, load = trial.old, _load(trial.before, trial.old)
        before, after = trial.periods(current)
        if current.kind != old.kind:
            self._lessons.learn(current.kind, current.workers, load)
        elif current.workers < old.workers:
            self._lessons.learn("trim", current.workers, load)
            self._uncrowded = math.inf  # so the cost rose by itself, and not from crowding
        else:
            # Where many hurt, a few may yet help. Where they changed nothing, none will.
            hurt = after > GAIN * before
            self._lessons.learn("more", current.workers if hurt else old.workers, load)
        reason = (
            f"{pool_of(current.kind, current.workers)} did not help: a batch every "
            f"{duration(after)}, against {duration(before)} before"
        )
        return Move(old.kind, old.workers, reason)


def _enough(need: float, spread: float, doubt: float = 0.0) -> int:
    """Workers for an average load of `need`, with more to spare where costs are uneven."""
    uneven = min(need, 0.4 * spread * math.sqrt(need))
    return max(1, math.ceil(max(need * _HEADROOM, need * (1 + doubt) + uneven)))


def _load(w: Window, settings: Settings) -> Load:
    return Load(w.cost, w.pace(settings.kind == "inline"), w.error)


def _waited(w: Window) -> str:
    return f"the loop waited {percent(w.blocked_share)} of the time"


def _costs(w: Window) -> str:
    return f"a batch takes {duration(w.cost)} to load and {duration(w.pace())} to use"
