"""The work that workers of every kind are given, and what they make of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from feedline._autotune.measures import TaskTiming
from feedline._ranks import Shard
from feedline._workers.epoch_setter import Calls, EpochSetter


@dataclass(frozen=True)
class StreamShape:
    """How a stream becomes batches. All of it shapes the data, so none of it is tuned."""

    lanes: int
    batch_size: int
    drop_last: bool
    shuffle_buffer: int  # 0: no shuffling
    split: Shard  # Every rank reads the same stream, and keeps its share of the samples.
    stateful: bool  # The dataset can say where it is, so that resuming needs no replay.
    seed_held: bool  # Whether generators that the dataset holds are ours to seed.
    copied: bool  # Each pass reads a fresh copy, and so can't depend on the passes before it.
    restarts: bool  # A worker may have to make several such copies for one lane.
    imports: tuple[str, ...]  # Frameworks that the dataset may ask for its lane.


@dataclass(frozen=True)
class Job:
    """What all tasks have in common. A worker gets it once."""

    epoch_setter: EpochSetter  # It holds the dataset.
    collate: Callable[[Any], Any] | None  # None leaves an unbatched sample as it is.
    batched: bool
    stream: StreamShape | None
    worker_init_fn: Callable[[int], Any] | None
    skip_errors: bool
    keep_step: bool  # Other ranks count on every batch arriving, even if all of it was skipped.
    rank: int  # Tells ranks' draws apart where the order doesn't.
    is_early_pass: bool  # Checks that take time are made only in the loader's first two passes.
    # A framework's own rule, in place of a seed per batch: seeds a worker once, returns the seed.
    seed_worker: Callable[[int], int] | None = None

    @property
    def dataset(self) -> Any:
        return self.epoch_setter.dataset

    def with_copy(self) -> Job:
        """The same job, on a copy of the dataset as it is now."""
        return replace(self, epoch_setter=self.epoch_setter.with_copy())


class Resume(NamedTuple):
    """Opens a lane: from the dataset's pickled state if there is one, or else by replay."""

    state: bytes | None
    own_copy: bool  # Its worker hosts other lanes too.
    earlier: tuple[int, ...]  # The batches read in each earlier pass that this pass depends on.


class Task(NamedTuple):
    """Consecutive batches to load."""

    id: int
    seed: int
    epoch: int
    calls: Calls  # The calls of `set_epoch` that the dataset must have had.
    start: int  # The first batch's position: in the epoch, or in its lane.
    size: int  # How many batches.
    keys: Sequence[Sequence[Any]] = ()
    serials: range = range(0)  # The batches' numbers among those of all ranks.
    lane: int = 0
    lap: int = 0  # How often the stream has been restarted to fill this epoch.
    resume: Resume | None = None
    suspect: int = -1  # The position of a batch that a worker died in.
    fatal: tuple[tuple[int, int, str], ...] = ()  # (position, row, why) of samples that kill
    window: Any = None  # In place of keys, for a dataset that is read in blocks.


@dataclass
class Note:
    """What travels with a batch, when there is anything to say."""

    error: Any = None
    skipped: list[tuple[int, Any, str]] = field(default_factory=list)  # row, index, error
    padding: int = 0
    state: bytes | None = None  # The stream's, after this batch.
    last: bool = False  # The lane ends with this batch. With an error, the whole pass does.


Item = tuple[Any, int, Note | None]  # The packed batch, its samples (0: there is none), its note.


class Finding(NamedTuple):
    """A reason to warn, if workers or passes of two different origins report the same evidence."""

    message: str
    evidence: bytes = b""
    origin: int | None = None  # None needs no second report.


class Result(NamedTuple):
    items: list[Item]  # Fewer than the task's size once a lane has ended.
    timing: TaskTiming | None = None  # None if it only carries an error, or is timed later.
    finished: float = 0.0
    findings: Sequence[Finding] = ()


class Broken(NamedTuple):
    """The worker can't do its job at all."""

    error: Any
