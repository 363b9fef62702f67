"""The ways to read a dataset, behind one interface: by index, in blocks, or as a stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feedline._loader.options import Options
from feedline._sources.base import EpochKey, TaskQueue
from feedline._sources.indexed.source import IndexQueue
from feedline._sources.job import StreamShape
from feedline._sources.streams import source
from feedline._sources.streams.queue import LaneQueue
from feedline._sources.tables.source import Portions, WindowQueue
from feedline._sources.tables.windows import Layout
from feedline._system.ranks import ALONE, Shard, detect, resolve
from feedline.datasets._base import is_stream
from feedline.datasets._blocks import BlockDataset, in_blocks
from feedline.samplers._order import describe_dataset
from feedline.samplers._plan import Plan, make_plan


class Source(ABC):
    shard: Shard
    seed: int | None = None  # A sampler's own.
    stream: StreamShape | None = None
    rank = 0  # For seeding, where the order doesn't tell ranks apart.
    predictable = False  # Opening an epoch early has no side effects.

    @abstractmethod
    def open(self, which: EpochKey, cursor: Any) -> TaskQueue: ...

    @abstractmethod
    def length(self) -> int | None: ...

    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """All that must be equal for a cursor to mean the same."""

    def refresh(self) -> None:  # noqa: B027
        """The dataset may have changed since the last epoch."""

    def initial_cursor(self) -> Any:
        return None

    def requested_epoch(self) -> int | None:
        """The epoch that the user has set on the sampler rather than on the loader."""
        return None

    def rewind(self, fingerprint: Mapping[str, Any]) -> bool:
        """Adopt what a checkpoint has pinned. True if workers' copies of the data are now stale."""
        return False


class IndexSource(Source):
    def __init__(self, dataset: Any, options: Options, plan: Plan | None = None) -> None:
        self._dataset, self._options, self._split = dataset, options, resolve(options.shard)
        self._plan = plan = plan or self._make_plan()
        self.shard, self.seed, self.predictable = plan.shard, plan.seed, plan.indexed

    def refresh(self) -> None:
        if self._options.shuffle:  # A dataset in shards supplies an order that is for its length.
            self._plan = self._make_plan()

    def _make_plan(self) -> Plan:
        options = self._options
        return make_plan(
            self._dataset,
            batch_size=options.batch_size or 1,
            shuffle=options.shuffle,
            sampler=options.sampler,
            batch_sampler=options.batch_sampler,
            drop_last=options.drop_last,
            shard=self._split,
            steps_per_epoch=options.steps_per_epoch,
            own_globals=options.own_globals,
        )

    def open(self, which: EpochKey, cursor: Any) -> TaskQueue:
        return IndexQueue(self._plan, which, cursor, self._options.in_order, self._options.in_turn)

    def length(self) -> int | None:
        return self._plan.length()

    def fingerprint(self) -> dict[str, Any]:
        return self._plan.fingerprint()

    def initial_cursor(self) -> Any:
        cursor = self._plan.initial_cursor()
        return None if cursor is None else {"order": cursor}

    def requested_epoch(self) -> int | None:
        return self._plan.requested_epoch()


class BlockSource(Source):
    def __init__(self, dataset: BlockDataset, options: Options) -> None:
        self._dataset, self._options = dataset, options
        self.shard = resolve(options.shard)
        self.predictable = True
        self._portions = Portions(dataset._costly or options.collate_fn is not None)
        self._layout = Layout(
            dataset._counts,
            options.batch_size or (1 if dataset._by_row else None),
            options.shuffle,
            options.shuffle_buffer or dataset._window_rows(),
            options.drop_last,
            self.shard,
            options.steps_per_epoch,
        )

    def open(self, which: EpochKey, cursor: Any) -> TaskQueue:
        return WindowQueue(self._layout, self._portions, which, cursor)

    def length(self) -> int:
        return self._layout.length()

    def fingerprint(self) -> dict[str, Any]:
        layout = self._layout
        return {
            **describe_dataset(self._dataset),
            "order": "blocks",
            "batch_size": layout.batch_size,
            "drop_last": layout.drop_last,
            "shuffle_buffer": layout.window_rows if layout.shuffle else None,
            "steps_per_epoch": layout.steps_per_epoch,
            "world_size": self.shard.world,
        }

    def rewind(self, fingerprint: Mapping[str, Any]) -> bool:
        rows, saved = self._layout.window_rows, fingerprint.get("shuffle_buffer")
        # Ours is an estimate, which another version of a library may not repeat.
        if self._options.shuffle_buffer is None and type(saved) is int and saved > 0:
            rows = saved
        changed = self._dataset._rewind(fingerprint) or rows != self._layout.window_rows
        self._layout = replace(self._layout, counts=self._dataset._counts, window_rows=rows)
        return changed


class StreamSource(Source):
    stream: StreamShape

    def __init__(self, dataset: Any, options: Options) -> None:
        self._dataset, self._options = dataset, options
        self.shard = resolve(options.shard)
        self.stream = source.shape_of(dataset, options, self.shard)
        if self.stream.split == ALONE:  # Any other ranks have streams of their own.
            self.rank = (detect() if options.shard is None else self.shard).rank

    def open(self, which: EpochKey, cursor: Any) -> TaskQueue:
        options, replayable = self._options, not source.is_one_shot(self._dataset)
        steps = options.steps_per_epoch
        return LaneQueue(self.stream, which, cursor, steps, options.in_order, replayable)

    def length(self) -> int | None:
        return self._options.steps_per_epoch or source.length_of(self._dataset, self.stream)

    def fingerprint(self) -> dict[str, Any]:
        dataset, shape = self._dataset, self.stream
        one_by_one = replace(shape, lanes=1, batch_size=1, split=ALONE)
        # Released checkpoints count a `state_dict` that `__getattr__` forwards, so this has to.
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        stateful = has_state and not shape.shuffle_buffer and source.has_complete_state(dataset)
        own_stream = stateful and shape.split == ALONE
        return {
            **(
                dataset._fingerprint()
                if callable(getattr(type(dataset), "_fingerprint", None))
                else {}
            ),
            "order": "stream",
            "dataset_length": source.length_of(dataset, one_by_one),
            "lanes": shape.lanes,
            "batch_size": shape.batch_size,
            "drop_last": shape.drop_last,
            "shuffle_buffer": shape.shuffle_buffer,
            "steps_per_epoch": self._options.steps_per_epoch,
            "world_size": self.shard.world,
            # One rank's state would put another in the wrong place of its own stream.
            "rank": self.rank if own_stream else None,
        }


def make_source(dataset: Any, options: Options) -> Source:
    options.check_dataset(dataset)
    if in_blocks(dataset):
        return BlockSource(dataset, options)
    return (StreamSource if is_stream(dataset) else IndexSource)(dataset, options)
