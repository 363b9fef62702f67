"""The training process's side of a table: windows of rows become tasks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feedline._autotune.measures import TaskTiming
from feedline._sources.base import (
    EpochKey,
    SavedCursor,
    Source,
    SourceOptions,
    TaskQueue,
    own_of,
    task_ids,
)
from feedline._sources.tables.reader import TableReader
from feedline._sources.tables.windows import History, Layout, Stage
from feedline._system.ranks import Shard
from feedline._workers.pool import PendingTask
from feedline._workers.tasks import Item, Task
from feedline.datasets._blocks import BlockDataset, Window
from feedline.datasets._traits import traits
from feedline.samplers._shapes import SHAPE_KEYS, shape_change

_TASK_BYTES = 256 << 20
_TASK_SECONDS = 0.5
_DECODING_SHARE = 0.1  # of a task's time, if its window is decoded for it alone


class TableSource(Source):
    reader_class = TableReader
    predictable = True
    shape_keys = SHAPE_KEYS
    _history: History | None = None  # With `steps_per_epoch`, it matters in all later epochs.

    def __init__(self, dataset: Any, options: SourceOptions) -> None:
        super().__init__(dataset, options)
        known = traits(dataset)
        is_mapped = known.map_samples is not None
        self._table: BlockDataset = known.unmapped if is_mapped else dataset
        table = self._table
        self.stacks_samples = is_mapped and not table._by_row
        self._sizer = TaskSizer(table._costly or is_mapped or options.collate_fn is not None)
        self.layout = Layout(
            table._counts,
            options.batch_size or (1 if table._by_row or is_mapped else None),
            options.shuffle,
            options.shuffle_buffer or table._window_rows(),
            options.drop_last,
            self.shard,
            options.steps_per_epoch,
        )

    def open(self, key: EpochKey, cursor: Any) -> TaskQueue:
        if self._history and not isinstance(cursor, dict):
            cursor = {"step": cursor or 0, "history": self._history}
        step, history = _read(cursor, self.layout, key.epoch)
        return WindowQueue(self.layout, self._sizer, key, history, step)

    def resume(self, states: list[SavedCursor]) -> Any:
        saved, layout = own_of(states), self.layout
        size, world, limit = (saved.fingerprint[key] for key in SHAPE_KEYS)
        earlier = replace(layout, batch_size=size, shard=Shard(0, world), steps_per_epoch=limit)
        step, history = _read(saved.cursor, earlier, saved.epoch)
        if change := shape_change(saved.fingerprint, self.describe_order()):
            if (size is None) != (layout.batch_size is None):
                raise ValueError(
                    f"A table can't resume when batch_size has changed to or from None: {change}"
                )
            history = _after_change(history, earlier, layout, saved.epoch, step)
            step = history.step
        is_changed = history != layout.unchanged(saved.epoch)
        self._history = history if is_changed and layout.steps_per_epoch else None
        return {"step": step, "history": history} if is_changed else step or None

    def initial_cursor(self) -> Any:
        return self._history and {"step": 0, "history": self._history}

    def length(self) -> int:
        return self.layout.length()

    def window_count(self) -> float:
        """About how many windows of the table's own choosing its rows would fill."""
        return len(self._table) / max(1, self._table._window_rows())

    def describe_order(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "order": "blocks",
            "batch_size": layout.batch_size,
            "drop_last": layout.drop_last,
            "shuffle_buffer": layout.window_rows if layout.shuffle else None,
            "steps_per_epoch": layout.steps_per_epoch,
            "world_size": self.shard.world,
        }

    def rewind(self, fingerprint: Mapping[str, Any]) -> bool:
        rows, saved = self.layout.window_rows, fingerprint.get("shuffle_buffer")
        # The default is an estimate, which another version of a library may not repeat.
        if self.options.shuffle_buffer is None and type(saved) is int and saved > 0:
            rows = saved
        changed = super().rewind(fingerprint) or rows != self.layout.window_rows
        self.layout = replace(self.layout, counts=self._table._counts, window_rows=rows)
        return changed

    def cursor_at(self, step: int) -> int:
        return min(step, self.length())


