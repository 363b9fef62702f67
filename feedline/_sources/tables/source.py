"""An epoch of a dataset that is read in blocks."""

from __future__ import annotations

from collections import deque
from typing import Any

from feedline._autotune.measures import TaskTiming
from feedline._sources.base import EpochKey, TaskQueue, task_ids
from feedline._sources.tables.windows import Layout
from feedline._workers.pool import PendingTask
from feedline._workers.tasks import Item, Task
from feedline.datasets._blocks import Window

_TASK_BYTES = 256 << 20
_TASK_SECONDS = 0.5
_DECODING_SHARE = 0.1  # of a task's time, if its window is decoded for it alone


class Portions:
    """How much of a window makes a task, which never changes the batches.

    All of it, so that it is decoded once, unless making batches is by far the greater job. Then
    several workers share it, lest one hold up the loop and fill the memory with its batches.
    """

    def __init__(self, costly: bool) -> None:
        self._costly = costly
        self._most = 1  # until a task has been timed
        self._decoding = 0.0

    def observe(self, timing: TaskTiming) -> None:
        self._decoding = timing.read or self._decoding
        seconds = max(_TASK_SECONDS, self._decoding / _DECODING_SHARE)
        making = max(timing.wall - timing.read, 1e-6)
        tasks = max(making / seconds, timing.nbytes / _TASK_BYTES)
        self._most = max(1, int(timing.batches / tasks))

    def size(self, window: int, epoch: int, workers: int) -> int:
        """For a window and an epoch of this many batches."""
        if not self._costly:
            return window
        too_few_windows = window * (workers - 1) >= epoch
        return min(self._most, -(-epoch // workers) if too_few_windows else window)


class WindowQueue(TaskQueue):
    steps: int

    def __init__(self, layout: Layout, portions: Portions, which: EpochKey, cursor: Any) -> None:
        super().__init__(which)
        self._end, cursor = layout.length(), cursor or 0
        if type(cursor) is not int or not 0 <= cursor <= self._end:
            raise ValueError(f"the cursor must be an integer from 0 to {self._end}, not {cursor!r}")
        self._shard, self._portions = layout.shard, portions
        self._windows = layout.open(which.seed, which.epoch)
        self._window: Window | None = None
        self._pending: deque[PendingTask] = deque()
        self._issued = self._delivered = cursor
        self.steps = self._end - cursor
        self._update()

    def issue(self, group: int, workers: int) -> PendingTask | None:
        if (start := self._issued) == self._end:
            return None
        if self._window is None or start not in self._window.steps:
            self._window = self._windows.at(start, workers)
        steps, (rank, world) = self._window.steps, self._shard
        # Inline, the one reader keeps its window from task to task.
        size = self._portions.size(len(steps), self._end, workers) if workers else group
        self._issued = stop = min(start + size, steps.stop, self._end)
        serials = range(start * world + rank, stop * world + rank, world)
        task = Task(next(task_ids), *self.which, start, stop - start, (), serials)
        self._pending.append(pending := PendingTask(task._replace(window=self._window)))
        self.ahead += 1
        self._update()
        return pending

    def ready(self) -> PendingTask | None:
        pending_tasks = self._pending
        return pending_tasks[0] if pending_tasks and pending_tasks[0].result is not None else None

    def awaited(self) -> PendingTask | None:
        return self._pending[0] if self._pending else None

    def take(self, pending: PendingTask) -> tuple[Item, int, Any]:
        number, task, result = pending.taken, pending.task, pending.result
        assert result is not None
        if number == 0:
            self.ahead -= 1
            if result.timing is not None:
                self._portions.observe(result.timing)
        pending.taken += 1
        if pending.taken == task.size:
            self._pending.popleft()
            self._update()
        item = result.items[number]
        return item, item[2].padding if item[2] else 0, task.start + number

    def commit(self, mark: int) -> None:
        self._delivered = mark + 1

    def cursor(self) -> Any:
        return self._delivered

    def pending_tasks(self) -> list[PendingTask]:
        return list(self._pending)

    def drop_pending(self) -> None:
        self._pending.clear()

    def _update(self) -> None:
        self.starved = not self._pending
        self.finished = self.starved and self._issued == self._end
