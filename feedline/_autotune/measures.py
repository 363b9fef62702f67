"""What the loader tells the tuner, and what the tuner answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Kind = Literal["inline", "thread", "process", "remote"]


class Settings(NamedTuple):
    """How to load. None of it changes the batches."""

    kind: Kind
    workers: int  # 0 when inline
    depth: int  # tasks handed out and not yet delivered, over all workers
    group: int  # batches per task


@dataclass(frozen=True)
class Choices:
    """What the user and the dataset leave for the tuner to decide."""

    kinds: tuple[Kind, ...]  # those that are safe for this dataset
    workers: int | None = None  # None: tuned
    prefetch_factor: int | None = None  # batches ahead per worker; None: tuned
    max_workers: int | None = None
    ceiling: int | None = None  # the most workers, after loading failed with more
    memory_limit: int | None = None  # bytes, for workers and prefetched batches together
    max_group: int | None = None
    lanes: int | None = None  # A stream has at most a worker per lane, set between epochs.
    own_groups: bool = False  # The dataset decides how many batches a worker's task holds.
    persistent: bool = False  # Workers are kept between epochs.
    drop_in: bool = False  # In torch's and Paddle's loaders, a fixed count sets the lanes.

    @property
    def remote(self) -> bool:
        return "remote" in self.kinds


class TaskTiming(NamedTuple):
    """One task as its worker measured it, in seconds."""

    batches: int
    samples: int
    nbytes: int
    wall: float
    cpu: float
    runnable: float  # ready to run but waiting for a core; 0 where the system doesn't say
    read: float
    collate: float
    pack: float
    slowest: tuple[float, Any] | None  # its slowest sample and that sample's index, if timed
    first: bool  # the worker's first task, which pays for cold caches and page faults
    round_trip: float = 0.0  # to a remote worker and back, beyond `wall`


class LoopTiming(NamedTuple):
    """The training loop over a few consecutive batches, in seconds."""

    batches: int
    samples: int
    step: float  # outside the loader, and `overlapped`
    longest_step: float
    wait: float  # inside next(); includes the three below, and loading itself when inline
    blocked: float  # asleep until a worker answered
    handover: float  # unpacking, and wrapping in the framework's values
    device: float  # starting and awaiting copies to the device, or to pinned memory
    overlapped: float = 0.0  # inside next() while the device was busy, and so not part of `wait`


class PoolState(NamedTuple):
    """The workers at this moment."""

    workers: int
    starting: int  # of those, how many are not ready yet
    pids: tuple[int, ...]  # worker processes
    slot_bytes: int
    room: int | None = None  # the most workers that a cluster has room for, these included
