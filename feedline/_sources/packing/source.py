"""The training process's side of a packed dataset: where each epoch starts, and how ranks resume.

A lap is one pass over the documents. How many rows it makes is known only once they have been
tokenised. So with `steps_per_epoch`, each rank reads its share of one lap after another, at its own
pace, and an epoch starts wherever the one before it ended. Without that option, an epoch is a lap.
"""

from __future__ import annotations

import functools
import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from feedline._batches.collate import default_collate
from feedline._random.context import current
from feedline._random.generators import HeldGenerators, set_states
from feedline._random.seeding import PrivateGlobals, derive
from feedline._sources.base import EpochKey, SavedCursor, Source, SourceOptions, TaskQueue
from feedline._sources.packing.cursor import Cursor
from feedline._sources.packing.queue import RowOptions
from feedline._sources.packing.reader import BlockReader
from feedline.datasets._blocks import rows_of
from feedline.datasets._packing.dataset import PackedDataset
from feedline.datasets._traits import traits

MapRows = Callable[[list[Any]], list[Any]]  # the function of a `MappedDataset` of the rows

_PASS_THE_LIST = (
    "Each rank has its own place in a PackedDataset. Save the state_dict() of every rank, and pass "
    "the list of them to load_state_dict()."
)


class PackedSource(Source):
    """A subclass knows one kind of documents, and gives its cursors their `place`."""

    dataset: PackedDataset
    block_reader: type[BlockReader]

    def __init__(self, dataset: Any, options: SourceOptions, map_rows: MapRows | None) -> None:
        super().__init__(dataset, options)
        if self.shard.world > 1 and options.steps_per_epoch is None:
            raise ValueError(
                f"A PackedDataset on {self.shard.world} ranks needs steps_per_epoch=. Their "
                "documents make different numbers of rows, so one rank would wait for ever for "
                "another at the end of an epoch."
            )
        self.reader_class = functools.partial(
            self.block_reader,
            batch_size=options.batch_size or 1,
            shuffle_buffer=options.shuffle_buffer,
        )
        self._map_rows = map_rows
        self._starts: dict[int, Cursor] = {}  # where epochs start, as far as that is known
        self._next_epoch = 0
        for mixture in traits(self.dataset.documents).mixtures:
            mixture._epoch_was_set = False  # The readers tell their own copies of it.

    @abstractmethod
    def _queue(self, key: EpochKey, cursor: Cursor, given: RowOptions) -> TaskQueue: ...

    @abstractmethod
    def _start_of_lap(self, lap: int) -> Any: ...

    @abstractmethod
    def _lap_at(self, place: Any) -> int:
        """The latest lap of which some has been delivered, or else the one that comes first."""

    def _ending_with(self, lap: int, place: Any) -> Any:
        """The same place for a single rank, with all that is left of this lap before the next."""
        return place

    @abstractmethod
    def _share_of(self, places: list[Any]) -> Any:
        """This rank's share of what another number of ranks had left. It may raise ValueError."""

    def open(self, key: EpochKey, cursor: Any) -> TaskQueue:
        start = None if cursor is None else Cursor.load(cursor)
        if start is None or start.epoch != key.epoch:
            start = self._start_of(key.epoch)
        start = self._under_these_options(start)
        if start.skip:
            warnings.warn(
                f"To find where it is in the PackedDataset, rank {self.shard.rank} has to tokenise "
                f"{start.skip} rows again. To resume at once, save the state_dict() of every rank, "
                "and pass the list of them to load_state_dict().",
                stacklevel=5,
            )
        self._set_next_start(start)
        return self._queue(
            key, start, RowOptions(self.dataset, self.options, self._collate, self._set_next_start)
        )

    def length(self) -> int | None:
        return self.options.steps_per_epoch

    def initial_cursor(self) -> Any:
        start = self._starts.get(self._next_epoch)
        return None if start is None else start.save()

    def resume(self, states: list[SavedCursor]) -> Any:
        cursors = [Cursor.load(state.cursor) for state in states if state.cursor is not None]
        own = self._own_cursor(cursors) if cursors else None
        self._starts = {}
        if own is None:
            return None
        if own.step:
            self._set_next_start(self._under_these_options(own))
        else:
            self._starts, self._next_epoch = {own.epoch: own}, own.epoch
        return own.save()

    def _own_cursor(self, cursors: list[Cursor]) -> Cursor:
        """This rank's saved cursor, or else one that is worked out from those of other ranks."""
        (rank, world), first = self.shard, cursors[0]
        by_rank = {cursor.rank: cursor for cursor in cursors}
        if len({(each.world, each.epoch, each.step, each.rows) for each in cursors}) > 1:
            raise ValueError("The ranks' states were not all saved after the same step of one job")
        if first.world == world and rank in by_rank:
            return by_rank[rank]
        if first.world == world and first.rows is not None:
            return self._origin()._replace(epoch=first.epoch, step=first.step).skipping(first.rows)
        if len(by_rank) < first.world:
            raise ValueError(
                f"The checkpoint holds {len(by_rank)} of the states of {first.world} ranks, and "
                f"this is rank {rank} of {world}. {_PASS_THE_LIST}"
            )
        if any(cursor.skip for cursor in cursors):
            raise ValueError(
                f"The checkpoint was saved before its ranks had found their places, so it needs "
                f"{first.world} ranks. Take a batch with that many, and save it again."
            )
        place = self._share_of([by_rank[number].place for number in range(first.world)])
        return Cursor(rank, world, place, first.epoch, first.step, rows=None)

    def _origin(self) -> Cursor:
        return Cursor(*self.shard, self._start_of_lap(0))

    def _under_these_options(self, cursor: Cursor) -> Cursor:
        """`steps_per_epoch` may have been given or taken away since the cursor was saved."""
        if self.options.steps_per_epoch is not None:
            return cursor._replace(last_lap=None)
        last_lap = self._lap_at(cursor.place) if cursor.last_lap is None else cursor.last_lap
        place = self._ending_with(last_lap, cursor.place)
        return cursor._replace(place=place, last_lap=last_lap, rows=None)

    def _set_next_start(self, reached: Cursor) -> None:
        """Record where the next epoch starts if this one ends here."""
        self._next_epoch = reached.epoch + 1
        if reached.last_lap is not None:
            reached = reached._replace(place=self._start_of_lap(reached.last_lap + 1), skip=0)
        start = reached._replace(epoch=self._next_epoch, step=0, last_lap=None)
        self._starts[self._next_epoch] = start

    def _start_of(self, epoch: int) -> Cursor:
        """If `set_epoch` has passed over some epochs, they are taken to have been complete."""
        earlier = max((known for known in self._starts if known <= epoch), default=None)
        start = self._origin() if earlier is None else self._starts[earlier]
        missed, start = epoch - start.epoch, start._replace(epoch=epoch)
        if (steps := self.options.steps_per_epoch) is not None:
            return start.skipping(missed * steps * (self.options.batch_size or 1))
        if missed:
            return start._replace(place=self._start_of_lap(self._lap_at(start.place) + missed))
        return start

    def _collate(self, batch: dict[str, Any], seed: int, start: Cursor) -> Any:
        """Run the user's functions of rows, if there are any, with the batch's own seed."""
        collate, batched = self.options.collate_fn, self.options.batched
        if collate is None and self._map_rows is None:
            return batch if batched else rows_of(batch)[0]
        entropy = derive(seed, "rows", start.rank, start.epoch, start.step)
        held = HeldGenerators(collate_fn=collate, function=self._map_rows)
        outer, states = (current.entropy, current.generator), held.states()
        try:
            current.entropy, current.generator = entropy, None
            held.seed(entropy)
            with PrivateGlobals(entropy):
                rows = rows_of(batch) if self._map_rows is None else self._map_rows(rows_of(batch))
                if batched:
                    return (collate or default_collate)(rows)
                return rows[0] if collate is None else collate(rows[0])
        finally:
            current.entropy, current.generator = outer
            set_states(states)
