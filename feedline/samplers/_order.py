"""The loader's interface to samplers: a `Plan` opens one `Order` for each epoch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from feedline._system.ranks import Shard
from feedline.samplers._shapes import SHAPE_KEYS

Keys = Sequence[Any] | NDArray[Any]
Batches = Sequence[Keys] | NDArray[Any]


class Unreplayable(ValueError):
    """A sampler can't be brought back to a checkpoint's position."""


class Order(ABC):
    """One rank's batches in one epoch, from a cursor on. Steps count from 0 at that cursor."""

    steps: int | None
    """How many batches there are, if that is certain."""
    first_serial: int
    """The first batch's number in the epoch over all ranks, which seeds its augmentation."""
    serial_stride = 1
    """By how much that number grows with each step."""

    @abstractmethod
    def take(self, count: int) -> Batches:
        """The keys of up to `count` more batches; none only at the end.

        A sampler's exception is raised once the good batches before it have been returned.
        """

    def padding(self, step: int) -> int:
        """How many trailing rows of the batch are repeats that keep the ranks in step."""
        return 0

    @abstractmethod
    def cursor(self, delivered: int) -> Any:
        """What `Plan.open` needs to go on after `delivered` batches, though more were taken."""

    def release(self, delivered: int) -> None:  # noqa: B027
        """Forget what only cursors before `delivered` need."""

    def abandon(self) -> None:  # noqa: B027
        """The loop has left the epoch after the batches that were released."""


class Plan(ABC):
    """Which samples of a map-style dataset make which batch."""

    shard: Shard
    """The effective one: a distributed sampler brings its own."""
    seed: int | None
    """The sampler's own seed, which then fixes the order whatever the loader's is."""
    indexed: bool
    """Whether any epoch opens at any cursor, at once and without side effects."""
    shape_keys: tuple[str, ...] = SHAPE_KEYS
    """The keys of the fingerprint that may differ from a checkpoint's."""

    @abstractmethod
    def length(self) -> int | None:
        """Batches per epoch on this rank; None if unknown or endless."""

    def requested_epoch(self) -> int | None:
        """The epoch that the user has set on the sampler itself since the last `open`."""
        return None

    @abstractmethod
    def open(self, seed: int, epoch: int, cursor: Any = None) -> Order:
        """Start an epoch, or go on from a cursor. A damaged cursor raises ValueError."""

    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """All that must be equal for a cursor to mean the same, as plain JSON."""

    def resume(
        self, cursor: Any, saved: Mapping[str, Any], seed: int, epoch: int, is_skipped: bool
    ) -> Any:
        """Check a checkpoint's cursor, and convert it if its fingerprint has another shape.

        A refusal is a ValueError, and changes nothing. `is_skipped` says that `leave` will follow.
        """
        return cursor

    def leave(self, cursor: Any, finish: bool) -> None:  # noqa: B027
        """That cursor won't be opened. With `finish`, a loop would have asked for more."""

    def initial_cursor(self) -> Any:
        """The cursor of an epoch not yet opened: what a sampler carries over from the last."""
        return None

    def cursor_at(self, step: int) -> Any:
        """The cursor after this many batches, or None if only reading them can tell."""
        return None


def batch_count(entries: int, batch_size: int, drop_last: bool) -> int:
    return entries // batch_size if drop_last else -(-entries // batch_size)


def even_share(entries: int, shard: Shard) -> tuple[range, int]:
    """Divide a step's entries so that all ranks get as many.

    Returns this rank's positions, and how many of them lie past the end and so are padding.
    """
    size = -(-entries // shard.world)
    start = shard.rank * size
    return range(start, start + size), min(max(start + size - entries, 0), size)
