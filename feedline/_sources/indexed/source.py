"""The training process's side of an indexed dataset: a sampler's keys become tasks."""

from __future__ import annotations

from typing import Any

from feedline._sources.base import (
    EpochKey,
    SavedCursor,
    Source,
    SourceOptions,
    TaskQueue,
    own_of,
    task_ids,
)
from feedline._sources.indexed import states as dataset_states
from feedline._sources.indexed.reader import IndexReader
from feedline._sources.indexed.states import WorkersStates, resume_workers
from feedline._system.errors import located, user_errors
from feedline._workers.pool import PendingTask
from feedline._workers.tasks import BatchMetadata, Item, Result, Task
from feedline.datasets._traits import length_of, traits
from feedline.samplers._base import IndexSampler
from feedline.samplers._indexed import IndexedPlan
from feedline.samplers._indices import RandomSampler, SequentialSampler
from feedline.samplers._order import Order, Plan
from feedline.samplers._plan import make_plan
from feedline.samplers._shapes import shape_change


class IndexSource(Source):
    """Reads a dataset in the order that a sampler gives.

    Args:
        plan: Replaces the plan that the options would give.
        round_robin: Gives batch n to worker n modulo the number of workers.
    """

    reader_class = IndexReader

    def __init__(
        self,
        dataset: Any,
        options: SourceOptions,
        plan: Plan | None = None,
        round_robin: bool = False,
    ) -> None:
        super().__init__(dataset, options)
        self.sampler, self._round_robin = options.sampler, round_robin
        if options.sampler is None and options.batch_sampler is None:
            self.sampler = self._default_sampler()
        self._plan = plan = plan or make_plan(
            dataset,
            self.sampler,
            options.batch_sampler,
            options.batch_size or 1,
            options.drop_last,
            self.shard,
            options.steps_per_epoch,
        )
        self.shard, self.seed, self.predictable = plan.shard, plan.seed, plan.indexed
        self.shape_keys = plan.shape_keys
        self._workers_states = WorkersStates.of(
            dataset, options.fixed_workers, options.persistent_workers, round_robin
        )

    def open(self, key: EpochKey, cursor: Any) -> TaskQueue:
        cursor = cursor or {"order": None}
        order = self._plan.open(key.seed, key.epoch, cursor["order"])
        queue = IndexQueue(
            key, order, cursor.get("early", ()), self.options.in_order, self._round_robin
        )
        queue.owner = self._owner()
        if self._workers_states is not None:
            queue.states = self._workers_states.begin_pass()
        return queue

    def resume(self, states: list[SavedCursor]) -> Any:
        saved = own_of(states)
        cursor = saved.cursor or {"order": None}
        is_same = not shape_change(saved.fingerprint, self.describe_order())
        if "early" in cursor and not (is_same and cursor.get("owner") in (None, self._owner())):
            raise ValueError(
                "With in_order=False, each rank has delivered other batches. Resume each rank from "
                "its own checkpoint, with the same batch size and number of ranks."
            )
        order = self._plan.resume(
            cursor["order"], saved.fingerprint, saved.seed, saved.epoch, saved.is_skipped
        )
        resume_workers(self._workers_states, cursor.get("workers"))
        is_start = order is None and "early" not in cursor
        return None if is_start else {**cursor, "order": order}

    def leave(self, cursor: Any, finish: bool) -> None:
        self._plan.leave(cursor and cursor["order"], finish)
        if self._workers_states is not None:
            self._workers_states.leave()

    def reset(self) -> None:
        if self._workers_states is not None:
            self._workers_states.reset()

    def dataset_states(self) -> list[Any] | None:
        return dataset_states.save(self.dataset)

    def length(self) -> int | None:
        return self._plan.length()

    def describe_order(self) -> dict[str, Any]:
        return self._plan.fingerprint()

    def refresh(self) -> None:
        if self.options.shuffle and isinstance(self._plan, IndexedPlan):
            # A dataset's own shuffle is made for its present length. The new sampler shares the
            # old one's record of `set_epoch`, since the user may have kept the old one.
            sampler = self._default_sampler()
            sampler._request = self.sampler._request
            self.sampler = self._plan.sampler = sampler

    def may_divide_ranks(self) -> bool:
        """A sampler of the user's that takes only some of the samples may be taking its share."""
        options = self.options
        sampler = getattr(options.batch_sampler, "sampler", options.sampler)
        if options.batch_sampler is None and sampler is None:
            return super().may_divide_ranks()
        return super().may_divide_ranks() or length_of(sampler) != length_of(self.dataset)

    def cursor_at(self, step: int) -> Any:
        return _wrapped(self._plan.cursor_at(step))

    def initial_cursor(self) -> Any:
        cursor, kept = self._plan.initial_cursor(), self._workers_states
        if kept is not None and (carried := kept.carried()):
            return {"order": cursor, "workers": carried}
        return _wrapped(cursor)

    def requested_epoch(self) -> int | None:
        return self._plan.requested_epoch()

    def _owner(self) -> list[int]:
        return [*self.shard, self.rank]

    def _default_sampler(self) -> IndexSampler:
        dataset, options = self.dataset, self.options
        if not hasattr(dataset, "__len__"):
            raise TypeError(
                f"The dataset, a {type(dataset).__name__}, has no __len__. Add that method, or "
                "pass a sampler that gives the indices."
            )
        if not options.shuffle:
            return SequentialSampler(dataset)
        own = traits(dataset).order(options.batch_size or 1, self.shard.world)
        return RandomSampler(dataset) if own is None else own


