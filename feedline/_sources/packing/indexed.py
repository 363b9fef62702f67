"""Packs documents that are read by index, or that are the rows of a table.

Each lap's order is cut into blocks, which are numbered on through the laps. Rank r of w takes the
blocks r, r + w, r + 2w and so on. A block's tokens depend on its number alone, so any worker of any
rank can load it.
"""

from __future__ import annotations

import functools
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from feedline._random.permutation import Lookup
from feedline._sources.base import EpochKey, SourceOptions, TaskQueue, task_ids
from feedline._sources.packing.cursor import Cursor
from feedline._sources.packing.queue import Loaded, RowOptions, RowQueue, tokens_of
from feedline._sources.packing.reader import IndexedBlockReader
from feedline._sources.packing.source import MapRows, PackedSource
from feedline._workers.pool import PendingTask
from feedline._workers.tasks import Task
from feedline.datasets._packing.packer import Block, Mark, Progress, block_size
from feedline.datasets._traits import traits
from feedline.samplers._base import IndexSampler, pass_key
from feedline.samplers._indices import RandomSampler, SequentialSampler

_ENDLESS = 1 << 53


class Span(NamedTuple):
    """A range of blocks. A place is a list of these, of which only the last is endless."""

    start: int
    stop: int
    stride: int
    # If the blocks are a window that has been partly delivered, these are its `Progress`.
    room: int = 0
    offset: int = 0


class _Origin(NamedTuple):
    span: Span  # It starts at this block.
    later: tuple[Span, ...]  # all that follows this block


class IndexedPackedSource(PackedSource):
    block_reader = IndexedBlockReader

    def __init__(self, dataset: Any, options: SourceOptions, map_rows: MapRows | None) -> None:
        super().__init__(dataset, options, map_rows)
        if options.lanes is not None:
            raise ValueError("lanes needs a stream, and this PackedDataset's documents aren't one")
        if options.shuffle_buffer is not None and traits(self.dataset.documents).kind != "table":
            raise ValueError(
                "shuffle_buffer needs a stream or a table, and this PackedDataset's documents are "
                "read by index. shuffle=True is enough to shuffle them."
            )
        if options.steps_per_epoch and len(self.dataset.documents) < self.shard.world:
            raise ValueError(
                f"steps_per_epoch needs a document for each of the {self.shard.world} ranks, but "
                f"there are only {len(self.dataset.documents)} documents"
            )

    def describe_order(self) -> dict[str, Any]:
        order = self._sampler(1)._describe()
        order.pop("world_size", None)
        return {**order, "documents": len(self.dataset.documents)}

    def _queue(self, key: EpochKey, cursor: Cursor, given: RowOptions) -> TaskQueue:
        return IndexedRowQueue(key, cursor, given, self._sampler(cursor.place["first_world"]))

    def _sampler(self, world: int) -> IndexSampler:
        documents = self.dataset._checked_documents(self.options.shuffle_buffer)
        if not self.options.shuffle:
            return SequentialSampler(documents)
        own = traits(documents).order(block_size(len(documents)), world)
        return RandomSampler(documents) if own is None else own

    def _start_of_lap(self, lap: int) -> Any:
        rank, world = self.shard
        first = lap * _blocks_in_a_lap(len(self.dataset.documents)) + rank
        return _place(world, [Span(first, _ENDLESS, world)])

    def _lap_at(self, place: Any) -> int:
        spans = _spans(place)
        latest = max((span.start for span in spans if span.offset), default=spans[0].start)
        return latest // _blocks_in_a_lap(len(self.dataset.documents))

    def _ending_with(self, lap: int, place: Any) -> Any:
        end = (lap + 1) * _blocks_in_a_lap(len(self.dataset.documents))
        if (spans := _spans(place))[-1].start <= end:
            return place
        before = [span._replace(stop=min(span.stop, end)) for span in spans if span.start < end]
        return _place(place["first_world"], [*before, Span(end, _ENDLESS, 1)])

    def _share_of(self, places: list[Any]) -> Any:
        """The ranks first finish what comes before the furthest block that any had got to."""
        rank, world = self.shard
        furthest = max(_spans(place)[-1].start for place in places)
        unfinished = sorted(
            span._replace(stop=min(span.stop, furthest)) if span.stop == _ENDLESS else span
            for place in places
            for span in _spans(place)
            if span.start < furthest
        )
        own = [*unfinished[rank::world], Span(furthest + rank, _ENDLESS, world)]
        return _place(places[0]["first_world"], own)


