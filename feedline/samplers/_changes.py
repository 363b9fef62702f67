"""Sees whether the user has called `set_epoch` on a sampler that has no `epoch` attribute."""

from __future__ import annotations

import copy
import weakref
from contextlib import suppress
from numbers import Integral
from typing import Any

from feedline.samplers._inspector import AttributeKey, SamplerInspector, short_hash

_Hashes = dict[AttributeKey, tuple[int, bytes]]  # each value's id and hash

# What the last pass over each sampler left, for scripts that make a new loader in each epoch.
_last_passes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class OurEpoch(int):
    """An epoch that the loader has set. Its type tells it from the same number set by the user."""

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class EpochWatcher:
    """Calls `set_epoch` for the loader, unless the user does.

    It notes which attributes its own call changes. If one of those changes between two passes,
    the user has made the call.
    """

    def __init__(self, inspector: SamplerInspector, dataset: Any) -> None:
        self._inspector, self._dataset = inspector, dataset
        takes_epoch = any(hasattr(sampler, "set_epoch") for sampler in inspector.nested)
        self._is_needed = takes_epoch and inspector.epoch() is None
        self._last_hashes = self._hashes(inspector)
        self._written: set[AttributeKey] | None = None  # what `set_epoch` has been seen to change
        self.user_sets_epoch = False
        with suppress(KeyError, TypeError):
            self._last_hashes, self._written, self.user_sets_epoch = _last_passes[inspector.sampler]

    def begin_pass(self) -> None:
        sampler = self._inspector.sampler
        changed = self._changed_since(self._last_hashes, self._inspector)
        if changed and self._written is None:  # A call on a copy shows which changes count.
            with suppress(Exception):
                clone = SamplerInspector(copy.deepcopy(sampler, {id(self._dataset): self._dataset}))
                self._call(clone, OurEpoch(1))
                self._call(clone, OurEpoch(0))
        was_set = bool(changed & (self._written or set()))
        # Setting the same number again changes nothing, so we assume that a user who has made the
        # call keeps making it. We don't with a stateful sampler, which loading also changes.
        is_stateful = hasattr(sampler, "load_state_dict")
        self.user_sets_epoch = was_set or (self.user_sets_epoch and not is_stateful)

    def set_epoch(self, epoch: int, force: bool) -> None:
        """With `force`, the call is made even if the user sets the epoch."""
        if self.user_sets_epoch and not force:
            return
        inspector, is_first = self._inspector, self._is_needed and self._written is None
        before = inspector.contents(self._dataset)
        self._call(inspector, ours := OurEpoch(epoch))
        if is_first and not (epoch or force):
            # The number that ours has replaced is an epoch set before the loader was made.
            replaced = (before.get(k) for k, now in inspector.contents(None).items() if now is ours)
            earlier: Any = next((n for n in replaced if isinstance(n, Integral) and int(n) > 0), 0)
            if earlier:
                self.user_sets_epoch = type(earlier) is not OurEpoch
                inspector.set_epoch(earlier if self.user_sets_epoch else ours)

    def end_pass(self) -> None:
        if self._is_needed:
            inspector = self._inspector
            self._last_hashes = hashes = self._hashes(inspector)
            self._kept = inspector.contents(self._dataset)  # This keeps their ids from reuse.
            with suppress(TypeError):
                _last_passes[inspector.sampler] = hashes, self._written, self.user_sets_epoch

    def _call(self, inspector: SamplerInspector, epoch: int) -> None:
        before = self._hashes(inspector)
        inspector.set_epoch(epoch)
        self._written = self._changed_since(before, inspector) | (self._written or set())

    def _hashes(self, inspector: SamplerInspector) -> _Hashes:
        values = inspector.contents(self._dataset) if self._is_needed else {}
        return {key: (id(x), short_hash(x, with_generators=True)) for key, x in values.items()}

    def _changed_since(self, before: _Hashes, inspector: SamplerInspector) -> set[AttributeKey]:
        return {key for key, _ in before.items() ^ self._hashes(inspector).items()}
