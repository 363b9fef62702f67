"""The engine behind every loader. It alone holds the seed, the epoch and the position."""

from __future__ import annotations

import functools
import warnings
from typing import Any

from feedline._batches.collate import default_collate, is_plain
from feedline._devices.converters import Converter
from feedline._loader import checkpoint, data_warnings
from feedline._loader.checkpoint import Position
from feedline._loader.epoch import Epoch
from feedline._loader.live_epochs import LiveEpochs, copy_dataset_for_live_epochs
from feedline._loader.monitor import Monitor
from feedline._loader.options import Options
from feedline._loader.rules import Rules, SeedWorker
from feedline._loader.scheduler import Scheduler
from feedline._sources.base import EpochKey, TaskQueue
from feedline._sources.job import DatasetJob
from feedline._system.finalizers import finalizer
from feedline._system.ranks import detect
from feedline.datasets._traits import traits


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

    def __len__(self) -> int:
        if (length := self.source.length()) is None:
            raise TypeError(
                "This loader has no len(): its dataset or sampler is endless, has no length, or is "
                "read in several lanes. Pass steps_per_epoch= to give it one."
            )
        return length

    def start(self) -> Epoch:
        """Begin the next pass. The caller has to close the epoch if it leaves before the end."""
        options, source = self.options, self.source
        if self.passes:
            has_processes = "process" in self.monitor.choices.kinds
            source.check_epoch(False, has_processes and not options.persistent_workers)
        if not self.rules.overlapping_passes:
            self.epochs.close_latest()
        self._follow_sampler()
        seed, seed_worker = self.rules.begin_epoch(self._next, self.was_just_loaded)
        self._next = self._next._replace(seed=seed)
        self.passes += 1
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
        open_following = functools.partial(self._open_early, key._replace(epoch=key.epoch + 1))
        may_overlap = self._may_overlap() and source.predictable and not key.calls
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
        else:
            self.seek(Position(self.seed, epoch, cursor=None))

    def skip(self, steps: int) -> None:
        """Start the next pass after this many batches, unless they would have to be read."""
        self._follow_sampler()
        if self._next.cursor is None and (cursor := self.source.cursor_at(steps)) is not None:
            self.seek(self._next._replace(cursor=cursor))

    def seek(self, position: Position, loaded: tuple[Any, bool] | None = None) -> None:
        """Make the next pass start at this position."""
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

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.save(self._held or self._position(), self.rules.fingerprint(self.source))

    def load_state_dict(self, state: Any, epoch_over: bool = False) -> None:
        """With `epoch_over`, the next pass is the next epoch, whatever was left of this one."""
        position, saved = checkpoint.read(state)
        version, source = state["version"], self.source
        if source.rewind(saved):
            self.epochs.close()

        def differences() -> list[str]:
            return checkpoint.differences(version, saved, self.rules.fingerprint(source))

        # Version 1 undid its call of `set_epoch` after an epoch, and before a stream's lanes made
        # their own. That call counts only if the dataset's length depends on it.
        if version == 1 and (source.stream or not position.begun) and not differences():
            position = position._replace(calls=())
        self._replay_set_epoch(position)
        checkpoint.require_same(differences(), position.seed, self._asked_seed)
        if position.epoch:
            source.check_epoch(True, False)
        position = self.rules.restore(position, epoch_over)
        if epoch_over and position.begun:
            position = Position(position.seed, position.epoch + 1, cursor=None)
        self.seek(position, loaded=(state, epoch_over))

    def continue_from(self, other: Engine) -> None:
        """Take over from the engine that the loader had before it was changed or copied."""
        if other._loaded is not None:
            return self.load_state_dict(*other._loaded)
        keeps_seed = self._asked_seed is None and self.options.shard == other.options.shard
        self._next = Position(other.seed if keeps_seed else self.seed, other.epoch, cursor=None)
        self.moves = other.moves + 1
        if other.dataset is self.dataset:
            self._setter.calls = other._setter.calls
        return None

    def close(self) -> None:
        self.epochs.close()
        self.rules.reset()

    def _move_to(self, position: Position) -> None:
        self._next, self._running, self._loaded = position, None, None
        self._held, self._reads = None, 0

    def _position(self) -> Position:
        """The position after the last batch that the loop has been given."""
        if (queue := self._running) is not None:
            position = Position(self.seed, queue.key.epoch, queue.cursor(), queue.key.calls, True)
        else:
            self._follow_sampler()
            cursor = self._next.cursor or self.source.initial_cursor()
            position = self._next._replace(cursor=cursor, calls=self._setter.calls)
        return self.rules.save(position._replace(version_1_epoch=self._setter.version_1_epoch))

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

    def _replay_set_epoch(self, position: Position) -> None:
        """Bring the dataset to the state that it had when the checkpoint was taken."""
        setter = self._setter
        if setter.version_1_epoch != position.version_1_epoch:
            setter.version_1_epoch = position.version_1_epoch
            self.epochs.close()  # Persistent workers have a setter of their own.
        if setter.calls == position.calls:
            return
        copy_dataset_for_live_epochs(users_objects := setter.affected_users_objects())
        if not setter.catch_up(position.calls):
            self.epochs.close()  # Persistent workers have had the same, later calls.
            if users_objects:
                warnings.warn(
                    "The dataset's set_epoch has been called for later epochs than the "
                    "checkpoint's. If each call builds on the last, as a shuffle in place does, "
                    "load the checkpoint into a new loader with a new dataset.",
                    stacklevel=4,
                )
        self.source.refresh()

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
