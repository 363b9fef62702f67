"""Packs the documents of a stream. Its lanes give a block each in turn, as they would a batch."""

from __future__ import annotations

from typing import Any

from feedline._sources.base import EpochKey, SourceOptions, TaskQueue
from feedline._sources.packing.cursor import Cursor
from feedline._sources.packing.queue import Loaded, RowOptions, RowQueue, tokens_of
from feedline._sources.packing.reader import StreamBlockReader
from feedline._sources.packing.source import MapRows, PackedSource
from feedline._sources.streams.source import StreamSource
from feedline._workers.pool import PendingTask
from feedline.datasets._packing.packer import Block, Mark, Progress, block_size
from feedline.datasets._packing.tokens import NO_TOKENS
from feedline.datasets._traits import traits


class StreamPackedSource(PackedSource):
    block_reader = StreamBlockReader

    def __init__(self, dataset: Any, options: SourceOptions, map_rows: MapRows | None) -> None:
        super().__init__(dataset, options, map_rows)
        for_blocks = SourceOptions(
            batch_size=block_size(None),
            shuffle=options.shuffle,
            lanes=options.lanes,
            shuffle_buffer=options.shuffle_buffer,
            persistent_workers=options.persistent_workers or options.steps_per_epoch is not None,
            shard=options.shard,
        )
        self._blocks = StreamSource(self.dataset._checked_documents(), for_blocks)
        self.stream, self.rank = self._blocks.stream, self._blocks.rank

    def describe_order(self) -> dict[str, Any]:
        shape = self._blocks.stream
        return {"order": "stream", "lanes": shape.lanes, "shuffle_buffer": shape.shuffle_buffer}

    def may_divide_ranks(self) -> bool:
        return self._blocks.may_divide_ranks()

    def check_epoch(self, is_resumed: bool, in_new_processes: bool) -> None:
        if traits(self.dataset).one_shot and self.options.steps_per_epoch is not None:
            raise ValueError(
                "The documents are an iterator, so a second epoch would lose those that were read "
                "ahead in the first. Pass an object whose __iter__ starts the stream afresh."
            )
        self._blocks.check_epoch(is_resumed, in_new_processes)

    def _queue(self, key: EpochKey, cursor: Cursor, given: RowOptions) -> TaskQueue:
        return StreamRowQueue(key, cursor, given, self._blocks)

    def _start_of_lap(self, lap: int) -> Any:
        return _place(lap, None, Progress())

    def _lap_at(self, place: Any) -> int:
        return int(place["lap"])

    def _share_of(self, places: list[Any]) -> Any:
        raise ValueError(
            f"The checkpoint is from {len(places)} ranks, and now there are {self.shard.world}. "
            "The documents are a stream, and what is left of one can't be divided again."
        )


class StreamRowQueue(RowQueue):
    pinned = True

    def __init__(
        self, key: EpochKey, cursor: Cursor, given: RowOptions, blocks: StreamSource
    ) -> None:
        super().__init__(key, cursor, given)
        self._source, self._lap, self._last_lap = blocks, cursor.place["lap"], cursor.last_lap
        self._lanes = blocks.open(EpochKey(key.seed, self._lap), cursor.place["lanes"])
        self._progress = Progress(*cursor.place["progress"])  # It goes with the first block.
        self.replayable = self._lanes.replayable

    @property
    def ahead(self) -> int:  # type: ignore[override]
        return self._lanes.ahead

    def awaited(self) -> PendingTask | None:
        return self._lanes.awaited()

    def pending_tasks(self) -> list[PendingTask]:
        return self._lanes.pending_tasks()

    def drop_pending(self) -> None:
        self._lanes.drop_pending()

    def worker_replaced(self, worker: int, workers: int) -> None:
        self._lanes.worker_replaced(worker, workers)

    def _issue(self, blocks: int, workers: int) -> PendingTask | None:
        return self._lanes.issue(blocks, workers)

    def _next_block(self) -> Loaded | None:
        lanes, lap = self._lanes, self._lap
        if (pending := lanes.ready()) is None:
            return self._next_lap() if lanes.finished and lap != self._last_lap else None
        before, progress, self._progress = lanes.cursor(), self._progress, Progress()
        item, _, mark = lanes.take(pending)
        lanes.commit(mark)
        block = Block(tokens_of(pending, item), (lap, before), progress=progress)
        return Loaded(block, lap, *item[1:])

    def _next_lap(self) -> Loaded:
        """Start the stream again, and return an empty block that ends the last lap's window."""
        self._lap += 1
        self._lanes = self._source.open(EpochKey(self.key.seed, self._lap), None)
        return Loaded(Block(NO_TOKENS, ends_window=True), self._lap - 1)

    def _has_more_blocks(self) -> bool:
        return not self._lanes.finished

    def _place_at(self, mark: Mark) -> Any:
        lap, lanes = mark.first
        return _place(lap, lanes, mark.progress)


def _place(lap: int, lanes: Any, progress: Progress) -> dict[str, Any]:
    """`lanes` is the stream's own cursor at the start of the window."""
    return {"lap": lap, "lanes": lanes, "progress": list(progress)}
