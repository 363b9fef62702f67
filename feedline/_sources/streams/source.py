"""The trainer's side of a stream: how many lanes it has, and how they are read."""

from __future__ import annotations

import sys
import warnings
from types import GeneratorType
from typing import Any

from feedline._sources.base import EpochKey, Source, SourceOptions, TaskQueue
from feedline._sources.job import StreamShape
from feedline._sources.streams.queue import LaneQueue
from feedline._sources.streams.reader import LaneReader
from feedline._system.checks import require
from feedline._system.ranks import ALONE, detect
from feedline.datasets._known_streams import has_shuffle_buffer
from feedline.datasets._traits import length_of, traits
from feedline.samplers._order import batch_count

DEFAULT_LANES = 4
DEFAULT_SHUFFLE_BUFFER = 1000

_ADVICE = "Pass an object whose __iter__ starts the stream afresh."


class StreamSource(Source):
    """Reads one or more copies of a stream, which are called lanes.

    Args:
        seeds_generators: Seed the random generators that the stream holds, at each epoch.
        copies: Read a fresh copy of the stream in each epoch.
    """

    reader_class = LaneReader
    stream: StreamShape

    def __init__(
        self,
        dataset: Any,
        options: SourceOptions,
        seeds_generators: bool = True,
        copies: bool = True,
    ) -> None:
        super().__init__(dataset, options)
        self._traits = known = traits(dataset)
        lanes = options.lanes or min(DEFAULT_LANES, known.max_lanes(self.shard.world))
        if known.splits_ranks is None and self.shard.world > 1:
            raise ValueError("shard= can't split a mixture in which only some streams are split")
        if lanes > 1 and known.one_shot:
            raise ValueError(
                f"lanes={lanes} needs a copy of the dataset each, but it is an iterator"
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
            imports=tuple(m for m in ("torch", "paddle") if lanes > 1 and m in sys.modules),
        )
        if self.stream.split == ALONE:  # Any other ranks have streams of their own.
            self.rank = (detect() if options.shard is None else self.shard).rank

    def open(self, key: EpochKey, cursor: Any) -> TaskQueue:
        steps, in_order = self.options.steps_per_epoch, self.options.in_order
        return LaneQueue(self.stream, key, cursor, steps, in_order, not self._traits.one_shot)

    def length(self) -> int | None:
        shape, steps = self.stream, self.options.steps_per_epoch
        # With several lanes, the number of batches depends on how the stream divides itself.
        if steps or shape.lanes > 1 or (samples := length_of(self.dataset)) is None:
            return steps
        return batch_count(samples, shape.batch_size * shape.split.world, shape.drop_last)

    def describe_order(self) -> dict[str, Any]:
        dataset, shape = self.dataset, self.stream
        # Unlike `shape.stateful`, released checkpoints count methods that `__getattr__` forwards.
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        has_state = has_state and not (shape.shuffle_buffer or has_shuffle_buffer(dataset))
        return {
            "order": "stream",
            "lanes": shape.lanes,
            "batch_size": shape.batch_size,
            "drop_last": shape.drop_last,
            "shuffle_buffer": shape.shuffle_buffer,
            "steps_per_epoch": self.options.steps_per_epoch,
            "world_size": self.shard.world,
            # One rank's state would put another rank in the wrong place of its own stream.
            "rank": self.rank if has_state and shape.split == ALONE else None,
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
