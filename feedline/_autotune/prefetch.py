"""How many batches make a task, and how many tasks to keep ahead of the loop."""

from __future__ import annotations

import math

from feedline._autotune.budget import MB, Budget
from feedline._autotune.measures import Kind, Settings
from feedline._autotune.window import Window
from feedline._units import duration

_TASK_PERIOD = 0.01  # a task costs the loop about 0.1 ms, so one per 10 ms costs it 1%
_LONGEST_TASK = 0.03
_TASK_BYTES = 4 * MB
_MOST_GROUPED = 256
_DEEP_BYTES = 512 * MB  # for tasks beyond two per worker
_DEEPEST = 512
_TAIL_TASKS = 500  # a slow task is remembered for between one and two times this many


class Prefetch:
    """Sizes tasks from the mean cost of a batch, and the depth from the slowest tasks."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._earlier = self._lately = Window()
        self._latest: Window | None = None
        self._pace = 0.0

    def observe(self, window: Window, inline: bool) -> None:
        if self._lately.tasks >= _TAIL_TASKS:
            self._earlier, self._lately = self._lately, Window()
        self._lately += window
        self._latest, self._pace = window, window.pace(inline)

    def fit(self, kind: Kind, workers: int, old: Settings | None) -> tuple[Settings, str]:
        """Settings for this pool, and why they differ from `old` if the pool is the same."""
        factor, latest = self._budget.choices.prefetch_factor, self._latest
        if factor is not None:
            return Settings(kind, workers, max(1, factor * workers), 1), ""
        if latest is None or old is None:
            return Settings(kind, workers, max(1, 2 * workers), 1), ""

        past = self._earlier + self._lately
        room = self._budget.prefetch_bytes(kind, workers)
        # Rare slow batches show only over the longer stretch, and a slowdown only in the latest.
        group = self._group(max(latest.cost, past.cost), workers, room, old.group)
        why = f"a batch takes {duration(latest.cost)} to load, so each task now holds {group}"
        if kind == "inline":
            return Settings(kind, 0, 1, group), why
        if self._budget.choices.own_groups:
            held = max(1, round(past.loaded / max(1, past.tasks)))
            group = old.group if held / 1.5 <= old.group <= held * 1.5 else held
            why = f"the dataset's windows make tasks of about {group} batches"

        # Stay ahead for as long as the slowest task takes, behind another as slow in its worker's
        # queue, and have enough in store for the burst that follows the longest step.
        cost = min(latest.cost, past.cost)
        period = group * max(self._pace, cost / workers)
        cover = max(2 * past.longest_task - group * cost, latest.longest_step - self._pace)
        task_bytes = max(1.0, group * self._budget.batch_bytes)
        deep = min(workers + math.ceil(cover / period), _DEEPEST, int(_DEEP_BYTES / task_bytes))
        depth = max(2 * workers, deep)
        if (old.workers, old.group) == (workers, group) and depth / 1.5 <= old.depth <= depth * 2:
            depth = max(old.depth, 2 * workers)
        if room < depth * task_bytes:
            depth = max(workers, int(room / task_bytes))
            if depth < old.depth:
                return Settings(kind, workers, depth, group), "memory is short: prefetching less"
            if (old.workers, old.group) == (workers, group) and depth < 1.5 * old.depth:
                depth = old.depth
        if group == old.group:
            why = (
                f"the slowest recent task took {duration(past.longest_task)} and the loop takes "
                f"one every {duration(period)}, so {depth} are kept ahead"
            )
        return Settings(kind, workers, depth, group), why

    def _group(self, cost: float, workers: int, room: float, old: int) -> int:
        budget, hands = self._budget, max(1, workers)
        most = min(
            budget.choices.max_group or _MOST_GROUPED,
            min(_TASK_BYTES, room / (2 * hands)) / max(1.0, budget.batch_bytes),
            (budget.steps or math.inf) / (4 * hands),
        )
        ideal = min(_TASK_PERIOD / max(self._pace, cost / hands), _LONGEST_TASK / cost)
        if old <= most and old / 1.5 <= min(ideal, most) <= old * 2.5:
            return old
        return max(1, int(min(ideal, most)))
