"""Everything that a worker needs in order to load a loader's batches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from feedline._autotune.measures import Kind
from feedline._sources.epoch_setter import EpochSetter
from feedline._system.ranks import Shard
from feedline._workers.tasks import TaskRunner
from feedline._workers.worker_status import StatusTable
from feedline.datasets._traits import traits


@dataclass(frozen=True)
class StreamShape:
    """How a stream becomes batches. All of this changes the batches, so none of it is tuned."""

    lanes: int
    batch_size: int
    drop_last: bool
    shuffle_buffer: int  # 0 if the stream isn't shuffled
    split: Shard  # Every rank reads the same stream, and keeps its share of the samples.
    stateful: bool  # The dataset can say where it is, so that resuming needs no replay.
    seed_held: bool  # We seed the random generators that the dataset holds.
    copied: bool  # Each epoch reads a fresh copy, and so can't depend on the epochs before it.
    restarts: bool  # A worker may have to make several such copies for one lane.
    imports: tuple[str, ...]  # the frameworks that the dataset may ask for its lane
    lives_on: bool = False  # A pass goes on with the copy that the last pass has left.


class Resume(NamedTuple):
    """Opens a lane: from the dataset's pickled state if there is one, or else by replay."""

    state: bytes | None
    own_copy: bool  # Its worker hosts other lanes too.
    earlier: tuple[int, ...]  # the batches read in each earlier epoch that this one depends on
    start: Any = None  # In a resumed run, a `LaneStart` takes the place of those epochs.
    strides: Any = ()  # as in `LanePlace`, for a replay


@dataclass(frozen=True)
class DatasetJob:
    """The `Job` that a loader gives its pool."""

    reader_class: Callable[[DatasetJob, Kind, int, StatusTable], TaskRunner]
    epoch_setter: EpochSetter  # It holds the dataset.
    collate: Callable[[Any], Any] | None  # None leaves a sample, or a table's batch, as it is.
    batched: bool
    stream: StreamShape | None
    worker_init_fn: Callable[[int], Any] | None
    skip_errors: bool
    keep_step: bool  # Other ranks count on every batch arriving, even if all of it was skipped.
    rank: int  # It goes into the seeds, where the order alone doesn't tell the ranks apart.
    is_early_pass: bool  # Checks that take time are made only in the loader's first two epochs.
    # If this is set, no batch is seeded. It seeds a worker once, and returns that worker's seed.
    seed_worker: Callable[[int], int] | None = None

    @property
    def dataset(self) -> Any:
        return self.epoch_setter.dataset

    @property
    def user_objects(self) -> dict[str, Any]:
        functions = {"collate_fn": self.collate, "worker_init_fn": self.worker_init_fn}
        return {"dataset": self.dataset, **functions}

    @property
    def lanes(self) -> int:
        return self.stream.lanes if self.stream else 0

    @property
    def threads_share_files(self) -> bool:
        # Each lane of a stream opens its own files.
        return self.stream is None and not traits(self.dataset).thread_safe

    def reader(self, kind: Kind, worker: int, statuses: StatusTable) -> TaskRunner:
        return self.reader_class(self, kind, worker, statuses)

    def with_copy(self) -> DatasetJob:
        """Return the same job, on a copy of the dataset as it is now."""
        return replace(self, epoch_setter=self.epoch_setter.with_copy())
