"""An epoch of a map-style dataset."""

from __future__ import annotations

from collections import deque
from typing import Any

from feedline._sources.base import EpochKey, TaskQueue, task_ids
from feedline._system.errors import located, user_errors
from feedline._workers.pool import PendingTask
from feedline._workers.tasks import BatchMetadata, Item, Result, Task
from feedline.samplers._plan import Plan


class IndexQueue(TaskQueue):
    def __init__(
        self, plan: Plan, which: EpochKey, cursor: Any, in_order: bool, in_turn: bool
    ) -> None:
        super().__init__(which)
        cursor = cursor or {"order": None}
        self._order = plan.open(which.seed, which.epoch, cursor["order"])
        self.steps = self._order.steps
        self._in_order, self._in_turn = in_order, in_turn
        self._pending: deque[PendingTask] = deque()
        self._issued = 0
        self._exhausted = False
        self._delivered = 0  # Every step before this one has been, and also those in `_early`.
        self._early: set[int] = set(cursor.get("early", ()))
        self._had = frozenset(self._early)

    def issue(self, group: int, workers: int) -> PendingTask | None:
        if self._exhausted:
            return None
        if self._had:
            group = 1
        elif self.steps is not None:  # Shorter tasks at the end, so that workers finish together.
            group = max(1, min(group, (self.steps - self._issued) // (2 * workers or 1)))
        try:
            while self._issued in self._had:
                self._order.take(1)
                self._issued += 1
            keys = self._order.take(group)
        except user_errors() as error:
            self._exhausted = True
            pending = self._add_task([[]])
            where = f"in the sampler, at batch {pending.task.start}"
            metadata = BatchMetadata(error=located(error, where), last=True)
            pending.result = Result([(None, 0, metadata)])
            return pending
        if len(keys):
            return self._add_task(keys)
        self._exhausted = True
        self._update()
        return None

    def ready(self) -> PendingTask | None:
        for pending in self._pending:
            if pending.result is not None:
                return pending
            if self._in_order:
                break
        return None

    def awaited(self) -> PendingTask | None:
        return self._pending[0] if self._pending else None

    def take(self, pending: PendingTask) -> tuple[Item, int, Any]:
        assert pending.result is not None
        number, task = pending.taken, pending.task
        item, step = pending.result.items[number], task.start + number
        pending.taken += 1
        self.ahead -= number == 0
        if pending.taken == task.size:
            self._pending.remove(pending)
            self._update()
        if (metadata := item[2]) is None:
            return item, self._order.padding(step), step
        if metadata.error is not None or metadata.padding:
            return item, metadata.padding, step
        real = len(task.keys[number]) - (padding := self._order.padding(step))
        return item, padding - sum(row >= real for row, _, _ in metadata.skipped), step

    def commit(self, mark: int) -> None:
        if self._in_order or mark == self._delivered:
            self._delivered = mark + 1
            while self._delivered in self._early:
                self._early.remove(self._delivered)
                self._delivered += 1
            self._order.release(min(self._delivered, self._issued))
        else:
            self._early.add(mark)

    def cursor(self) -> Any:
        reached = min(self._delivered, self._issued)
        early = sorted({*self._early, *range(reached, self._delivered)})
        cursor = {"order": self._order.cursor(reached)}
        return {**cursor, "early": [step - reached for step in early]} if early else cursor

    def pending_tasks(self) -> list[PendingTask]:
        return list(self._pending)

    def drop_pending(self) -> None:
        self._pending.clear()

    def abandon(self) -> None:
        self._order.abandon()

    def _add_task(self, keys: Any) -> PendingTask:
        start, size = self._issued, len(keys)
        first = self._order.serial(start)
        stride = self._order.serial(start + 1) - first
        serials = range(first, first + size * stride, stride)
        task = Task(next(task_ids), *self.which, start, size, keys, serials)
        self._pending.append(pending := PendingTask(task, first if self._in_turn else None))
        self._issued += size
        self.ahead += 1
        self.starved = False
        return pending

    def _update(self) -> None:
        self.starved = not self._pending
        self.finished = self._exhausted and not self._pending
