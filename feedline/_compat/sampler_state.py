"""What a stock sampler's order depends on, saved so that it can be given again."""

from __future__ import annotations

import copy
from typing import Any

from feedline._system.ranks import Shard
from feedline.samplers._changes import OurEpoch
from feedline.samplers._inspector import SamplerInspector, state_of

States = dict[str, Any]


class SamplerState(SamplerInspector):
    """A sampler and those inside it: their epochs, their generators and any state of their own."""

    def __init__(self, sampler: Any) -> None:
        super().__init__(sampler)
        # accelerate and Lightning wrap one batch sampler in another.
        while (inner := getattr(self.nested[-1], "batch_sampler", None)) is not None:
            if any(inner is outer for outer in self.nested):
                break
            self.nested += SamplerInspector(inner).nested

    def shard(self) -> Shard:
        for sampler in self.nested:
            if type(sampler).__name__ == "BatchSamplerShard":  # accelerate's
                return Shard(sampler.process_index, sampler.num_processes)
        return super().shard()

    def save(self) -> States:
        return {
            "epochs": self.epochs(),
            "states": [state_of(sampler) for sampler in self.nested],
            "generators": self.generator_states(),
        }

    def epochs(self) -> list[int | None]:
        return [_epoch_of(sampler) for sampler in self.nested]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for sampler, now, epoch in zip(self.nested, self.epochs(), epochs, strict=True):
            if epoch is not None and epoch != now:
                sampler.set_epoch(int(epoch))

    def has_unseen_epoch(self) -> bool:
        """Whether `set_epoch` changes something that a checkpoint doesn't hold."""
        takers = [sampler for sampler in self.nested if hasattr(sampler, "set_epoch")]
        return bool(takers) and all(_epoch_of(sampler) is None for sampler in takers)

    def mark_epochs(self) -> None:
        """Give each epoch a type that tells it from the same number set again by the user."""
        for sampler, epoch in zip(self.nested, self.epochs(), strict=True):
            if epoch is not None and "epoch" in getattr(sampler, "__dict__", ()):
                sampler.epoch = OurEpoch(epoch)

    def restore(self, saved: States, epochs_later: int = 0) -> None:
        for sampler, epoch, state in zip(
            self.nested, saved["epochs"], saved["states"], strict=True
        ):
            if epoch is not None:
                sampler.set_epoch(epoch + epochs_later)
            if state is not None:
                sampler.load_state_dict(copy.deepcopy(state))
        self.restore_generators(saved["generators"])


def _epoch_of(sampler: Any) -> int | None:
    epoch = getattr(sampler, "epoch", None)
    return epoch if isinstance(epoch, int) and hasattr(sampler, "set_epoch") else None
