"""An epoch of a map-style dataset."""

from __future__ import annotations

from collections import deque
from typing import Any

from feedline._errors import located, user_errors
from feedline._loader.feed import Feed, Pass, task_ids
from feedline._workers.pool import Ticket
from feedline._workers.tasks import Item, Note, Result, Task
from feedline.samplers._plan import Plan


class IndexFeed(Feed):
    def __init__(self, plan: Plan, which: Pass, cursor: Any, in_order: bool, in_turn: bool) -> None:
        super().__init__(which)
        cursor = cursor or {"order": None}
        self._order = plan.open(which.seed, which.epoch, cursor["order"])
        self.steps = self._order.steps
        self._in_order, self._in_turn = in_order, in_turn
        self._tickets: deque[Ticket] = deque()
        self._issued = 0
        self._exhausted = False
        self._delivered = 0  # Every step before this one has been, and also those in `_early`.
        self._early: set[int] = set(cursor.get("early", ()))
        self._had = frozenset(self._early)

    def issue(self, group: int, workers: int) -> Ticket | None:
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
            ticket = self._ticket([[]])
            where = f"in the sampler, at batch {ticket.task.start}"
            note = Note(error=located(error, where), last=True)
            ticket.result = Result([(None, 0, note)])
            return ticket
        if len(keys):
            return self._ticket(keys)
        self._exhausted = True
        self._update()
        return None

    def ready(self) -> Ticket | None:
        for ticket in self._tickets:
            if ticket.result is not None:
                return ticket
            if self._in_order:
                break
        return None

    def awaited(self) -> Ticket | None:
        return self._tickets[0] if self._tickets else None

    def take(self, ticket: Ticket) -> tuple[Item, int, Any]:
        assert ticket.result is not None
        number, task = ticket.taken, ticket.task
        item, step = ticket.result.items[number], task.start + number
        ticket.taken += 1
        self.ahead -= number == 0
        if ticket.taken == task.size:
            self._tickets.remove(ticket)
            self._update()
        if (note := item[2]) is None:
            return item, self._order.padding(step), step
        if note.error is not None or note.padding:
            return item, note.padding, step
        real = len(task.keys[number]) - (padding := self._order.padding(step))
        return item, padding - sum(row >= real for row, _, _ in note.skipped), step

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

    def tickets(self) -> list[Ticket]:
        return list(self._tickets)

    def drop_tickets(self) -> None:
        self._tickets.clear()

    def abandon(self) -> None:
        self._order.abandon()

    def _ticket(self, keys: Any) -> Ticket:
        start, size = self._issued, len(keys)
        first = self._order.serial(start)
        stride = self._order.serial(start + 1) - first
        serials = range(first, first + size * stride, stride)
        task = Task(next(task_ids), *self.which, start, size, keys, serials)
        self._tickets.append(ticket := Ticket(task, first if self._in_turn else None))
        self._issued += size
        self.ahead += 1
        self.starved = False
        return ticket

    def _update(self) -> None:
        self.starved = not self._tickets
        self.finished = self._exhausted and not self._tickets
