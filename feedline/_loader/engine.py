"""A loader's life across epochs: its position, and the workers that it keeps in between."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from time import perf_counter
from typing import Any

from feedline._autotune.config import subset_steps
from feedline._collate import default_collate
from feedline._devices.handover import Handover
from feedline._finalizers import finalizer
from feedline._loader import checkpoint, streams
from feedline._loader.epoch import BatchIterator, Epoch
from feedline._loader.feed import Feed, Pass
from feedline._loader.options import Options
from feedline._loader.pilot import Pilot
from feedline._loader.scheduler import Scheduler
from feedline._loader.skips import SkipBudget
from feedline._loader.sources import Source, make_source
from feedline._loader.staff import Staff
from feedline._ranks import detect
from feedline._seeding import fresh_seed
from feedline._workers.herald import Herald
from feedline._workers.orders import HeldOrders
from feedline._workers.tasks import Job
from feedline.datasets._blocks import in_blocks
from feedline.datasets._traits import is_fork_safe

_SUBSET_SECONDS = 3.0


class Engine:
    """What `DataLoader` and the frameworks' facades are made of."""

    def __init__(
        self, dataset: Any, options: Options, handover: Handover, source: Source | None = None
    ) -> None:
        self.dataset, self.options, self.handover = dataset, options, handover
        if source is not None and in_blocks(dataset):
            raise TypeError(
                f"A {type(dataset).__name__} makes whole batches in an order of its own, which "
                "this loader's samplers can't follow. Use feedline.DataLoader, with framework= "
                "for tensors."
            )
        self.source = source = source or make_source(dataset, options)
        if not is_fork_safe(dataset):
            self.options = replace(options, spawn=True)
        self.pilot = Pilot(dataset, options, source.stream)
        self.asked_seed = source.seed if options.seed is None else options.seed
        # Ranks have to agree on the order without talking.
        drawn = fresh_seed() if options.shard is None and source.shard.world == 1 else 0
        self.seed = drawn if self.asked_seed is None else self.asked_seed
        self.epoch = 0  # of the next pass
        self._cursor: Any = None  # where the next pass starts, if it is resumed
        self._latest: Feed | None = None  # the pass that a checkpoint is about, if one is
        self._epoch_was_set = self._started = self._just_loaded = False
        self._ignored_request: int | None = None
        self.moves = 0  # How often the position has been set from outside.
        self._herald = Herald(dataset)
        self.live: set[Epoch] = set()
        self._orders = HeldOrders()  # A stream's, from before the live passes.
        self._staff = Staff(handover)
        self._finalizer = finalizer(self._staff.close)

    def __len__(self) -> int:
        if (length := self.source.length()) is None:
            raise TypeError(
                "This loader has no len(): its dataset or sampler is endless, has no length, or is "
                "read in several lanes. Pass steps_per_epoch= to give it one."
            )
        return length

    @property
    def padding(self) -> int:
        return self._staff.latest.padding if self._staff.latest else 0

    def start(self, seed_worker: Callable[[int], int] | None = None) -> BatchIterator:
        """Begin the next epoch. With `seed_worker`, a framework's rule replaces seeds per batch."""
        if not self._started:
            self._time_subset_if_asked()
        elif self.options.own_globals:
            streams.check_another_pass(self.dataset, self.options, self.pilot.choices.kinds)
        self._started = True
        which = self._next_pass()
        self._prepare_dataset(which, ours=seed_worker is None)
        feed = self.source.open(which, self._cursor)
        self.pilot.begin_epoch(perf_counter(), which.epoch, feed.steps)
        scheduler = self._staff.take_idle() or Scheduler(self.options, self.pilot)
        early = scheduler.following
        if early and self._cursor is None and (early.which, early.steps) == (which, feed.steps):
            feed = early
        self.epoch, self._cursor, self._latest = which.epoch + 1, None, feed
        self._ignored_request, self._just_loaded = None, False

        skips = SkipBudget(self.pilot.recorder)
        epoch = Epoch(feed, scheduler, self.pilot, self.handover, skips, self._epoch_ended)
        iterator = self._staff.add(epoch)
        self.live.add(epoch)
        overlap = self.options.persistent_workers and self.source.predictable
        following = functools.partial(self._open_early, which._replace(epoch=self.epoch))
        try:
            scheduler.begin(self._job(seed_worker), feed, following if overlap else None)
        except BaseException:
            scheduler.close()
            epoch.close()
            raise
        if self.options.progress:
            epoch.progress = self._progress_bar(feed)
        return iterator

    def set_epoch(self, epoch: int) -> None:
        if self._just_loaded and epoch < self.epoch:
            warnings.warn(
                f"set_epoch({epoch}) goes back from the loaded checkpoint, which is in epoch "
                f"{self.epoch}. To resume, count the epochs from loader.epoch.",
                stacklevel=3,
            )
        if epoch != self.epoch:  # Loops call this on resuming too, which mustn't lose the place.
            self._cursor, self._just_loaded = None, False
        self._epoch_was_set = True
        self.seek(checkpoint.Position(self.seed, epoch, self._cursor))

    def requested_epoch(self) -> int | None:
        """One that the user has set on the sampler, and that the next pass will follow."""
        requested = self.source.requested_epoch()
        return None if requested == self._ignored_request else requested

    def position(self) -> checkpoint.Position:
        if (feed := self._latest) is not None:
            epoch, cursor = feed.which.epoch, feed.cursor()
        else:
            epoch, cursor = self._next_pass().epoch, self._cursor or self.source.initial_cursor()
        return checkpoint.Position(self.seed, epoch, cursor)

    def seek(self, position: checkpoint.Position) -> None:
        self.seed, self.epoch, self._cursor = position
        self._latest, self._ignored_request = None, self.source.requested_epoch()
        self.moves += 1

    def state_dict(self) -> dict[str, Any]:
        # A dataset's length may depend on the epoch that it was last told.
        told = {"dataset_epoch": self._herald.told[1]} if self._herald.told else {}
        return checkpoint.save(self.position(), {**self.source.fingerprint(), **told})

    def load_state_dict(self, state: Any) -> None:
        position, saved = checkpoint.read(state)
        if self.source.rewind(saved):
            self._staff.close()
        told = saved.pop("dataset_epoch", None)
        if told is not None and hasattr(self.dataset, "set_epoch"):
            self._prepare_dataset(Pass(position.seed, told, announce=True), ours=True)
        checkpoint.compare(position, saved, self.source.fingerprint(), self.asked_seed)
        streams.check_resumable(self.dataset, position.epoch)
        self.seek(position)
        self._just_loaded = True

    def close(self) -> None:
        self._staff.close()

    def trial(self, workers: int, seconds: float) -> AbstractContextManager[Any]:
        """Batches from a throwaway loader with this many workers, for at most about `seconds`."""
        from feedline._loader.trial import trial

        return trial(self, workers, seconds)

    def _next_pass(self) -> Pass:
        if (requested := self.requested_epoch()) is not None:
            self.set_epoch(requested)
        announce = self.options.announce_epochs or self._epoch_was_set
        return Pass(self.seed, self.epoch, announce and hasattr(self.dataset, "set_epoch"))

    def _prepare_dataset(self, which: Pass, ours: bool) -> None:
        """`ours` is False where a framework's rules decide what one epoch leaves to the next."""
        if which.announce:
            self._herald.tell(which.seed, which.epoch, seed_held=ours)
        if self.source.stream:
            self._herald.undo()  # Each lane makes the call again.
            if ours and not self.live:  # Without a worker process, a lane reads this very object.
                self._orders = HeldOrders(self.dataset)

    def _open_early(self, which: Pass) -> Feed | None:
        # Opening would make the sampler forget an epoch that the user has just set on it.
        return self.source.open(which, None) if self.source.requested_epoch() is None else None

    def _job(self, seed_worker: Callable[[int], int] | None) -> Job:
        options, skips = self.options, self.options.on_error == "skip"
        stacks = options.batched and not in_blocks(self.dataset)  # Blocks come in columns.
        return Job(
            dataset=self.dataset,
            herald=self._herald,
            collate=options.collate_fn or (default_collate if stacks else None),
            batched=options.batched,
            stream=self.source.stream,
            worker_init_fn=options.worker_init_fn,
            skip_errors=skips,
            keep_step=skips and max(self.source.shard.world, detect().world) > 1,
            rank=self.source.rank,
            seed_worker=seed_worker,
        )

    def _epoch_ended(self, epoch: Epoch, complete: bool) -> None:
        if complete and self._latest is epoch.feed:
            self._latest = None
        self._staff.remove(epoch)
        self.live.discard(epoch)
        if not self.live:
            self._orders.restore()
            self._orders = HeldOrders()

    def _progress_bar(self, feed: Feed) -> Any:
        from tqdm.auto import tqdm

        total = self.source.length()
        done = 0 if total is None or feed.steps is None else total - feed.steps
        quiet = self.source.shard.rank > 0
        return tqdm(
            desc=f"epoch {feed.which.epoch}", total=total, initial=done, unit="batch", disable=quiet
        )

    def _time_subset_if_asked(self) -> None:
        steps = self.options.tuning_steps or subset_steps()
        if steps is not None and self.options.fixed_workers is not None:
            from feedline._loader.trial import choose_workers

            choose_workers(self, steps, _SUBSET_SECONDS)
