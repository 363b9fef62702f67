"""The worker's side of a table: it decodes a window of rows, and makes batches of them."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from feedline._autotune.measures import Kind
from feedline._batches.collate import Allocate, Collator
from feedline._random.permutation import Indices
from feedline._random.seeding import batch_entropy
from feedline._sources.indexed.reader import IndexReader
from feedline._sources.job import DatasetJob
from feedline._sources.reader import BatchFailed
from feedline._system.errors import is_out_of_descriptors, summary, user_errors
from feedline._transport.writers import BatchWriter
from feedline._workers.tasks import BatchMetadata, Item, Task
from feedline._workers.worker_status import NO_ROW, ROW, StatusTable
from feedline.datasets._blocks import Batcher, BlockDataset, Piece, Places, Window, rows_of

_DECODING = 0  # This stands in the worker's status, as its row, while it decodes a window.


class TableReader(IndexReader):
    _batcher: Batcher

    def __init__(self, job: DatasetJob, kind: Kind, worker: int, statuses: StatusTable) -> None:
        super().__init__(job, kind, worker, statuses)
        self._close_window()

    def _inspect_dataset(self) -> None:
        super()._inspect_dataset()
        self._may_gather, self._may_be_reused = False, self._draws
        self._map, collate = self._traits.map_samples, self._job.collate
        self._table: BlockDataset = self._dataset if self._map is None else self._traits.unmapped
        # A batch of columns needs no `default_collate`. A spawned worker has only a copy of that
        # object, so the test is by type.
        self._collate_fn = None if type(collate) is Collator and self._map is None else collate

    def _load(self, task: Task, position: int, writer: BatchWriter) -> Item:
        window: Window = task.window
        if position == task.start:
            self._begin_task(task)
            if window != self._window or task.fatal:
                self._open_window(task)
        try:
            if self._failure is not None:
                return None, 0, BatchMetadata(error=self._failure)
            item = self._make(task, position, writer)
            same_size = self._collate_fn is None and self._map is None and not self._table._costly
            if position == task.start and same_size:
                writer.expect(writer.used * task.size)
            return item
        finally:
            if position == window.steps[-1]:
                self._close_window()

    def _close_window(self) -> None:
        self._window: Window | None = None
        self._failure: BaseException | None = None
        self._order: Indices = np.empty(0, np.int64)
        vars(self).pop("_batcher", None)

    def _open_window(self, task: Task) -> None:
        self._close_window()
        window: Window = task.window
        start, self._status[ROW] = perf_counter(), _DECODING
        try:
            if why := next((why for _, row, why in task.fatal if row == _DECODING), None):
                raise RuntimeError(why)
            chunks = self._decode_window(task)
            order = window.row_order()
            self._batcher = self._table._batcher(chunks, None if window.key is None else order)
            self._order, self._window = order, window
        except BatchFailed as failure:
            self._failure = failure.error
        except user_errors() as error:
            self._failure = self._failed_in(window.pieces[0], error).error
        self._status[ROW] = NO_ROW
        self._read += perf_counter() - start

    def _decode_window(self, task: Task) -> list[Any]:
        pieces, decode = task.window.pieces, partial(self._decode, task)
        if not self._table._read_ahead:
            return [chunk for piece in pieces for chunk in decode(piece)]
        with ThreadPoolExecutor(1 + self._table._read_ahead, "feedline-read-ahead") as pool:
            return [chunk for chunks in pool.map(decode, pieces) for chunk in chunks]

    def _decode(self, task: Task, piece: Piece) -> list[Any]:
        chunks: list[Any] = []
        try:
            with closing(self._table._decode(piece)) as decoded:
                while not self._statuses.is_cancelled(task.id):
                    if (chunk := next(decoded, None)) is None:
                        return chunks
                    chunks.append(chunk)
            raise RuntimeError("The loop was left")
        except user_errors() as error:
            raise self._failed_in(piece, error) from None

    def _failed_in(self, piece: Piece, error: BaseException) -> BatchFailed:
        return BatchFailed(error, f"while reading {self._table._name(piece.block)}")

    def _make(self, task: Task, position: int, writer: BatchWriter) -> Item:
        window, start = task.window, perf_counter()
        first = (position - window.steps.start) * window.batch_size
        stop = min(first + window.batch_size, len(self._order))
        count, metadata = stop - first, None
        if window.padding and position == window.steps[-1]:
            metadata = BatchMetadata(padding=window.padding)
        try:
            if task.fatal and (why := {at: why for at, _, why in task.fatal}.get(position)):
                raise BatchFailed(RuntimeError(why), f"while making batch {position}")
            batch = self._build(task, position, slice(first, stop), writer.allocate)
        except BatchFailed:
            raise
        except user_errors() as error:
            rows, metadata = self._good_rows(task, position, np.arange(first, stop), error)
            if not (count := len(rows)):
                return None, 0, metadata
            try:
                batch = self._build(task, position, rows, writer.allocate)
            except user_errors() as again:
                raise BatchFailed(again, f"while making batch {position}") from None
        self._collated += perf_counter() - start
        return self._pack(batch, range(position, position + 1), writer), count, metadata

    def _build(self, task: Task, position: int, rows: Places, allocate: Allocate) -> Any:
        if self._draws:
            key = self._key(task.seed, "batch", self._job.rank)
            self._seed(batch_entropy(key, task.epoch, task.serials[position - task.start]))
            allocate = np.empty  # The user's code may drop the arrays, or keep them.
        batch = self._batcher(rows, allocate)
        if self._map is not None:
            batch = self._map(batch if self._table._by_row else rows_of(batch))
        if (self._table._by_row or self._map is not None) and not self._job.batched:
            (batch,) = batch
        if self._collate_fn is not None:
            batch = self._collate_fn(batch)
        if self._found_new_generators():
            return self._build(task, position, rows, allocate)
        return batch

    def _good_rows(
        self, task: Task, position: int, rows: Indices, error: BaseException
    ) -> tuple[Indices, BatchMetadata]:
        """The rows that can be kept, if skipping was asked for. Otherwise, names a bad one."""
        where, culprits = f"while making batch {position}", self._bad_rows(task, position, rows)
        if is_out_of_descriptors(error):  # No row is to blame for that.
            raise BatchFailed(error, where) from None
        if not self._job.skip_errors:
            # The user's code may need a whole batch, and then fails on rows that are fine.
            if not self._draws and (culprit := next(culprits, None)):
                error, where = culprit[1], f"in {self._name_row(task.window, culprit[0])}"
            raise BatchFailed(error, where) from None
        bad = dict(culprits)
        if not bad or (len(bad) == len(rows) and self._job.keep_step):
            raise BatchFailed(error, where) from None
        metadata = BatchMetadata()
        for place, row in enumerate(rows.tolist()):
            if row in bad:
                metadata.skipped.append(
                    (place, self._name_row(task.window, row), summary(bad[row]))
                )
        rows = rows[~np.isin(rows, list(bad))]
        metadata.padding = int((rows >= len(self._order) - task.window.padding).sum())
        return rows, metadata

    def _bad_rows(
        self, task: Task, position: int, rows: Indices
    ) -> Iterator[tuple[int, BaseException]]:
        """The rows that fail by themselves, found by halving."""
        try:
            self._build(task, position, rows, np.empty)
        except user_errors() as error:
            if len(rows) == 1:
                yield int(rows[0]), error
                return
        else:
            return
        for half in np.array_split(rows, 2):
            yield from self._bad_rows(task, position, half)

    def _name_row(self, window: Window, place: int) -> str:
        row = int(self._order[place])
        for block, start, stop in window.pieces:
            if row < stop - start:
                return f"row {start + row} of {self._table._name(block)}"
            row -= stop - start
        raise AssertionError("the row is outside its window")
