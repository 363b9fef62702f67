"""The states of the global generators, as values that a checkpoint can hold."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from feedline._system.libraries.paddle import set_generator_state


def get_all() -> dict[str, Any]:
    states = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state().numpy()
    if (paddle := sys.modules.get("paddle")) is not None:
        states["paddle"] = paddle.get_rng_state("cpu")[0].__getstate__()
    return states


def changed_since(before: dict[str, Any]) -> dict[str, Any]:
    """The present states of those generators that have been drawn from or seeded."""
    return {
        name: state
        for name, state in get_all().items()
        if name in before and pickle.dumps(state) != pickle.dumps(before[name])
    }


def set_all(states: dict[str, Any]) -> None:
    if "random" in states:
        random.setstate(states["random"])
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.from_numpy(states["torch"]))
    if "paddle" in states:
        set_generator_state(states["paddle"])


@contextmanager
def recording_draws() -> Iterator[dict[str, Any]]:
    """Afterwards, the dict holds the earlier state of each global generator that was drawn from."""
    before = get_all()
    drawn: dict[str, Any] = {}
    yield drawn
    drawn.update({name: before[name] for name in changed_since(before)})


@contextmanager
def replaying_draws(drawn: dict[str, Any]) -> Iterator[None]:
    """Repeat what was recorded, unnoticed by the training process's generators."""
    trainers = get_all()
    set_all(drawn)
    try:
        yield
    finally:
        set_all(trainers)