class IndexedRowQueue(RowQueue):
    def __init__(
        self, key: EpochKey, cursor: Cursor, given: RowOptions, sampler: IndexSampler
    ) -> None:
        super().__init__(key, cursor, given)
        self._sampler, self._size = sampler, block_size(len(sampler))
        self._per_lap = _blocks_in_a_lap(len(sampler))
        self._order = functools.lru_cache(maxsize=1)(functools.partial(_order, sampler, key.seed))
        self._end = _ENDLESS if cursor.last_lap is None else (cursor.last_lap + 1) * self._per_lap
        self._unissued = _spans(cursor.place)
        self._origins: deque[_Origin] = deque()  # of the blocks in the pending tasks

    @property
    def ahead(self) -> int:  # type: ignore[override]
        return len(self._pending)

    def _issue(self, blocks: int, workers: int) -> PendingTask | None:
        if self._is_all_issued():
            return None
        span = self._unissued[0]
        lap, first = divmod(span.start, self._per_lap)
        serials = range(first, min(span.stop - lap * self._per_lap, self._per_lap), span.stride)
        if self._end < _ENDLESS:  # Tasks get shorter at the end, so workers finish together.
            blocks = max(1, min(blocks, len(serials) // (2 * workers or 1)))
        serials = serials[:blocks]
        for _ in serials:
            span, *later = self._unissued
            rest = Span(span.start + span.stride, span.stop, span.stride)
            self._unissued = (rest, *later) if rest.start < rest.stop else tuple(later)
            self._origins.append(_Origin(span, self._unissued))
        keys = self._keys(lap, serials)
        task = Task(next(task_ids), self.key.seed, lap, (), first, len(keys), keys, serials)
        self._pending.append(pending := PendingTask(task))
        return pending

    def _keys(self, lap: int, serials: range) -> list[list[int]]:
        positions = (np.array(serials)[:, None] * self._size + np.arange(self._size)).ravel()
        keys = self._order(lap)(positions[positions < len(self._sampler)]).tolist()
        return [keys[start : start + self._size] for start in range(0, len(keys), self._size)]

    def _next_block(self) -> Loaded | None:
        if (pending := self.awaited()) is None or pending.result is None:
            return None
        item, origin = pending.result.items[pending.taken], self._origins.popleft()
        pending.taken += 1
        if pending.taken == pending.task.size:
            self._pending.popleft()
        span, lap = origin.span, pending.task.epoch
        # A window stays within a lap, since it would otherwise have some documents twice.
        is_last = span.start + span.stride >= min(span.stop, (lap + 1) * self._per_lap)
        block = Block(tokens_of(pending, item), origin, is_last, Progress(span.room, span.offset))
        return Loaded(block, lap, *item[1:])

    def _has_more_blocks(self) -> bool:
        return bool(self._pending) or not self._is_all_issued()

    def _is_all_issued(self) -> bool:
        return self._unissued[0].start >= self._end or not len(self._sampler)

    def _place_at(self, mark: Mark) -> Any:
        first, last = mark.first.span, mark.last.span
        window = Span(first.start, last.start + 1, first.stride, *mark.progress)
        return _place(self._made.place["first_world"], [window, *mark.last.later])


def _place(first_world: int, spans: list[Span]) -> dict[str, Any]:
    """The shuffle of files keeps each rank's reads together, so it depends on `first_world`."""
    return {"first_world": first_world, "spans": [list(span) for span in spans]}


def _spans(place: Any) -> tuple[Span, ...]:
    return tuple(Span(*span) for span in place["spans"])


def _blocks_in_a_lap(documents: int) -> int:
    return max(1, -(-documents // block_size(documents)))


def _order(sampler: IndexSampler, seed: int, lap: int) -> Lookup:
    return sampler._lookup(pass_key(seed, lap), len(sampler))
