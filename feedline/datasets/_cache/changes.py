"""Notices the two ordinary ways in which a sample differs from one read to the next."""

from __future__ import annotations

import pickle
import random
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from feedline._batches.tensors import as_array, framework_of
from feedline._random.context import current
from feedline._random.generators import HeldGenerators, get_state
from feedline._random.seeding import global_generators
from feedline._system.attributes import own_attribute, reachable
from feedline.datasets._traits import traits

T = TypeVar("T")


def epoch_dependent_part(dataset: Any) -> str | None:
    """The path of the innermost dataset or transform in it that has a `set_epoch`, if any has."""
    found = "dataset" if hasattr(dataset, "set_epoch") else None
    for path, part in reachable(dataset):
        makes_samples = callable(part) or hasattr(type(part), "__getitem__")
        if makes_samples and own_attribute(part, "set_epoch"):
            found = path
    return found


class _Watched:
    """The generators that one thread's reads of a dataset may draw from."""

    def __init__(self, dataset: Any) -> None:
        known = traits(dataset)
        self.held = HeldGenerators(dataset=dataset) if known.draws else None
        self.is_thread_safe = known.thread_safe

    def generators(self) -> list[Any]:
        assert self.held is not None
        found = [each.generator for each in self.held.found]
        # Beside a thread-safe dataset, it is the trainer that draws from the global generators.
        if not self.is_thread_safe or threading.current_thread() is threading.main_thread():
            found += global_generators()
        return found if current.generator is None else [*found, current.generator]


class _PerThread(threading.local):
    """If a dataset held these, the loader's search would find its generators in another order."""

    def __init__(self) -> None:
        self.watched: weakref.WeakKeyDictionary[DrawDetector, _Watched]
        self.watched = weakref.WeakKeyDictionary()


_per_thread = _PerThread()


class DrawDetector:
    """Watches the global generators, `feedline.rng()`, and those that one dataset holds."""

    def watch(self, dataset: Any, read: Callable[[], T]) -> tuple[T, bool]:
        """Return what `read` returns, and whether it drew random numbers."""
        if (watched := _per_thread.watched.get(self)) is None:
            watched = _per_thread.watched[self] = _Watched(dataset)
        if watched.held is None:
            return read(), False
        generators, earlier = watched.generators(), current.generator
        before = list(map(_state, generators))
        result = read()
        has_new_generator = bool(watched.held.look_again()) or current.generator is not earlier
        return result, has_new_generator or before != list(map(_state, generators))


def _state(generator: Any) -> Any:
    """Its state, in a form that can be compared."""
    state = get_state(generator)
    if isinstance(generator, random.Random):
        return state
    return as_array(state).tobytes() if framework_of(state) else pickle.dumps(state)
