"""An epoch of a packed dataset: it asks the workers for blocks, and gives the loop rows."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline._sources.base import EpochKey, SourceOptions, TaskQueue, task_ids
from feedline._sources.packing.cursor import Cursor
from feedline._system.errors import located, user_errors
from feedline._workers.pool import PendingTask
from feedline._workers.tasks import BatchMetadata, Item, Result, Task
from feedline.datasets._packing.dataset import PackedDataset
from feedline.datasets._packing.packer import Block, Mark
from feedline.datasets._packing.tokens import NO_TOKENS

_TASK_TOKENS = 1 << 17  # A task holds about this many, or one batch if that is more.
_MOST_BLOCKS_IN_A_TASK = 256
_MOST_EMPTY_LAPS = 16  # One rank's share of a tiny dataset may be empty for a few laps.


class Loaded(NamedTuple):
    """A block that has come back from a worker."""

    block: Block
    lap: int
    documents: int = 0
    metadata: BatchMetadata | None = None


@dataclass(frozen=True)
class RowOptions:
    """What a queue needs from its source, whatever the kind of the documents."""

    dataset: PackedDataset
    options: SourceOptions
    collate: Callable[[dict[str, Any], int, Cursor], Any]  # takes the rows and the seed
    on_commit: Callable[[Cursor], None]


class RowQueue(TaskQueue):
    """A subclass issues the tasks for one kind of documents, and returns their blocks in order.

    The loop never sees those tasks. Each batch reaches it as a task of its own, which has its
    result from the start.
    """

    def __init__(self, key: EpochKey, cursor: Cursor, given: RowOptions) -> None:
        super().__init__(key)
        self._given, self._packer = given, given.dataset._packer()
        self._made = self._committed = cursor  # after the last batch made, and the last delivered
        self._batch_size, steps = given.options.batch_size or 1, given.options.steps_per_epoch
        self.steps = None if steps is None else max(0, steps - cursor.step)
        self._last_step = math.inf if steps is None else steps
        self._batches: deque[tuple[PendingTask, Cursor]] = deque()  # batches for the loop to take
        self._blocks_ended = False  # No more blocks will be added to the packer.
        self._batches_ended = False  # No more batches will be made.
        self._error: BaseException | None = None  # It comes after the batches that are ready.
        self._blocks = self._tokens = 0  # These have come back so far, and say how to size a task.
        self._uncounted = 0  # good documents, to be reported with the next ones that are skipped
        self._empty_laps: set[int] = set()  # those that have given blocks since the last token

    @abstractmethod
    def _issue(self, blocks: int, workers: int) -> PendingTask | None:
        """Make a task of up to this many blocks."""

    @abstractmethod
    def _next_block(self) -> Loaded | None:
        """The next block, if it has come back."""

    @abstractmethod
    def _has_more_blocks(self) -> bool: ...

    @abstractmethod
    def _place_at(self, mark: Mark) -> Any:
        """The cursor's `place` after the batch that ends there."""

    @property
    def finished(self) -> bool:  # type: ignore[override]
        return not self._batches and (self._batches_ended or self._made.step >= self._last_step)

    @property
    def starved(self) -> bool:  # type: ignore[override]
        return not self._batches and self.awaited() is None

    def issue(self, group: int, workers: int) -> PendingTask | None:
        if self._blocks_ended or self.finished:
            return None
        wanted = max(_TASK_TOKENS if workers else 0, self._batch_size * self._given.dataset.seq_len)
        blocks = math.ceil(wanted * self._blocks / max(1, self._tokens))
        # Tasks grow step by step, since a few blocks say little about the length of the rest.
        return self._issue(max(1, min(blocks, self._blocks, _MOST_BLOCKS_IN_A_TASK)), workers)

    def ready(self) -> PendingTask | None:
        if not (self._batches or self.finished):
            self._gather_blocks()
            self._make_batch()
        return self._batches[0][0] if self._batches else None

    def take(self, pending: PendingTask) -> tuple[Item, int, Any]:
        assert pending.result is not None
        pending.taken = 1
        return pending.result.items[0], 0, self._batches.popleft()[1]

    def commit(self, mark: Cursor) -> None:
        self._committed = mark
        self._given.on_commit(mark)

    def cursor(self) -> Any:
        return self._committed.save()

    def _gather_blocks(self) -> None:
        """Stay a window ahead, or the loop would wait while each new one is being tokenised."""
        while not self._blocks_ended and self._packer.rows_before_latest_window < self._batch_size:
            if (loaded := self._next_block()) is not None:
                self._add(loaded)
            elif self._has_more_blocks():
                return
            else:
                self._packer.finish()
                self._blocks_ended = True

    def _add(self, loaded: Loaded) -> None:
        block, metadata = loaded.block, loaded.metadata or BatchMetadata()
        self._blocks, self._tokens = self._blocks + 1, self._tokens + block.tokens.shape[1]
        if block.tokens.size:
            self._empty_laps.clear()
        else:
            self._empty_laps.add(loaded.lap)
        self._error = metadata.error
        if self._error is None and len(self._empty_laps) > _MOST_EMPTY_LAPS:
            self._error = ValueError(
                "steps_per_epoch can't be reached: the documents give no more tokens"
            )
        if self._error is not None:
            self._blocks_ended = True
            return
        self._packer.add(block)
        self._uncounted += loaded.documents
        if metadata.skipped:
            self._hand_over(BatchMetadata(skipped=metadata.skipped, loaded=self._uncounted))
            self._uncounted = 0

    def _make_batch(self) -> None:
        """Make the next batch if its rows are ready, or drop rows if the cursor says to skip."""
        made, ready = self._made, self._packer.rows
        rows = min(made.skip or self._batch_size, self._batch_size)
        if ready < rows:
            if not self._blocks_ended:
                return
            if self._error is not None:
                self._hand_over(BatchMetadata(self._error, last=True))
            if self._error is not None or not ready or self._given.options.drop_last:
                self._batches_ended, self._error = True, None
                return
            rows = ready
        batch, mark = self._packer.take(rows)
        if made.skip:
            self._made = made._replace(skip=made.skip - rows)
            self._hand_over(BatchMetadata())  # This shows the loader that it isn't stuck.
            return
        total = None if made.rows is None else made.rows + rows
        self._made = made._replace(place=self._place_at(mark), step=made.step + 1, rows=total)
        try:
            self._hand_over(None, self._given.collate(batch, self.key.seed, made), rows)
        except user_errors() as error:
            self._hand_over(BatchMetadata(located(error, f"while making batch {made.step}")))

    def _hand_over(self, metadata: BatchMetadata | None, batch: Any = None, rows: int = 0) -> None:
        """Queue a batch for the loop, or without one, just an error or a count of skips."""
        task = Task(next(task_ids), *self.key, self._made.step - 1, 1)
        result = Result([(batch, rows, metadata)])
        self._batches.append((PendingTask(task, result=result), self._made))


def tokens_of(pending: PendingTask, item: Item) -> Any:
    """The tokens of one of a worker's blocks."""
    return pending.encoded.open(item[0]) if item[1] else NO_TOKENS
