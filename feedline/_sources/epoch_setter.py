"""Calls a dataset's `set_epoch` so that every copy of the dataset ends up in the same state.

A call may build on the earlier ones, as a shuffle in place does. So the calls are recorded, and a
copy that has missed some (in a persistent worker, or in a resumed run) gets them all, in order.
"""

from __future__ import annotations

import copy
import ctypes
from typing import Any

import numpy as np

from feedline._batches.digest import digest
from feedline._batches.tensors import as_array, is_plain_tensor
from feedline._random.context import current
from feedline._random.generators import HeldGenerators, States, set_states
from feedline._random.seeding import PrivateGlobals, derive, framework_generators, seed_globals
from feedline._sources.copies import copy_dataset
from feedline._system.attributes import reachable
from feedline._system.finalizers import WeakBag
from feedline._transport.overlaps import is_shared_memory
from feedline.datasets._traits import Builtin, defines_only_ours, traits

Calls = tuple[tuple[int, int, int], ...]  # runs of consecutive epochs: (seed, first epoch, count)

_all: WeakBag[EpochSetter] = WeakBag()


class EpochSetter:
    """Makes and records the calls on one copy of a dataset. It travels to workers with that copy.

    Args:
        only_mixtures: Follow the frameworks' loaders, which don't call the user's `set_epoch`.
        seeds_held: Whether the generators that the dataset holds are ours to seed.
    """

    def __init__(self, dataset: Any, only_mixtures: bool, is_stream: bool, seeds_held: bool):
        self.dataset = dataset
        self._only_mixtures, self._is_stream = only_mixtures, is_stream
        self._seeds_held = seeds_held
        self.calls: Calls = ()
        self.overruled = False  # Another loader has called `set_epoch` on a part of the dataset.
        self.asked_for_lane = False  # The last call used `get_worker_info()`.
        # The generators that the last call used or seeded, as it left them, and those that it made.
        self.used_generators: States = []
        self.made_generators: States = []
        self.version_1_epoch: int | None = None  # It began under checkpoint version 1's seeding.
        self._affected: list[Any] = []
        _all.add(self)

    def tells_dataset(self) -> bool:
        return not self._only_mixtures and hasattr(self.dataset, "set_epoch")

    def targets(self) -> list[Any]:
        """What `set_epoch` is called on. Our mixtures need it even where the dataset has none."""
        return [self.dataset] if self.tells_dataset() else list(traits(self.dataset).mixtures)

    def affected(self) -> list[Any]:
        """The objects that a call may be passed on to."""
        if self._only_mixtures:
            return self.targets()
        parts = (part for target in self.targets() for _, part in reachable(target))
        return [*self.targets(), *(part for part in parts if hasattr(type(part), "set_epoch"))]

    def affected_users_objects(self) -> list[Any]:
        """Those of the affected objects whose `set_epoch` is the user's code."""
        return [
            each
            for each in self.affected()
            if not (isinstance(each, Builtin) and defines_only_ours(type(each), "set_epoch"))
        ]

    def may_change_shared_memory(self) -> bool:
        """If so, a persistent worker that repeated the call would change that memory twice."""
        return bool(self.calls) and not self._only_mixtures and self.holds_shared_arrays()

    def holds_shared_arrays(self) -> bool:
        arrays = (as_array(part) for _, part in reachable(self.dataset) if _is_shared_array(part))
        return any(array.size > 1 and array.flags.writeable for array in arrays)

    def shared_with(self, objects: list[Any]) -> list[Any]:
        """Those of the objects that the last call affected too."""
        own = set(map(id, self._affected))
        return [each for each in objects if id(each) in own]

    def begin_pass(self, seed: int, epoch: int) -> None:
        """Make the call for a new pass. A mixture keeps any epoch that the user has set on it."""
        if not (targets := self.targets()):
            return
        if not self.tells_dataset():
            chosen = [mixture.epoch for mixture in targets if mixture._epoch_was_set]
            if chosen:
                epoch = chosen[0]
            elif self._only_mixtures:  # Like our samplers, it counts passes under all loaders.
                epoch = targets[0].epoch + (targets[0]._epoch_was_set is not None)
            targets = [mixture for mixture in targets if not mixture._epoch_was_set]
        self._call(targets, seed, epoch)
        self._note_affected()

    def catch_up(self, calls: Calls) -> bool:
        """Make whichever of these calls this copy has missed.

        No call can be taken back. If the copy has had others, only the last is made again, which
        is enough for a `set_epoch` that starts from scratch, and the result is False.
        """
        had, wanted = _expanded(self.calls), _expanded(calls)
        is_exact = had == wanted[: len(had)]
        missed = wanted[len(had) :] if is_exact else []
        for seed, epoch in missed or (wanted[-1:] if self.overruled or not is_exact else []):
            self._call(self.targets(), seed, epoch)
        self.calls = calls
        self._note_affected()
        return is_exact

    def with_copy(self, deep: bool = False, changed: bool = False) -> EpochSetter:
        """A setter for a new copy of the dataset. The arguments are those of `copy_dataset`."""
        other = copy.copy(self)
        other.dataset, memo = copy_dataset(self.dataset, deep=deep, changed=changed)
        other.used_generators = [(memo.get(id(g), g), state) for g, state in self.used_generators]
        other.made_generators = [(memo.get(id(g), g), state) for g, state in self.made_generators]
        other._affected = []
        return other

    def _call(self, targets: list[Any], seed: int, epoch: int) -> None:
        """The call draws from generators that are seeded for it, and put back afterwards."""
        entropy, outer = derive(seed, "set_epoch", epoch), (current.entropy, current.generator)
        owner = self.dataset if self._seeds_held and not self._only_mixtures else None
        held = HeldGenerators(as_version_1=epoch == self.version_1_epoch, dataset=owner)
        before = held.states()
        try:
            current.entropy, current.generator, current.was_asked = entropy, None, False
            held.seed(derive(seed, "held", epoch, 0) if self._is_stream else entropy)
            seeded = {id(generator): digest(state) for generator, state in held.states()}
            with PrivateGlobals(entropy):
                if self._is_stream:
                    seed_globals(entropy, framework_generators())
                for target in targets:
                    (target._move_to if self._only_mixtures else target.set_epoch)(epoch)
            after = (HeldGenerators(dataset=owner) if self._is_stream else held).states()
        finally:
            current.entropy, current.generator = outer
            set_states(before)
        self.used_generators = [(g, s) for g, s in after if seeded.get(id(g)) != digest(s)]
        self.made_generators = [(g, s) for g, s in after if id(g) not in seeded]
        self.calls, self.asked_for_lane = _with_call(self.calls, seed, epoch), current.was_asked
        for mixture in traits(self.dataset).mixtures:
            mixture._epoch_was_set = False

    def _note_affected(self) -> None:
        self._affected = self.affected()
        for setter in _all:
            setter.overruled |= bool(setter.shared_with(self._affected))
        self.overruled = False


def _is_shared_array(value: Any) -> bool:
    is_array = issubclass(type(value), (np.ndarray, ctypes.Array)) or is_plain_tensor(value)
    return is_array and is_shared_memory(value)


def last_call(calls: Calls) -> tuple[int, int]:
    """Return the seed and the epoch of the last call."""
    seed, first, count = calls[-1]
    return seed, first + count - 1


def _with_call(calls: Calls, seed: int, epoch: int) -> Calls:
    if calls and last_call(calls) == (seed, epoch - 1):
        return *calls[:-1], (seed, calls[-1][1], calls[-1][2] + 1)
    return *calls, (seed, epoch, 1)


def _expanded(calls: Calls) -> list[tuple[int, int]]:
    return [(seed, first + step) for seed, first, count in calls for step in range(count)]
