"""Watches someone else's sampler for changes: those that the user makes, and its own."""

from __future__ import annotations

from typing import Any

from feedline._digest import digest
from feedline.samplers._guest import Guest


class _OurEpoch(int):
    """Tells the epoch that we set from the same number, set again by the user."""

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class Changes:
    """Compares hashes of the sampler's attributes at the start and the end of each pass."""

    def __init__(self, guest: Guest, dataset: Any) -> None:
        self._guest, self._dataset = guest, dataset
        self._takes_epoch = any(hasattr(sampler, "set_epoch") for sampler in guest.nested)
        self._hides_epoch = self._takes_epoch and guest.epoch() is None
        self._after_last_pass = self._everything()
        self._epoch_names: set[str] | None = None  # what `set_epoch` has been seen to change
        self.user_sets_epoch = self._user_keeps_epoch = False

    def begin_pass(self) -> None:
        """See whether the user has called `set_epoch`, on a sampler with no `epoch` attribute."""
        changed = _differences(self._after_last_pass, self._everything())
        if self._epoch_names is not None:
            changed &= self._epoch_names
        self.user_sets_epoch = bool(changed) or self._user_keeps_epoch
        # The same number set again would show no change, so from now on it is left to the user.
        values = self._guest.attributes()
        if self._epoch_names is not None or not hasattr(self._guest.sampler, "load_state_dict"):
            self._user_keeps_epoch |= any(type(values.get(name)) is int for name in changed)

    def set_epoch(self, epoch: int, insist: bool) -> None:
        """Call the sampler's `set_epoch`, unless the user has."""
        if self.user_sets_epoch and not insist:
            return
        guest, before, values = self._guest, self._everything(), self._guest.attributes()
        guest.set_epoch(ours := _OurEpoch(epoch))
        if self._hides_epoch and self._epoch_names is None and not (epoch or insist):
            # The number that ours has replaced is an epoch set before the loader was made.
            replaced = (values.get(name) for name, now in guest.attributes().items() if now is ours)
            if earlier := next((n for n in replaced if type(n) is int and n > 0), None):
                guest.set_epoch(earlier)
                self.user_sets_epoch = self._user_keeps_epoch = True
        self._epoch_names = _differences(before, self._everything()) | (self._epoch_names or set())

    def end_pass(self) -> None:
        self._after_last_pass = self._everything()

    def own_state(self) -> dict[str, bytes]:
        """What the sampler holds, apart from its epoch and its generators' states."""
        return {
            name: digest(value)
            for name, value in self._guest.attributes().items()
            if value is not self._dataset and not (name.endswith("epoch") and self._takes_epoch)
        }

    def _everything(self) -> dict[str, bytes]:
        """Nothing, where there is no hidden epoch to look for."""
        if not self._hides_epoch:
            return {}
        values = {**self._guest.attributes(), **self._guest.generator_states()}
        return {name: digest(x) for name, x in values.items() if x is not self._dataset}


def _differences(before: dict[str, bytes], after: dict[str, bytes]) -> set[str]:
    return {name for name, _ in before.items() ^ after.items()}
