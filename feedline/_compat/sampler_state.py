"""What a stock sampler's order depends on, saved so that it can be given again."""

from __future__ import annotations

import copy
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from feedline._system.libraries.paddle import set_generator_state
from feedline._system.ranks import Shard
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
            "epochs": [_epoch_of(sampler) for sampler in self.nested],
            "states": [state_of(sampler) for sampler in self.nested],
            "generators": self.generator_states(),
        }

    def restore(self, saved: States, epochs_later: int = 0) -> None:
        for sampler, epoch, state in zip(
            self.nested, saved["epochs"], saved["states"], strict=True
        ):
            if epoch is not None:
                sampler.set_epoch(epoch + epochs_later)
            if state is not None:
                sampler.load_state_dict(copy.deepcopy(state))
        self.restore_generators(saved["generators"])


@contextmanager
def recording_draws() -> Iterator[States]:
    """Afterwards, the dict holds the earlier state of each global generator that was drawn from."""
    before, drawn = _global_states(), States()
    yield drawn
    for name, state in _global_states().items():
        if name in before and pickle.dumps(state) != pickle.dumps(before[name]):
            drawn[name] = before[name]


@contextmanager
def replaying_draws(drawn: States) -> Iterator[None]:
    """Repeat what was recorded, unnoticed by the trainer's generators."""
    trainers = _global_states()
    _set_global_states(drawn)
    try:
        yield
    finally:
        _set_global_states(trainers)


def _global_states() -> States:
    states = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state().numpy()
    if (paddle := sys.modules.get("paddle")) is not None:
        states["paddle"] = paddle.get_rng_state("cpu")[0].__getstate__()
    return states


def _set_global_states(states: States) -> None:
    if "random" in states:
        random.setstate(states["random"])
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.from_numpy(states["torch"]))
    if "paddle" in states:
        set_generator_state(states["paddle"])


def _epoch_of(sampler: Any) -> int | None:
    epoch = getattr(sampler, "epoch", None)
    return epoch if isinstance(epoch, int) and hasattr(sampler, "set_epoch") else None
