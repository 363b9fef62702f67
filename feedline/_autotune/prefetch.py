"""How many batches make a task, and how many tasks to keep ahead of the loop."""

from __future__ import annotations

import math

from feedline._autotune.budget import MB, Budget
from feedline._autotune.experiment import STARVED
from feedline._autotune.measures import Kind, Settings
from feedline._autotune.window import Window
from feedline._system.units import duration

_TASK_PERIOD = (0.01, 0.2)  # least and most seconds of the loop that one task should last
_REMOTE_TASK_PERIOD = 0.03  # the least for remote workers, whose tasks cost more to send
# The most loading in one task, or a change of workers or of latency would be slow to show.
_LONGEST_TASK_PERIODS, _LONGEST_TASK = 3, 0.25
_SETTLED = 0.4  # seconds
_CPU_BOUND_TASK = 0.06  # seconds of loading, beside which scheduling takes under 1% of the cores
_TASK_BYTES = 4 * MB
_MOST_GROUPED = 256
_DEEP_BYTES = 512 * MB  # for tasks beyond two per worker
_DEEP_BYTES_IF_EVEN = 64 * MB
_DEEPEST = 512
_MOST_TASKS_AT_ONCE, _EVEN = 6, 0.5  # Tasks of more uneven cost need prompt replacing.
_TAIL_TASKS = 500  # A slow task is remembered for between one and two times this many tasks.


