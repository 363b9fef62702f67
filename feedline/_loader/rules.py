"""Everything in which one kind of loader differs from another, as the engine sees it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from feedline._loader.checkpoint import Position
from feedline._loader.options import Options
from feedline._sources.base import Source
from feedline._sources.epoch_setter import EpochSetter
from feedline._sources.indexed.source import IndexSource
from feedline._sources.packing import packed_source
from feedline._sources.streams.source import StreamSource
from feedline._sources.tables.source import TableSource
from feedline.datasets._traits import traits

SeedWorker = Callable[[int], int]  # seeds the worker with this number, and returns its seed

_SOURCES: dict[str, Callable[[Any, Options], Source]] = {
    "indexed": IndexSource,
    "stream": StreamSource,
    "table": TableSource,
    "packed": packed_source,
}


class Rules:
    """feedline's own rules. Each engine has one instance, and torch and Paddle have a subclass.

    Under these rules the loader's one seed decides the order and seeds every batch, any worker may
    load any batch, and the dataset's `set_epoch` is called before each epoch.
    """

    counts_epochs = True  # Each `iter()` is the next epoch, and its number decides the batches.
    round_robin = False  # Batch n has to go to worker n modulo the number of workers.
    workers_are_lanes = False  # A fixed number of workers is also the number of a stream's lanes.
    overlapping_passes = True  # A second iterator may start while the first is still in use.
    ignores_persistence = False  # The stock loader would ignore `persistent_workers` here too.
    thread_replaces_inline = False  # The one worker thread stands for the user's `num_workers=0`.

    def source(self, dataset: Any, options: Options) -> Source:
        """Decide how the dataset is read, and when its sampler is iterated."""
        options.check_dataset(dataset)
        return _SOURCES[traits(dataset).kind](dataset, options)

    def epoch_setter(self, source: Source) -> EpochSetter:
        """Decide which objects the engine calls `set_epoch` on."""
        stream = source.stream
        return EpochSetter(source.dataset, False, bool(stream), not stream or stream.seed_held)

    def begin_epoch(self, position: Position, is_loaded: bool) -> tuple[int, SeedWorker | None]:
        """Return the epoch's seed. If workers are seeded in place of batches, also return how.

        `is_loaded` says that the position has come from a checkpoint.
        """
        return position.seed, None

    def user_set_epoch(self, epoch: int) -> bool:
        """The user has called the loader's `set_epoch`. True if the workers have to be replaced."""
        return False

    def fingerprint(self, source: Source) -> dict[str, Any]:
        return source.fingerprint()

    def save(self, position: Position) -> Position:
        """Add to the position whatever else a checkpoint has to hold."""
        return position

    def restore(self, saved: Position, epoch_over: bool, undo: ExitStack) -> Position:
        """Restore what `save` added, and return the position without it.

        With `epoch_over`, the engine is going to leave out the rest of the checkpoint's epoch.
        `undo` is given whatever takes the changes back, in case the checkpoint is refused later.
        """
        return saved

    def cursor_in(self, saved: Position) -> Any:
        """The source's own cursor, without what `save` added."""
        return saved.cursor

    def reset(self) -> None:
        """Forget what carries over between epochs only while the same workers are kept."""
