"""Checks a checkpoint against a loader, and brings the dataset to where the checkpoint saw it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from feedline._loader import checkpoint
from feedline._loader.checkpoint import Checkpoint, Position
from feedline._loader.live_epochs import copy_dataset_for_live_epochs
from feedline._loader.rules import Rules
from feedline._sources.base import SavedCursor, Source
from feedline._sources.epoch_setter import EpochSetter
from feedline._sources.indexed import states as dataset_states
from feedline._system.ranks import ALONE, detect
from feedline.datasets._traits import length_of, traits

_LENGTHS = ("length", "batches")  # Fingerprint keys that end so may follow from `set_epoch`.
# No call of `set_epoch` changes these.
_SETTINGS = (
    "order",
    "drop_last",
    "lanes",
    "shuffle_buffer",
    "sampler_seed",
)

_OTHER_RULES = (
    "The checkpoint is for another order. It was saved by a loader that shuffles in another way: "
    "one follows feedline's rules, and the other follows torch's or Paddle's. Use the same class "
    "as before, and don't add or remove seed=, shard=, lanes=, steps_per_epoch= or shuffle_buffer=."
)
_CALLED_LATER = (
    "The dataset's set_epoch has been called for later epochs than the checkpoint's. If each call "
    "builds on the last, as a shuffle in place does, load the checkpoint into a new loader with a "
    "new dataset."
)


class Restorer:
    """`end_workers` is called when the workers' copies of the dataset have become out of date."""

    def __init__(
        self, source: Source, rules: Rules, setter: EpochSetter, end_workers: Callable[[], None]
    ) -> None:
        self._source, self._rules, self._setter = source, rules, setter
        self._end_workers = end_workers

    def restore(self, state: Any, asked_seed: int | None, epoch_over: bool) -> Position:
        """Return where the next pass starts. A refusal is a ValueError, and changes nothing."""
        source, rules = self._source, self._rules
        checkpoints = checkpoint.read_all(state)
        rank, world = detect() if source.shard == ALONE else source.shard
        saved = checkpoints[rank if len(checkpoints) == world else 0]
        position = saved.position
        if saved.fingerprint.get("loader") != rules.fingerprint(source).get("loader"):
            raise ValueError(_OTHER_RULES)
        if asked_seed not in (None, position.seed):  # A loader with no seed takes the checkpoint's.
            change = {"seed": f"was {position.seed} and is now {asked_seed}"}
            checkpoint.refuse(change, remedy="Pass the checkpoint's seed to the loader.")
        if position.epoch:
            source.check_epoch(True, False)

        with ExitStack() as undo:
            undo.callback(source.rewind, source.fingerprint())
            is_stale = source.rewind(saved.fingerprint)
            position = self._replay_set_epoch(saved, undo)
            position = rules.restore(position, epoch_over, undo)
            cursors = [
                SavedCursor(
                    position.cursor if each is saved else rules.cursor_in(each.position),
                    position.epoch,
                    each.fingerprint,
                    position.seed,
                    is_own=each is saved,
                    is_begun=position.begun,
                    is_skipped=epoch_over and position.begun,
                )
                for each in checkpoints
            ]
            cursor = source.resume(cursors)
            undo.pop_all()
        if is_stale or position.dataset_states is not None:
            self._end_workers()
        if self._setter.version_1_epoch != position.version_1_epoch:
            self._setter.version_1_epoch = position.version_1_epoch
            self._end_workers()  # Persistent workers have a setter of their own.
        return position._replace(cursor=cursor)

    def _differences(self, saved: Checkpoint) -> dict[str, str]:
        found = checkpoint.differences(saved, self._rules.fingerprint(self._source))
        return {key: text for key, text in found.items() if key not in self._source.shape_keys}

    def _replay_set_epoch(self, saved: Checkpoint, undo: ExitStack) -> Position:
        """No call can be taken back, so all that can be checked is checked before the first."""
        source, setter, position = self._source, self._setter, saved.position
        differences = self._differences_with_state(saved, undo)
        # Version 1 undid its call of `set_epoch` after an epoch, and before a stream's lanes made
        # their own. That call counts only if the dataset's length depends on it.
        if saved.version == 1 and (source.stream or not position.begun) and not differences:
            position = position._replace(calls=())
        if setter.calls == position.calls:
            checkpoint.refuse(differences)
            return position

        users_objects = setter.affected_users_objects()
        if not users_objects:
            checkpoint.refuse(differences)
        elif differences:
            self._check_before_calls(saved, differences)
        copy_dataset_for_live_epochs(users_objects)
        undo.callback(self._replay, setter.calls, setter.version_1_epoch)
        if not self._replay(position.calls, position.version_1_epoch) and users_objects:
            warnings.warn(_CALLED_LATER, stacklevel=6)
        if position.calls:
            checkpoint.refuse(self._differences_with_state(saved, undo))
        return position

    def _differences_with_state(self, saved: Checkpoint, undo: ExitStack) -> dict[str, str]:
        """A dataset's own state may decide its length, so it is loaded before the comparison."""
        if (states := saved.position.dataset_states) is not None:
            dataset = self._source.dataset
            undo.callback(dataset_states.load, dataset, dataset_states.save(dataset))
            dataset_states.load(dataset, states)
            self._source.refresh()
        return self._differences(saved)

    def _check_before_calls(self, saved: Checkpoint, differences: dict[str, str]) -> None:
        """The user's `set_epoch` may explain a difference. It is tried on a copy, to find out."""
        checkpoint.refuse({key: differences[key] for key in _SETTINGS if key in differences})
        if not saved.position.calls:  # The call for the first epoch has yet to set the length.
            checkpoint.refuse({k: v for k, v in differences.items() if not k.endswith(_LENGTHS)})
            return
        if self._setter.holds_shared_arrays():  # A call on a copy could change those.
            return
        try:
            copy = self._setter.with_copy(deep=True)
            copy.catch_up(saved.position.calls)
        except Exception:  # The comparison is made after the calls on the dataset itself.
            return
        ours = {"dataset_length": length_of(copy.dataset), **traits(copy.dataset).fingerprint()}
        found = checkpoint.differences(saved, ours)
        checkpoint.refuse({key: text for key, text in found.items() if key in ours})

    def _replay(self, calls: Any, version_1_epoch: int | None) -> bool:
        setter = self._setter
        is_reseeded = setter.version_1_epoch != version_1_epoch
        setter.version_1_epoch = version_1_epoch
        is_exact = setter.catch_up(calls)
        if is_reseeded or not is_exact:
            self._end_workers()  # Persistent workers have had other calls.
        self._source.refresh()
        return is_exact