class Prefetch:
    """Sizes tasks from the mean cost of a batch, and the depth from the slowest tasks."""

    def __init__(self, budget: Budget) -> None:
        self.queue = 2  # A worker holds one task to run, and one so that it is never idle.
        self._budget = budget
        self._earlier = self._lately = Window()
        self._latest: Window | None = None
        self._pace = self._fed_for = 0.0
        self._least_period = _REMOTE_TASK_PERIOD if budget.choices.remote else _TASK_PERIOD[0]
        self._task_period = self._least_period
        self._small_tasks = 0  # still ahead of the loop from before tasks were made larger

    def observe(self, window: Window) -> None:
        if self._lately.tasks >= _TAIL_TASKS:
            self._earlier, self._lately = self._lately, Window()
        self._lately += window
        self._latest, self._pace = window, window.pace()
        self._small_tasks -= window.deliveries
        self.queue = 1 if _stragglers_block_queues(self._earlier + self._lately) else 2
        fed = not window.inline and window.blocked_share <= STARVED
        self._fed_for = self._fed_for + window.seconds if fed else 0.0
        # Long tasks slow the search for the right pool, so they wait until that is over.
        if self._fed_for >= _SETTLED:
            # Scheduling is all the wait that is left, and should take 0.5% of the loop. A task
            # costs it from 0.05 ms to twenty times that, if the step leaves the caches cold.
            each = (window.waiting - window.blocked - window.handover) / window.deliveries
            self._task_period = min(max(200 * each, self._least_period), _TASK_PERIOD[1])

    def tasks_at_once(self, settings: Settings) -> int:
        """Slow batches come in tasks that are too short to make scheduling cheap for a fed loop."""
        choices, past = self._budget.choices, self._earlier + self._lately
        is_fixed = (
            choices.prefetch_factor or choices.max_group or choices.lanes or choices.own_groups
        )
        if is_fixed or self._fed_for < _SETTLED or past.spread > _EVEN:
            return 1
        if past.cost > 0.92 * settings.workers * self._pace:  # The workers have no time to spare.
            return 1
        lasting = int(_TASK_PERIOD[1] / (settings.group * self._pace))
        return max(1, min(lasting, settings.workers // 2, _MOST_TASKS_AT_ONCE))

    def changed(self, old: Settings, new: Settings) -> None:
        if new.group > old.group and new.kind != "inline":
            self._small_tasks = old.depth

    def fit(self, kind: Kind, workers: int, old: Settings | None) -> tuple[Settings, str]:
        """Settings for this pool, and why they differ from `old` if the pool is the same."""
        factor, latest = self._budget.choices.prefetch_factor, self._latest
        if factor is not None:
            return Settings(kind, workers, max(1, factor * workers), 1), ""
        if self._budget.choices.own_groups and kind != "inline":
            return self._fit_own_groups(kind, workers, old)
        if latest is None or old is None:
            return Settings(kind, workers, max(1, 2 * workers), 1), ""

        past = self._earlier + self._lately
        room = self._budget.prefetch_bytes(kind, workers)
        # Rare slow batches show only over the longer stretch, and a slowdown only in the latest.
        cost = max(latest.cost / (1 + 3 * latest.error), past.cost)
        lasting, cores = self._task_period, self._budget.cores
        if kind == "process" and workers >= cores and latest.cpu > 0.8 * latest.cost:
            lasting = max(lasting, _CPU_BOUND_TASK / workers)  # Scheduling takes their cores.
        group = self._group(cost, lasting, workers, room, old.group)
        if past.spread > 1 and self._fed_for >= _SETTLED:
            # Slow samples add up within a task, so more batches have to be ready as tasks grow.
            group = min(group, 3 * old.group)
        why = f"tasks are sized to make scheduling cheap: a batch takes {duration(cost)} to load"
        if kind == "inline":
            return Settings(kind, 0, 1, group), why

        # Stay ahead for as long as the slowest task takes, behind another as slow in its worker's
        # queue, and have enough ready for the burst that follows the longest step.
        cost = min(latest.cost, past.cost)
        period = group * max(self._pace, cost / workers)
        cover = max(2 * past.longest_task - group * cost, latest.longest_step - self._pace)
        cover += latest.longest_trip
        task_bytes = max(1.0, group * self._budget.batch_bytes)
        # Workers that are behind, on batches of even cost, lose more to cold slots than they gain.
        behind = past.spread < 1 and cost / workers > self._pace and kind != "remote"
        most = _DEEP_BYTES_IF_EVEN if behind else _DEEP_BYTES
        deep = min(workers + math.ceil(cover / period), _DEEPEST, int(most / task_bytes))
        depth = max(2 * workers, deep)
        slack = 1.1 if latest.longest_trip > period else 1.5  # Tasks in transit are no reserve.
        if (old.workers, old.group) == (workers, group) and depth / slack <= old.depth <= depth * 2:
            depth = max(old.depth, 2 * workers)
        if group > old.group or self._small_tasks > 0:  # A cut would use up the ready batches.
            depth = max(depth, min(old.depth, int(_DEEP_BYTES / task_bytes)))
        if room < depth * task_bytes:
            depth = max(workers, int(room / task_bytes))
            if depth < old.depth:
                return Settings(kind, workers, depth, group), "memory is short: prefetching less"
            if (old.workers, old.group) == (workers, group) and depth < 1.5 * old.depth:
                depth = old.depth
        if group == old.group:
            why = (
                f"the slowest recent task took {duration(past.longest_task)} and the loop takes "
                f"one every {duration(period)}"
            )
        return Settings(kind, workers, depth, group), why

    def _fit_own_groups(
        self, kind: Kind, workers: int, old: Settings | None
    ) -> tuple[Settings, str]:
        """The dataset sizes these tasks. They are long and large, so few are kept ahead."""
        latest = self._latest
        if latest is None or old is None or old.kind == "inline":  # None has been seen yet.
            return Settings(kind, workers, workers + 1, 1), ""
        held = max(1, round(latest.loaded / latest.tasks))
        group = old.group if held / 1.5 <= old.group <= held * 1.5 else held
        task_bytes = max(1.0, latest.nbytes / latest.tasks)
        depth = 2 * workers if task_bytes < _TASK_BYTES else workers + 1
        fitting = self._budget.prefetch_bytes(kind, workers) / task_bytes
        depth = max(workers, int(min(depth, fitting)))
        why = f"the dataset's windows make tasks of about {group} batches"
        return Settings(kind, workers, depth, group), why

    def _group(self, cost: float, lasting: float, workers: int, room: float, old: int) -> int:
        """Enough batches to last the loop `lasting` seconds, within the bounds."""
        budget, workers = self._budget, max(1, workers)
        most = min(
            budget.choices.max_group or _MOST_GROUPED,
            min(_TASK_BYTES, room / (2 * workers)) / max(1.0, budget.batch_bytes),
            (budget.steps or math.inf) / (4 * workers),
        )
        ideal = min(
            lasting / max(self._pace, cost / workers),
            min(_LONGEST_TASK_PERIODS * lasting, _LONGEST_TASK) / cost,
        )
        if old <= most and old / 1.5 <= min(ideal, most) <= old * 2:
            return old
        return max(1, int(min(ideal, most)))


def _stragglers_block_queues(past: Window) -> bool:
    """Whether it costs less to idle between tasks than to queue a task behind a slow one."""
    usual_task = past.wall / past.tasks
    between_refills = max(past.seconds / past.deliveries, past.longest_step)
    uneven, mostly_waiting = past.longest_task > 3 * usual_task, past.cpu < past.cost / 2
    return uneven and mostly_waiting and usual_task > 3 * between_refills