def _wrapped(order_cursor: Any) -> Any:
    return None if order_cursor is None else {"order": order_cursor}


class IndexQueue(TaskQueue):
    """`early` lists the later steps that an earlier run has already delivered, out of order."""

    owner: list[int]  # tells this rank from the others, to which its `early` steps don't apply
    states: WorkersStates | None = None

    def __init__(
        self, key: EpochKey, order: Order, early: Any, in_order: bool, round_robin: bool
    ) -> None:
        super().__init__(key)
        self.steps, self.pinned = order.steps, round_robin
        self._order, self._in_order = order, in_order
        self._issued = 0
        self._exhausted = False
        self._delivered = 0  # All earlier steps have been delivered, and those in `_early`.
        self._early: set[int] = set(early)
        self._left_out = frozenset(early)

    def issue(self, group: int, workers: int) -> PendingTask | None:
        if self._exhausted:
            return None
        if self._left_out or self.states:
            group = 1
        elif self.steps is not None:  # Tasks get shorter at the end, so workers finish together.
            group = max(1, min(group, (self.steps - self._issued) // (2 * workers or 1)))
        result = None
        try:
            while self._issued in self._left_out:
                self._order.take(1)
                self._issued += 1
            keys: Any = self._order.take(group)
        except user_errors() as error:
            # The loop gets the error after the batches before it, so it is queued like a batch.
            failure = located(error, f"in the sampler, at batch {self._issued}")
            keys, result = [[]], Result([(None, 0, BatchMetadata(failure, last=True))])
            self._exhausted = True
        if not (size := len(keys)):
            self._exhausted, self.finished = True, not self._pending
            return None

        start, stride = self._issued, self._order.serial_stride
        first = self._order.first_serial + start * stride
        serials = range(first, first + size * stride, stride)
        task = Task(next(task_ids), *self.key, start, size, keys, serials)
        if self.states is not None:
            task = task._replace(resume=self.states.request(first))
        pending = PendingTask(task, first if self.pinned else None, result=result)
        self._pending.append(pending)
        self._issued += size
        self.ahead += 1
        self.starved = False
        return pending

    def ready(self) -> PendingTask | None:
        for pending in self._pending:
            if pending.result is not None:
                return pending
            if self._in_order:
                break
        return None

    def take(self, pending: PendingTask) -> tuple[Item, int, Any]:
        assert pending.result is not None
        number, task = pending.taken, pending.task
        item, step = pending.result.items[number], task.start + number
        pending.taken += 1
        self.ahead -= number == 0
        if pending.taken == task.size:
            self._pending.remove(pending)
            self.starved = not self._pending
            self.finished = self.starved and self._exhausted
        if (metadata := item[2]) is None:
            return item, self._order.padding(step), step
        if self.states is not None:
            self.states.note(step, task.serials[number], metadata.state)
        if metadata.error is not None or metadata.padding:
            return item, metadata.padding, step
        real = len(task.keys[number]) - (padding := self._order.padding(step))
        return item, padding - sum(row >= real for row, _, _ in metadata.skipped), step

    def commit(self, mark: int) -> None:
        if self.states is not None:
            self.states.commit(mark)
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
        if early:
            cursor.update(early=[step - reached for step in early], owner=self.owner)
        if self.states is not None and (workers := self.states.saved()):
            cursor.update(workers=workers)
        return cursor

    def abandon(self) -> None:
        self._order.abandon()
