"""Sees whether the user has called `set_epoch` on a sampler that has no `epoch` attribute."""

from __future__ import annotations

import copy
import weakref
from contextlib import suppress
from numbers import Integral
from typing import Any

from feedline._batches.digest import digest
from feedline._random.generators import generator_types, get_state
from feedline._system.attributes import attributes
from feedline.samplers._inspector import SamplerInspector

_BEGINNING = 64  # The first items of a long list are enough to show that it has been shuffled.

Contents = dict[tuple[int, str], Any]  # by an object's number and an attribute's name

# What the last pass over each sampler left, for scripts that make a new loader in each epoch.
_last_passes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _OurEpoch(int):
    """Tells the epoch that we set from the same number, set again by the user."""

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class EpochWatcher:
    """The user's call shows as a change in the attributes that our own call changes."""

    def __init__(self, inspector: SamplerInspector, dataset: Any) -> None:
        self._inspector, self._dataset = inspector, dataset
        takes_epoch = any(hasattr(sampler, "set_epoch") for sampler in inspector.nested)
        self._is_needed = takes_epoch and inspector.epoch() is None
        self._after_last_pass = self._hashes(inspector)
        self._written: set[tuple[int, str]] | None = (
            None  # what `set_epoch` has been seen to change
        )
        self.user_sets_epoch = False
        with suppress(KeyError, TypeError):
            self._after_last_pass, self._written, self.user_sets_epoch = _last_passes[
                inspector.sampler
            ]

    def begin_pass(self) -> None:
        changed = _differences(self._after_last_pass, self._hashes(self._inspector))
        if changed and self._written is None:  # A call on a copy shows which changes count.
            with suppress(Exception):
                twin = SamplerInspector(
                    copy.deepcopy(self._inspector.sampler, {id(self._dataset): self._dataset})
                )
                self._call(twin, _OurEpoch(1))
                self._call(twin, _OurEpoch(0))
        was_set = bool(changed & (self._written or set()))
        # The same number set again would show no change, so the epoch stays the user's business.
        # But a sampler with a state changes just as much when that is loaded.
        is_stateful = hasattr(self._inspector.sampler, "load_state_dict")
        self.user_sets_epoch = was_set or (self.user_sets_epoch and not is_stateful)

    def set_epoch(self, epoch: int, insist: bool) -> None:
        if self.user_sets_epoch and not insist:
            return
        inspector, is_first = self._inspector, self._is_needed and self._written is None
        before = contents(inspector, self._dataset)
        self._call(inspector, ours := _OurEpoch(epoch))
        if is_first and not (epoch or insist):
            # The number that ours has replaced is an epoch set before the loader was made.
            replaced = (
                before.get(k) for k, now in contents(inspector, None).items() if now is ours
            )
            earlier: Any = next((n for n in replaced if isinstance(n, Integral) and int(n) > 0), 0)
            if earlier:
                self.user_sets_epoch = type(earlier) is not _OurEpoch
                inspector.set_epoch(earlier if self.user_sets_epoch else ours)

    def end_pass(self) -> None:
        if self._is_needed:
            self._after_last_pass = self._hashes(self._inspector)
            self._kept = contents(
                self._inspector, self._dataset
            )  # This keeps their ids from reuse.
            with suppress(TypeError):
                _last_passes[self._inspector.sampler] = (
                    self._after_last_pass,
                    self._written,
                    self.user_sets_epoch,
                )

    def _call(self, inspector: SamplerInspector, epoch: int) -> None:
        before = self._hashes(inspector)
        inspector.set_epoch(epoch)
        self._written = _differences(before, self._hashes(inspector)) | (self._written or set())

    def _hashes(self, inspector: SamplerInspector) -> Contents:
        values = contents(inspector, self._dataset) if self._is_needed else {}
        return {key: (id(x), short_hash(x, with_generators=True)) for key, x in values.items()}


def contents(inspector: SamplerInspector, dataset: Any) -> Contents:
    """The attributes of the sampler, and of those that it wraps."""
    samplers = list(inspector.nested)
    for sampler in samplers:
        inner = (x for x in attributes(sampler).values() if hasattr(type(x), "set_epoch"))
        samplers += [x for x in inner if not any(x is known for known in (dataset, *samplers))]
    return {
        (number, name): value
        for number, sampler in enumerate(samplers)
        for name, value in attributes(sampler).items()
        if value is not dataset
    }


def short_hash(value: Any, with_generators: bool = False) -> bytes:
    def describe(other: Any) -> Any:
        if not issubclass(type(other), generator_types()):
            return id(other)
        with suppress(NotImplementedError):  # The system's generator has no state.
            return digest(get_state(other)) if with_generators else None
        return None

    return digest(value, describe, depth=3, most=_BEGINNING)


def _differences(before: Contents, after: Contents) -> set[tuple[int, str]]:
    return {key for key, _ in before.items() ^ after.items()}
