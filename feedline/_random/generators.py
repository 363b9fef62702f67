"""Finds and seeds the random generators that a dataset or its transforms hold."""

from __future__ import annotations

import gc
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from feedline._batches.digest import digest
from feedline._random.seeding import EPOCH_STRIDE, MASK32, batch_entropy, global_generators
from feedline._system.attributes import CONTAINERS, is_long, reachable, search, search_further
from feedline._system.libraries.numpy import bit_generator

States = list[tuple[Any, Any]]  # Each pair is a generator and a state for it.

_MOST_WATCHED = 64
_WATCHED_CONTAINERS = (dict, list, defaultdict)


class FoundGenerator(NamedTuple):
    path: str
    generator: Any
    first_state: Any  # Its state when it was found.
    number: int  # It decides the seed. Generators that started in one state share a number.


class HeldGenerators:
    """Finds the generators that `owners` hold, and seeds each of them differently.

    Args:
        states: The first states of some generators, to use in place of their present ones.
        as_version_1: Find and seed them as the release that wrote checkpoint version 1 did.
    """

    def __init__(self, states: States | None = None, as_version_1: bool = False, **owners: Any):
        self._as_version_1 = as_version_1
        self.found: list[FoundGenerator] = []
        self._owners, self._batches = owners, 0
        self._layouts: set[tuple[frozenset[type], int]] = set()
        self._search(states or [])

    def seed(self, entropy: int) -> None:
        for _, generator, _, number in self.found:
            seed = batch_entropy(entropy, number, 0) & ~MASK32
            seed |= (entropy + number * EPOCH_STRIDE) & MASK32
            bits = bit_generator(generator)
            if isinstance(generator, random.Random):
                generator.seed(seed + (number << 64))
            elif bits is None:
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.RandomState) and type(bits) is np.random.MT19937:
                generator.seed(seed & MASK32)
            else:
                set_state(generator, type(bits)(seed).state)

    def states(self) -> States:
        return [(held.generator, get_state(held.generator)) for held in self.found]

    def look_again(self) -> list[FoundGenerator] | None:
        """Call this after each batch. It returns any new generators, or None if it didn't search.

        A search is slow. It is made after batches 1, 16, 256 and so on, and whenever one of the
        nearest objects holds another generator than before, or an object of a new type.
        """
        self._batches = batches = self._batches + 1
        is_due = batches & (batches - 1) == 0 and batches.bit_length() % 4 == 1
        is_watched = batches < 64 or batches % 16 == 0  # Even this check slows tiny batches.
        if not (is_due or (is_watched and self._has_new_layout())):
            return None
        paths = {held.path for held in self.found}
        self._search([(held.generator, held.first_state) for held in self.found])
        return [held for held in self.found if held.path not in paths]

    def _search(self, states: States) -> None:
        owners, kinds = self._owners, generator_types()
        parts = list(reachable(list(owners.values())) if self._as_version_1 else search(**owners))
        skipped = set(map(id, global_generators()))
        found = [(path, value) for path, value in parts if issubclass(type(value), kinds)]
        skipped |= {id(bit_generator(value)) for _, value in found}
        found += [part for part in parts if issubclass(type(part[1]), np.random.BitGenerator)]
        earlier = {id(generator): state for generator, state in states}
        numbers: dict[bytes, int] = {}
        self.found = []
        for path, generator in found:
            if id(generator) not in skipped and not isinstance(generator, random.SystemRandom):
                state = earlier[id(generator)] if id(generator) in earlier else get_state(generator)
                number = len(self.found) + 1
                number = number if self._as_version_1 else numbers.setdefault(digest(state), number)
                self.found.append(FoundGenerator(path, generator, state, number))
        nearest = [value for _, value in parts[:_MOST_WATCHED] if _is_small(value)]
        classes = {type(value) for value in nearest if type(value).__module__ != "builtins"}
        dicts = [x for x in gc.get_referents(*nearest, *classes) if type(x) is dict]
        self._containers = [x for x in (*nearest, *dicts) if type(x) in _WATCHED_CONTAINERS]
        self._objects = [
            x for x in nearest if type(x) in classes and not issubclass(type(x), CONTAINERS)
        ]
        self._kinds: list[type] = []
        self._has_new_layout()

    def _has_new_layout(self) -> bool:
        """Whether the nearest objects hold a new set of types, or a new number of generators."""
        if max(map(len, self._containers), default=0) > _MOST_WATCHED:
            self._containers = list(filter(_is_small, self._containers))
        kinds = list(map(type, gc.get_referents(*self._objects, *self._containers)))
        if kinds == self._kinds:
            return False
        self._kinds, known = kinds, len(self._layouts)
        self._layouts.add((frozenset(kinds), sum(map(kinds.count, generator_types()))))
        return len(self._layouts) > known


def generator_out_of_reach(**owners: Any) -> str | None:
    """The path of an object that holds generators which `HeldGenerators` doesn't find."""
    known = [("", generator) for generator in global_generators()]
    return search_further([*search(**owners), *known], generator_types())


def generator_types() -> tuple[type, ...]:
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    return (*kinds, torch.Generator) if (torch := sys.modules.get("torch")) else kinds


def get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    bits = bit_generator(generator)
    return generator.get_state() if bits is None else bits.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, (np.random.Generator, np.random.BitGenerator)):
        bit_generator(generator).state = state
    else:
        generator.set_state(state)


def set_states(states: States) -> None:
    for generator, state in states:
        set_state(generator, state)


@contextmanager
def swapped_in(states: States) -> Iterator[None]:
    """Run the generators from these states, update the list, and put the generators back."""
    outer = [(generator, get_state(generator)) for generator, _ in states]
    set_states(states)
    try:
        yield
    finally:
        states[:] = [(generator, get_state(generator)) for generator, _ in states]
        set_states(outer)


def _is_small(value: Any) -> bool:
    return not is_long(value, _MOST_WATCHED)
