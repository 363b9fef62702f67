"""The training process's side of a stream: how many lanes it has, and how they are read."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from types import GeneratorType
from typing import Any

from feedline._sources.base import EpochKey, SavedCursor, Source, SourceOptions, TaskQueue, own_of
from feedline._sources.job import StreamShape
from feedline._sources.streams import starts
from feedline._sources.streams.queue import LaneQueue, start_cursor
from feedline._sources.streams.reader import LaneReader
from feedline._sources.streams.starts import LaneStart
from feedline._system.checks import require
from feedline._system.ranks import ALONE, detect
from feedline.datasets._known_streams import has_shuffle_buffer
from feedline.datasets._traits import length_of, traits
from feedline.samplers._order import batch_count
from feedline.samplers._shapes import SHAPE_KEYS, entries_before, shape_change

DEFAULT_LANES = 4
DEFAULT_SHUFFLE_BUFFER = 1000

_ADVICE = "Pass an object whose __iter__ starts the stream afresh."


class StreamSource(Source):
    """Reads one or more copies of a stream, which are called lanes.

    Args:
        seeds_generators: Seed the random generators that the stream holds, at each epoch.
        copies: Read a fresh copy of the stream in each epoch.
        keeps_stream: Without such copies, the next epoch reads the same object as the last.
    """

    reader_class = LaneReader
    stream: StreamShape
    shape_keys = (*SHAPE_KEYS, "rank", "job_size")
    _latest: LaneQueue | None = None  # the last pass, if the next reuses its copy of the stream
    _loaded: list[LaneStart] | None = None  # from a checkpoint, until the next pass begins
    _was_resumed = False

    def __init__(
        self,
        dataset: Any,
        options: SourceOptions,
        seeds_generators: bool = True,
        copies: bool = True,
        keeps_stream: bool = False,
    ) -> None:
        super().__init__(dataset, options)
        self._traits = known = traits(dataset)
        lanes = options.lanes or min(DEFAULT_LANES, known.max_lanes(self.shard.world))
        if known.splits_ranks is None and self.shard.world > 1:
            raise ValueError(
                "shard= can't divide this dataset among the ranks, because some of its streams "
                "already divide themselves and others don't. Have all of them do so, or none."
            )
        if lanes > 1 and known.one_shot:
            raise ValueError(
                f"lanes={lanes} needs a copy of the dataset for each lane, but the dataset is an "
                f"iterator, which can't be copied. {_ADVICE}"
            )
        if lanes > 1 and known.seeds_itself:
            require("torch.utils.data", "torch")
        buffer = (options.shuffle_buffer or DEFAULT_SHUFFLE_BUFFER) if options.shuffle else 0
        # Ranks that divide a stream themselves need its generators to agree. Our seeds may not.
        seeds_agree = options.shard is not None or detect() == ALONE
        copies = copies and not known.one_shot
        self.stream = StreamShape(
            lanes=lanes,
            batch_size=options.batch_size or 1,
            drop_last=options.drop_last,
            shuffle_buffer=buffer,
            split=ALONE if known.splits_ranks else self.shard,
            stateful=known.stateful and not buffer,
            seed_held=seeds_generators and seeds_agree and not known.seeds_itself,
            copied=copies,
            restarts=copies and bool(options.persistent_workers or options.steps_per_epoch),
            lives_on=not (copies or known.one_shot) and keeps_stream,
            imports=tuple(m for m in ("torch", "paddle") if lanes > 1 and m in sys.modules),
        )
        if self.stream.split == ALONE:  # Any other ranks have streams of their own.
            self.rank = (detect() if options.shard is None else self.shard).rank

    def open(self, key: EpochKey, cursor: Any) -> TaskQueue:
        steps, in_order = self.options.steps_per_epoch, self.options.in_order
        shape, lane_starts = self.stream, self._starts() if self.stream.lives_on else None
        queue = LaneQueue(
            shape, key, cursor, steps, in_order, not self._traits.one_shot, lane_starts
        )
        if shape.lives_on:
            if self._loaded is not None:
                queue.to_restore = frozenset(range(shape.lanes))
            elif self._latest is not None:
                queue.to_restore = self._latest.unrestored()
            queue.restores_lost = self._was_resumed
            self._latest, self._loaded = queue, None
        return queue

    def resume(self, states: list[SavedCursor]) -> Any:
        saved, now = own_of(states), self.describe_order()
        cursor = saved.cursor if saved.is_begun else None
        if cursor is not None and not saved.is_skipped:
            self._check_rank(saved.fingerprint, now)
            if change := shape_change(saved.fingerprint, now):
                cursor = self._in_this_shape(cursor, saved.fingerprint, change)
        if self.stream.lives_on:
            lanes = map(starts.decode, saved.cursor["lanes"]) if saved.cursor else ()
            loaded = [lane.start or LaneStart() for lane in lanes]
            self._loaded, self._was_resumed = loaded or [LaneStart()] * self.stream.lanes, True
        return cursor

    def _check_rank(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """Refuse a position that was reached in another share of the data than this rank's."""
        if None not in (sizes := (saved.get("job_size"), now["job_size"])) and len({*sizes}) > 1:
            raise _divides_itself(f"the number of ranks was {sizes[0]} and is now {sizes[1]}")
        # A checkpoint without a job size is older, and has rank 0 wherever shard was (0, 1).
        rank = now["rank"] if "job_size" in saved else self.rank
        if None not in (saved["rank"], now["rank"]) and saved["rank"] != rank:
            raise ValueError(
                f"The checkpoint has the state of another rank's stream: rank was {saved['rank']} "
                f"and is now {now['rank']}. Load each rank's own checkpoint, or a list of them all."
            )

    def _in_this_shape(self, cursor: Any, saved: Mapping[str, Any], change: str) -> Any:
        """Adapt a cursor to a new batch size or world size. A replay still uses the old ones."""
        world, splits_itself = saved["world_size"], self._traits.splits_ranks is not False
        if splits_itself and world != self.shard.world:
            raise _divides_itself(change)
        # accelerate's wrapper gives the ranks a batch each in turn.
        is_dealt = type(self.dataset).__name__ == "IterableDatasetShard"
        if is_dealt and saved["batch_size"] != self.stream.batch_size:
            raise _divides_itself(change)
        stride = saved["batch_size"] * (1 if splits_itself else world)
        lanes = [
            {**lane, "strides": [*lane.get("strides", ()), [lane["batches"], stride]]}
            for lane in cursor["lanes"]
        ]
        step = min(cursor["step"], self.options.steps_per_epoch or cursor["step"])
        return {**cursor, "step": step, "lanes": lanes}

    def leave(self, cursor: Any, finish: bool) -> None:
        if self._loaded is not None and cursor is not None:
            places = zip(map(starts.decode, cursor["lanes"]), self._loaded, strict=True)
            self._loaded = [
                place._replace(start=start).next_start(self.stream.stateful, may_have_ended=True)
                for place, start in places
            ]

    def initial_cursor(self) -> Any:
        return start_cursor(self._starts()) if self.stream.lives_on else None

    def reset(self) -> None:
        if self.options.persistent_workers:  # Their copies of the stream have ended with them.
            self._latest, self._was_resumed = None, self._loaded is not None

    def _starts(self) -> list[LaneStart]:
        if self._loaded is None and self._latest is not None:
            return self._latest.next_starts()
        return self._loaded or [LaneStart()] * self.stream.lanes

    def length(self) -> int | None:
        shape, steps = self.stream, self.options.steps_per_epoch
        # With several lanes, the number of batches depends on how the stream divides itself.
        if steps or shape.lanes > 1 or (samples := length_of(self.dataset)) is None:
            return steps
        return batch_count(samples, shape.batch_size * shape.split.world, shape.drop_last)

    def steps_left(self, queue: TaskQueue) -> int | None:
        shape, samples = self.stream, length_of(self.dataset)
        lanes = list(map(starts.decode, queue.cursor()["lanes"]))
        if queue.steps is not None or samples is None or not any(lane.strides for lane in lanes):
            return queue.steps
        stride = shape.batch_size * shape.split.world
        samples -= sum(entries_before(lane.batches, lane.strides, stride) for lane in lanes)
        return batch_count(max(samples, 0), stride, shape.drop_last)

    def describe_order(self) -> dict[str, Any]:
        dataset, shape = self.dataset, self.stream
        # Unlike `shape.stateful`, released checkpoints count methods that `__getattr__` forwards.
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        has_state = has_state and not (shape.shuffle_buffer or has_shuffle_buffer(dataset))
        # With shard=(0, 1), every rank is number 0, though each may have a stream of its own.
        rank = detect().rank if self.options.shard and self.shard == ALONE else self.rank
        return {
            "order": "stream",
            "lanes": shape.lanes,
            "batch_size": shape.batch_size,
            "drop_last": shape.drop_last,
            "shuffle_buffer": shape.shuffle_buffer,
            "steps_per_epoch": self.options.steps_per_epoch,
            "world_size": self.shard.world,
            # Unless we divide the stream, it may divide itself in a way that we can't see.
            "job_size": detect().world if self.shard == ALONE else None,
            # One rank's state would put another rank in the wrong place of its own stream.
            "rank": rank if has_state and shape.split == ALONE else None,
        }

    def may_divide_ranks(self) -> bool:
        return super().may_divide_ranks() or self._traits.splits_ranks is not False

    def check_epoch(self, is_resumed: bool, in_new_processes: bool) -> None:
        if not self._traits.never_restarts:
            return
        if is_resumed:
            raise ValueError(
                "Can't resume after the first epoch: the dataset is an iterator, and the "
                f"checkpoint doesn't say how much of it earlier epochs read. {_ADVICE}"
            )
        if in_new_processes:
            raise RuntimeError(
                "A worker has read its own copy of this iterator, so another pass would repeat "
                f"it. {_ADVICE}"
            )
        if isinstance(self.dataset, GeneratorType) and self.dataset.gi_frame is None:
            warnings.warn(
                f"This epoch is empty: the generator was used up. {_ADVICE}", stacklevel=5
            )


def _divides_itself(change: str) -> ValueError:
    return ValueError(
        "Can't resume within an epoch, because the stream divides itself among the ranks, and "
        f"{change}. Resume with the same number of ranks and batch size, or from a checkpoint that "
        "was saved between two epochs."
    )
