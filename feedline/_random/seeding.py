"""Derives each batch's seed, seeds the global generators, and restores their state afterwards."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._system.libraries import numpy, paddle

MASK32 = 0xFFFFFFFF
# Multiples of 2**32 / golden ratio stay evenly spread, so epochs of any length number their
# batches without overlap until a run has passed about 1.5 billion of them.
EPOCH_STRIDE = 0x9E3779B9


def derive(*parts: int | str) -> int:
    """A 64-bit key that depends on every part, and is the same in every release."""
    import hashlib

    text = repr([part if isinstance(part, str) else int(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def fresh_seed() -> int:
    # 53 bits survive JSON readers that hold numbers as doubles.
    return int.from_bytes(os.urandom(8), "little") >> 11


def batch_entropy(key: int, epoch: int, serial: int) -> int:
    """Return a batch's seed. torch keeps only its low 32 bits, so those differ for each batch."""
    x = (epoch * EPOCH_STRIDE + serial + key) & MASK32
    x = (x ^ x >> 16) * 0x85EBCA6B & MASK32
    x = (x ^ x >> 13) * 0xC2B2AE35 & MASK32
    return key ^ x ^ x >> 16


def framework_generators() -> list[Any]:
    """The global CPU generators of the frameworks that are imported."""
    found = []
    if (torch := sys.modules.get("torch")) is not None:
        found.append(torch.default_generator)
    if sys.modules.get("paddle") is not None:
        found.append(paddle.default_generator())
    return found


def global_generators() -> list[Any]:
    python = random.seed.__self__  # type: ignore[attr-defined]
    return [python, numpy.GLOBAL_GENERATOR, *framework_generators()]


def seed_globals(entropy: int, frameworks: list[Any]) -> None:
    random.seed(entropy)
    np.random.seed(entropy & MASK32)
    for generator in frameworks:
        # torch and NumPy share an algorithm: equal seeds would give them equal draws.
        generator.manual_seed((entropy ^ 0x5BD1E995) & MASK32)


class GlobalState:
    """The state of the global generators, which `restore` puts back.

    It keeps NumPy's bit generator itself, because a copy is slow. Before drawing from NumPy, give
    it another one with `use_bits`.
    """

    def __init__(self) -> None:
        self._python = random.getstate()
        self._frameworks = [(each, each.get_state()) for each in framework_generators()]
        self._bits, self._normal = numpy.global_state()

    def restore(self) -> None:
        random.setstate(self._python)
        for generator, state in self._frameworks:
            generator.set_state(state)
        use_bits(self._bits)
        if self._normal is not None:  # `use_bits` discards the saved normal deviate.
            state = {**self._bits.state, "has_gauss": 1, "gauss": self._normal}
            numpy.GLOBAL_GENERATOR.set_state(state)


use_bits: Callable[[np.random.BitGenerator], None] = np.random.mtrand.set_bit_generator


class PrivateGlobals:
    """Inside this context the global generators follow a stream of their own.

    The stream continues each time the context is entered. The outer state is restored on exit.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: GlobalState | None = None

    def __enter__(self) -> None:
        self._trainers = GlobalState()
        if self._own is None:
            use_bits(np.random.MT19937(0))
            seed_globals(derive(self._seed, "globals"), framework_generators())
        else:
            self._own.restore()

    def __exit__(self, *_: object) -> None:
        self._own = GlobalState()
        self._trainers.restore()
