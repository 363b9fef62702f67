"""A loader's life across epochs: its position, and the workers that it keeps in between."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from time import perf_counter
from typing import Any

from feedline._batches.collate import default_collate, is_plain
from feedline._devices.converters import Converter
from feedline._loader import checkpoint, data_warnings
from feedline._loader.epoch import BatchIterator, Epoch
from feedline._loader.live_epochs import LiveEpochs, live_epochs
from feedline._loader.monitor import Monitor
from feedline._loader.options import Options
from feedline._loader.scheduler import Scheduler
from feedline._loader.skips import SkipBudget
from feedline._loader.sources import Source, make_source
from feedline._random.seeding import fresh_seed
from feedline._sources.base import EpochKey, TaskQueue
from feedline._sources.epoch_setter import EpochSetter
from feedline._sources.indexed.reader import IndexReader
from feedline._sources.job import DatasetJob
from feedline._sources.streams import source
from feedline._sources.streams.reader import LaneReader
from feedline._sources.tables.reader import TableReader
from feedline._system.finalizers import finalizer
from feedline._system.ranks import detect
from feedline._tune.config import subset_steps
from feedline.datasets._blocks import in_blocks
from feedline.datasets._traits import Builtin, is_fork_safe, is_ours, traits

_SUBSET_SECONDS = 3.0


class Engine:
    """What `DataLoader` and the frameworks' facades are made of."""

    def __init__(
        self, dataset: Any, options: Options, converter: Converter, source: Source | None = None
    ) -> None:
        self.dataset, self.options, self.converter = dataset, options, converter
        if source is not None and in_blocks(dataset):
            raise TypeError(
                f"A {type(dataset).__name__} makes whole batches in an order of its own, which "
                "this loader's samplers can't follow. Use feedline.DataLoader, with framework= "
                "for tensors."
            )
        self.source = source = source or make_source(dataset, options)
        if not is_fork_safe(dataset):
            self.options = replace(options, spawn=True)
        self.monitor = Monitor(dataset, options, source.stream)
        self.asked_seed = source.seed if options.seed is None else options.seed
        # Ranks have to agree on the order without talking.
        drawn = fresh_seed() if options.shard is None and source.shard.world == 1 else 0
        self.seed = drawn if self.asked_seed is None else self.asked_seed
        self.epoch = 0  # of the next pass
        self._cursor: Any = None  # where the next pass starts, if it is resumed
        self._latest: TaskQueue | None = None  # the pass that a checkpoint is about, if one is
        self._passes = 0
        self._begun = self._just_loaded = False  # `_begun`: the next pass has had its `set_epoch`.
        self._ignored_request: int | None = None
        self.moves = 0  # How often the position has been set from outside.
        stream, is_drop_in = source.stream, not options.own_globals
        seeds_held = stream.seed_held if stream else not is_drop_in or options.fixed_workers is None
        self._setter = EpochSetter(dataset, is_drop_in, stream is not None, seeds_held)
        self._early_fingerprint: Any = None
        self.live: set[Epoch] = set()
        self._staff = LiveEpochs(converter)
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
        if not self._passes:
            self._time_subset_if_asked()
        elif self.options.own_globals:
            source.check_another_pass(self.dataset, self.options, self.monitor.choices.kinds)
        self._passes += 1
        which = self._begin_pass()
        queue = self.source.open(which, self._cursor)
        self.monitor.begin_epoch(perf_counter(), which.epoch, queue.steps)
        scheduler = self._staff.take_idle() or Scheduler(self.options, self.monitor)
        early = scheduler.following
        is_next = early and self._cursor is None and early.which == which
        if early and is_next and self._early_fingerprint == self.source.fingerprint():
            queue = early
        self.epoch, self._cursor, self._latest = which.epoch + 1, None, queue
        self._ignored_request, self._just_loaded, self._begun = None, False, False

        skips = SkipBudget(self.monitor.recorder)
        epoch = Epoch(queue, scheduler, self.monitor, self.converter, skips, self._epoch_ended)
        iterator = self._staff.add(epoch)
        self.live.add(epoch)
        overlap = self._may_overlap() and self.source.predictable and not which.calls
        following = functools.partial(self._open_early, which._replace(epoch=self.epoch))
        try:
            scheduler.begin(self._job(seed_worker), queue, following if overlap else None)
        except BaseException:
            scheduler.close()
            epoch.close()
            raise
        if self.options.progress:
            epoch.progress = self._progress_bar(queue)
        return iterator

    def set_epoch(self, epoch: int) -> None:
        if self._just_loaded and epoch < self.epoch:
            warnings.warn(
                f"set_epoch({epoch}) goes back from the loaded checkpoint, which is in epoch "
                f"{self.epoch}. To resume, count the epochs from loader.epoch.",
                stacklevel=3,
            )
        if epoch != self.epoch:  # Loops call this on resuming too, which mustn't lose the place.
            self._cursor, self._just_loaded, self._begun = None, False, False
        self.seek(checkpoint.Position(self.seed, epoch, self._cursor, begun=self._begun))

    def requested_epoch(self) -> int | None:
        """One that the user has set on the sampler, and that the next pass will follow."""
        requested = self.source.requested_epoch()
        return None if requested == self._ignored_request else requested

    def position(self) -> checkpoint.Position:
        if (queue := self._latest) is not None:
            epoch, cursor, calls, begun = queue.which.epoch, queue.cursor(), queue.which.calls, True
        else:
            self._follow_sampler()
            epoch, calls, begun = self.epoch, self._setter.calls, self._begun
            cursor = self._cursor or self.source.initial_cursor()
        old_epoch = self._setter.version_1_epoch
        return checkpoint.Position(self.seed, epoch, cursor, calls, begun, old_epoch)

    def seek(self, position: checkpoint.Position) -> None:
        self.seed, self.epoch, self._cursor, _, self._begun, _ = position
        self._latest, self._ignored_request = None, self.source.requested_epoch()
        self.moves += 1

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.save(self.position(), self.source.fingerprint())

    def load_state_dict(self, state: Any) -> None:
        position, saved = checkpoint.read(state)
        if self.source.rewind(saved):
            self._staff.close()
        # Version 1 undid its call of `set_epoch` after an epoch, and before a stream's lanes made
        # their own. That call counts only if the dataset's length depends on it.
        is_undone = state["version"] == 1 and (self.source.stream or not position.begun)
        is_left_out = is_undone and saved == self.source.fingerprint()
        self.replay_set_epoch(position._replace(calls=()) if is_left_out else position)
        checkpoint.compare(position, saved, self.source.fingerprint(), self.asked_seed)
        source.check_resumable(self.dataset, position.epoch)
        self.seek(position)
        self._just_loaded = True

    def replay_set_epoch(self, position: checkpoint.Position) -> None:
        """Bring the dataset to the state that it had when the checkpoint was taken."""
        setter = self._setter
        if setter.version_1_epoch != position.version_1_epoch:
            setter.version_1_epoch = position.version_1_epoch
            self._staff.close()  # Persistent workers have a setter of their own.
        if setter.calls == position.calls:
            return
        runs_users_code = self._protect_live_passes()
        if not setter.catch_up(position.calls):
            self._staff.close()  # Persistent workers have had the same calls.
            if runs_users_code:
                warnings.warn(
                    "The dataset's set_epoch has been called for later epochs than the "
                    "checkpoint's. If each call builds on the last, as a shuffle in place does, "
                    "load the checkpoint into a new loader with a new dataset.",
                    stacklevel=4,
                )
        self.source.refresh()

    def close(self) -> None:
        self._staff.close()

    def trial(self, workers: int, seconds: float) -> AbstractContextManager[Any]:
        """Batches from a throwaway loader with this many workers, for at most about `seconds`."""
        from feedline._tune.subset import trial

        return trial(self, workers, seconds)

    def _follow_sampler(self) -> None:
        if (requested := self.requested_epoch()) is not None:
            self.set_epoch(requested)

    def _begin_pass(self) -> EpochKey:
        """Tell the dataset its epoch, and then look at what it has become."""
        self._follow_sampler()
        setter, options = self._setter, self.options
        if options.is_trial:
            return EpochKey(self.seed, self.epoch)
        if not self._begun or setter.overruled:
            self._protect_live_passes()
            if self._begun:
                setter.catch_up(setter.calls)
            else:
                setter.begin_pass(self.seed, self.epoch)
        self.source.refresh()
        if self._passes == 1 and self._runs_users_code() and options.fixed_workers != 0:
            self.monitor.findings.add(
                data_warnings.unseeded_generators(self.dataset, options.collate_fn)
            )
        elif self._passes == 2 and traits(self.dataset).draws:
            self.monitor.findings.add(data_warnings.idle_mixtures(self.dataset))
        return EpochKey(self.seed, self.epoch, setter.calls)

    def _protect_live_passes(self) -> bool:
        """Before a call of `set_epoch`. Returns whether that call will run the user's code."""
        affected = [
            x
            for x in self._setter.affected()
            if not (isinstance(x, Builtin) and is_ours(x, "set_epoch"))
        ]
        for epoch in live_epochs() if affected else ():
            if epoch.scheduler.job.epoch_setter.shared_with(affected):
                epoch.take_own_copy()
        return bool(affected)

    def _runs_users_code(self) -> bool:
        return traits(self.dataset).draws or not is_plain(self.options.collate_fn)

    def _may_overlap(self) -> bool:
        """A table is read at one version, so without the user's code no epoch can change it."""
        is_fixed = in_blocks(self.dataset) and not self._runs_users_code()
        return self.options.overlap_epochs or (self.options.persistent_workers and is_fixed)

    def _open_early(self, which: EpochKey) -> TaskQueue | None:
        # Opening would make the sampler forget an epoch that the user has just set on it.
        if self.source.requested_epoch() is not None:
            return None
        self._early_fingerprint = self.source.fingerprint()
        return self.source.open(which, None)

    def _job(self, seed_worker: Callable[[int], int] | None) -> DatasetJob:
        options, skips = self.options, self.options.on_error == "skip"
        stacks = options.batched and not in_blocks(self.dataset)  # Blocks come in columns.
        return DatasetJob(
            reader_class=TableReader
            if in_blocks(self.dataset)
            else LaneReader
            if self.source.stream
            else IndexReader,
            epoch_setter=self._setter,
            collate=options.collate_fn or (default_collate if stacks else None),
            batched=options.batched,
            stream=self.source.stream,
            worker_init_fn=options.worker_init_fn,
            skip_errors=skips,
            keep_step=skips and max(self.source.shard.world, detect().world) > 1,
            rank=self.source.rank,
            is_early_pass=self._passes <= 2,
            seed_worker=seed_worker,
        )

    def _epoch_ended(self, epoch: Epoch, complete: bool) -> None:
        if complete and self._latest is epoch.queue:
            self._latest = None
        self._staff.remove(epoch)
        self.live.discard(epoch)

    def _progress_bar(self, queue: TaskQueue) -> Any:
        from tqdm.auto import tqdm

        total = self.source.length()
        done = 0 if total is None or queue.steps is None else total - queue.steps
        quiet = self.source.shard.rank > 0
        return tqdm(
            desc=f"epoch {queue.which.epoch}",
            total=total,
            initial=done,
            unit="batch",
            disable=quiet,
        )

    def _time_subset_if_asked(self) -> None:
        steps = self.options.tuning_steps or subset_steps()
        if steps and self.options.fixed_workers is not None and not self.options.is_trial:
            from feedline._tune.subset import choose_workers

            choose_workers(self, steps, _SUBSET_SECONDS)