def _after_change(history: History, old: Layout, new: Layout, epoch: int, step: int) -> History:
    """The history once the job has changed from one layout to the other, at this step."""
    steps, world = old.steps_before(epoch, history) + step, old.shard.world
    stage = Stage(old.batch_size, world, old.steps_per_epoch is not None, steps)
    return History(
        (*history.stages, stage) if steps else history.stages,
        history.order_epoch,
        epoch,
        min(step, new.steps_per_epoch or 0),
        _first_serial(history, epoch, world) + step * world,
    )


def _first_serial(history: History, epoch: int, world: int) -> int:
    """The number that the epoch's first batch would have, had the job always had this shape."""
    return history.serial - history.step * world if epoch == history.epoch else 0


def _read(cursor: Any, layout: Layout, epoch: int) -> tuple[int, History]:
    """Until the job has changed its shape, a cursor is just a step."""
    if not isinstance(cursor, dict):
        return cursor or 0, layout.unchanged(epoch)
    stages, *place = cursor["history"]
    step, history = cursor["step"], History(tuple(Stage(*stage) for stage in stages), *place)
    # `set_epoch` may have gone back to before the change.
    return step, history if (history.epoch, history.step) <= (epoch, step) else History()


class TaskSizer:
    """Decides how many of a window's batches make a task. That never changes the batches.

    A task is usually a whole window, so that the window is decoded only once. If making the batches
    costs far more than decoding, several workers share the window. Otherwise one worker would hold
    up the loop, and fill the memory with its batches.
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
        """`window` and `epoch` are the numbers of batches in each."""
        if not self._costly:
            return window
        too_few_windows = window * (workers - 1) >= epoch
        return min(self._most, -(-epoch // workers) if too_few_windows else window)


class WindowQueue(TaskQueue):
    steps: int

    def __init__(
        self, layout: Layout, sizer: TaskSizer, key: EpochKey, history: History, cursor: int
    ) -> None:
        super().__init__(key)
        self._shard, self._sizer = layout.shard, sizer
        self._history = None if history == layout.unchanged(key.epoch) else history
        self._windows = layout.open(key.seed, key.epoch, history)
        self._end = self._windows.steps
        self._serial = _first_serial(history, key.epoch, layout.shard.world)
        self._window: Window | None = None
        self._issued = self._delivered = cursor
        self.steps = self._end - cursor
        self._update()

    def issue(self, group: int, workers: int) -> PendingTask | None:
        if (start := self._issued) == self._end:
            return None
        if self._window is None or start not in self._window.steps:
            self._window = self._windows.at(start, workers)
        steps, (rank, world) = self._window.steps, self._shard
        # Without workers, the one reader keeps its window from one task to the next.
        size = self._sizer.size(len(steps), self._end, workers) if workers else group
        self._issued = stop = min(start + size, steps.stop, self._end)
        serials = range(self._serial + start * world + rank, self._serial + stop * world, world)
        task = Task(next(task_ids), *self.key, start, stop - start, (), serials)
        self._pending.append(pending := PendingTask(task._replace(window=self._window)))
        self.ahead += 1
        self._update()
        return pending

    def take(self, pending: PendingTask) -> tuple[Item, int, Any]:
        number, task, result = pending.taken, pending.task, pending.result
        assert result is not None
        if number == 0:
            self.ahead -= 1
            if result.timing is not None:
                self._sizer.observe(result.timing)
        pending.taken += 1
        if pending.taken == task.size:
            self._pending.popleft()
            self._update()
        item = result.items[number]
        return item, item[2].padding if item[2] else 0, task.start + number

    def commit(self, mark: int) -> None:
        self._delivered = mark + 1

    def cursor(self) -> Any:
        step, history = self._delivered, self._history
        return step if history is None else {"step": step, "history": history}

    def _update(self) -> None:
        self.starved = not self._pending
        self.finished = self.starved and self._issued == self._end
