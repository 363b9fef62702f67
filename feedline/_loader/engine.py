"""The engine behind every loader. It alone holds the seed, the epoch and the position."""

from __future__ import annotations

import functools
import warnings
from contextlib import suppress
from time import monotonic
from typing import Any

from feedline._batches.collate import default_collate, is_plain
from feedline._devices.converters import Converter
from feedline._loader import checkpoint, data_warnings
from feedline._loader.checkpoint import Position
from feedline._loader.epoch import Epoch, Tally
from feedline._loader.live_epochs import LiveEpochs, copy_dataset_for_live_epochs
from feedline._loader.monitor import Monitor
from feedline._loader.options import Options
from feedline._loader.restoring import Restorer
from feedline._loader.rules import Rules, SeedWorker
from feedline._loader.scheduler import Scheduler
from feedline._sources.base import EpochKey, SavedCursor, TaskQueue
from feedline._sources.job import DatasetJob
from feedline._system.finalizers import finalizer
from feedline._system.ranks import detect
from feedline.datasets._traits import traits

_PEEKED = (
    "This loop doesn't resume from the checkpoint, because an earlier iterator did so and stopped "
    "after one batch at most. If you only wanted to look at a batch, call load_state_dict() again "
    "before the training loop."
)


class Engine:
    """Starts a loader's epochs, and saves and restores its position."""

    def __init__(
        self, dataset: Any, options: Options, converter: Converter, rules: Rules | None = None
    ) -> None:
        self.dataset, self.options, self.converter = dataset, options, converter
        self.rules = rules = rules or Rules()
        self.source = source = rules.source(dataset, options)
        self.monitor = Monitor(source, options, rules)
        self.epochs = LiveEpochs(converter)
        self.passes = 0  # how many epochs have been started
        self.started_at = 0.0  # when the latest one was
        self.moves = 0  # how often the position has been set from outside
        self.ignored_request: int | None = None  # an epoch set on the sampler that doesn't count
        self._setter = rules.epoch_setter(source)
        self._finalizer = finalizer(self.epochs.close)

        self._asked_seed = seed = source.seed if options.seed is None else options.seed
        if seed is None:  # Ranks have to agree on the order without talking, so they use 0.
            seed = options.drawn_seed if options.shard is None and source.shard.world == 1 else 0
        self._next = Position(seed, epoch=0, cursor=None)  # where the next pass starts
        self._running: TaskQueue | None = None  # the latest pass, unless it has been completed
        self._held: Position | None = None  # what checkpoints hold while a trainer reads ahead
        self._reads = 0  # calls of `hold_position` in this pass
        self._loaded: tuple[Any, bool] | None = None  # a checkpoint that no pass has started from
        self._resumed: Tally | None = None  # of the latest pass, if it started from a checkpoint
        self._inherited: dict[str, Any] | None = None  # the checkpoint of the engine before this
        self._early_fingerprint: Any = None  # as it was when the next epoch was opened early

    @property
    def seed(self) -> int:
        return self._next.seed

    @property
    def epoch(self) -> int:
        """The next pass's epoch. The user may have set it on the sampler."""
        requested = self.source.requested_epoch()
        if requested is None or requested == self.ignored_request:
            return self._next.epoch
        return requested

    @property
    def was_just_loaded(self) -> bool:
        """Whether the next pass starts from a checkpoint."""
        return self._loaded is not None

    @property
    def resumes_within_epoch(self) -> bool:
        return self.was_just_loaded and self._next.begun

    def __len__(self) -> int:
        if (length := self.source.length()) is None:
            raise TypeError(
                "This loader has no len(): its dataset or sampler is endless, has no length, or is "
                "read in several lanes. Pass steps_per_epoch= to give it one."
            )
        return length

    def start(self, may_be_dropped: bool = False) -> Epoch:
        """Begin the next pass. The caller has to close the epoch if it leaves before the end.

        `may_be_dropped` says that the caller is a trainer which opens passes that it doesn't use.
        """
        options, source = self.options, self.source
        if self.passes:
            has_processes = "process" in self.monitor.choices.kinds
            source.check_epoch(False, has_processes and not options.persistent_workers)
        if not self.rules.overlapping_passes:
            self.epochs.close_latest()
        self._follow_sampler()
        self._warn_if_only_peeked()
        is_resumed = self.was_just_loaded and (self._next.begun or self.rules.counts_epochs)
        seed, seed_worker = self.rules.begin_epoch(self._next, self.was_just_loaded)
        self._next = self._next._replace(seed=seed)
        self.passes, self.started_at = self.passes + 1, monotonic()
        self._tell_dataset()
        key = EpochKey(seed, self._next.epoch, self._setter.calls)
        queue = source.open(key, self._next.cursor)
        self.monitor.begin_epoch(key.epoch, queue.steps)

        scheduler = self.epochs.take_idle() or Scheduler(options, self.monitor)
        early = scheduler.following
        is_open_already = early and early.key == key and self._next.cursor is None
        if early and is_open_already and self._early_fingerprint == source.fingerprint():
            queue = early
        self._move_to(Position(seed, key.epoch + 1, cursor=None))
        self._running, self.ignored_request = queue, None

        epoch = Epoch(queue, scheduler, self.monitor, self.converter, self._epoch_ended)
        self.epochs.add(epoch)
        self._resumed = epoch.tally if is_resumed and not may_be_dropped else None
        open_following = functools.partial(self._open_early, key._replace(epoch=key.epoch + 1))
        can_overlap = source.predictable and not key.calls
        may_overlap = can_overlap and self._may_overlap()
        self.monitor.could_overlap = can_overlap and not may_overlap
        try:
            scheduler.begin(self._job(seed_worker), queue, open_following if may_overlap else None)
        except BaseException:
            scheduler.close()
            epoch.close()
            raise
        if options.progress:
            epoch.show_progress(source.length(), source.shard.rank)
        return epoch

    def set_epoch(self, epoch: int) -> None:
        if self._loaded and epoch < self._next.epoch:
            warnings.warn(
                f"set_epoch({epoch}) goes back from the loaded checkpoint, which is in epoch "
                f"{self._next.epoch}. To resume, count the epochs from loader.epoch.",
                stacklevel=3,
            )
        # Loops call this after resuming too, and then the checkpoint's position has to be kept.
        if epoch == self._next.epoch:
            self.seek(self._next, self._loaded)
            return
        if self._loaded and self._next.begun:
            self.source.leave(self._next.cursor, finish=True)
        self.seek(Position(self.seed, epoch, cursor=None))

    def skip(self, steps: int) -> None:
        """Start the next pass after this many batches, unless they would have to be read."""
        self._follow_sampler()
        if not self._next.begun and (cursor := self.source.cursor_at(steps)) is not None:
            self.seek(self._next._replace(cursor=cursor))

    def seek(self, position: Position, loaded: tuple[Any, bool] | None = None) -> None:
        """Make the next pass start at this position."""
        if loaded:
            self._resumed = None
        self._move_to(position)
        self._loaded, self.ignored_request = loaded, self.source.requested_epoch()
        self.moves += 1

    def hold_position(self, every: int = 1) -> None:
        """Make checkpoints hold the present position, since a trainer is about to read ahead.

        If the trainer takes `every` batches for a step, only the first call of each step counts.
        """
        if self._reads % every == 0 or not self.epochs.live:
            self._held = self._position()
        self._reads += 1
        if self._resumed is not None:
            self._resumed.is_read_ahead = True

    def state_dict(self) -> dict[str, Any]:
        if self._inherited is not None:
            return dict(self._inherited)
        return checkpoint.save(self._held or self._position(), self.rules.fingerprint(self.source))

    def load_state_dict(self, state: Any, epoch_over: bool = False) -> None:
        """With `epoch_over`, the next pass is the next epoch, whatever was left of this one."""
        restorer = Restorer(self.source, self.rules, self._setter, self.epochs.close)
        position = restorer.restore(state, self._asked_seed, epoch_over)
        if epoch_over and position.begun:
            self.source.leave(position.cursor, finish=False)
            position = Position(position.seed, position.epoch + 1, cursor=None)
        self._early_fingerprint = None  # An epoch that was opened early knows nothing of this.
        self.seek(position, loaded=(state, epoch_over))

    def continue_from(self, other: Engine) -> None:
        """Take over from the engine that the loader had before it was changed or copied."""
        other._follow_sampler()
        if other._loaded is not None:
            return self.load_state_dict(*other._loaded)
        keeps_seed = self._asked_seed is None and self.options.shard == other.options.shard
        self._next = Position(other.seed if keeps_seed else self.seed, other.epoch, cursor=None)
        self.moves = other.moves + 1
        if other.dataset is not self.dataset:
            return None
        self._setter.calls = other._setter.calls
        fingerprint = other.source.fingerprint()
        if self.rules.counts_epochs and fingerprint == self.source.fingerprint():
            carried = other.source.initial_cursor()
            self.source.resume([SavedCursor(carried, self._next.epoch, fingerprint, self.seed)])
        if other._running is not None or other._inherited is not None:
            with suppress(TypeError):  # It is raised again when the user asks for a checkpoint.
                self._inherited = other.state_dict()
        return None

    def close(self) -> None:
        self.epochs.close()
        self.rules.reset()
        self.source.reset()

    def _move_to(self, position: Position) -> None:
        self._next, self._running, self._loaded = position, None, None
        self._held, self._reads, self._inherited = None, 0, None

    def _position(self) -> Position:
        """The position after the last batch that the loop has been given."""
        if (queue := self._running) is not None:
            position = Position(self.seed, queue.key.epoch, queue.cursor(), queue.key.calls, True)
        else:
            self._follow_sampler()
            cursor = self._next.cursor or self.source.initial_cursor()
            position = self._next._replace(cursor=cursor, calls=self._setter.calls)
        position = position._replace(
            version_1_epoch=self._setter.version_1_epoch,
            dataset_states=self.source.dataset_states(),
        )
        return self.rules.save(position)

    def _follow_sampler(self) -> None:
        if self.source.requested_epoch() not in (None, self.ignored_request):
            self.set_epoch(self.epoch)

    def _tell_dataset(self) -> None:
        """Call the dataset's `set_epoch` for the next pass, and look at what it has become."""
        setter, position = self._setter, self._next
        if not position.begun:
            copy_dataset_for_live_epochs(setter.affected_users_objects())
            setter.begin_pass(position.seed, position.epoch)
        elif setter.overruled:  # Since the checkpoint was loaded, another loader has called it.
            copy_dataset_for_live_epochs(setter.affected_users_objects())
            setter.catch_up(setter.calls)
        self.source.refresh()
        if self.passes == 1:
            for message in data_warnings.slower_image_libraries(self.dataset):
                self.monitor.recorder.fault(message)
        if self.passes == 1 and self._runs_users_code() and self.options.fixed_workers != 0:
            found = data_warnings.unseeded_generators(self.dataset, self.options.collate_fn)
            self.monitor.warnings.add(found)
        elif self.passes == 2 and traits(self.dataset).draws:
            self.monitor.warnings.add(data_warnings.idle_mixtures(self.dataset))

    def _warn_if_only_peeked(self) -> None:
        tally = self._resumed
        # A trainer that reads ahead has taken one batch more than its loop has seen.
        if tally and tally.batches <= 1 + tally.is_read_ahead and not tally.is_complete:
            warnings.warn(_PEEKED, stacklevel=5)

    def _runs_users_code(self) -> bool:
        return traits(self.dataset).draws or not is_plain(self.options.collate_fn)

    def _may_overlap(self) -> bool:
        """A table is read at one version, so without the user's code no epoch can change it."""
        if self.options.overlap_epochs or not self.options.persistent_workers:
            return self.options.overlap_epochs
        return traits(self.dataset).kind == "table" and not self._runs_users_code()

    def _open_early(self, key: EpochKey) -> TaskQueue | None:
        # Opening would make the sampler forget an epoch that the user has just set on it.
        if self.source.requested_epoch() is not None:
            return None
        self._early_fingerprint = self.source.fingerprint()
        return self.source.open(key, None)

    def _job(self, seed_worker: SeedWorker | None) -> DatasetJob:
        options, source, skips = self.options, self.source, self.options.on_error == "skip"
        stacks = options.batched and source.stacks_samples
        return DatasetJob(
            reader_class=source.reader_class,
            epoch_setter=self._setter,
            collate=options.collate_fn or (default_collate if stacks else None),
            batched=options.batched,
            stream=source.stream,
            worker_init_fn=options.worker_init_fn,
            skip_errors=skips,
            keep_step=skips and max(source.shard.world, detect().world) > 1,
            rank=source.rank,
            is_early_pass=self.passes <= 2,
            seed_worker=seed_worker,
        )

    def _epoch_ended(self, epoch: Epoch, complete: bool) -> None:
        if complete and self._running is epoch.queue:
            self._running = None
        self.epochs.remove(epoch)
