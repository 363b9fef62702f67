"""Notices the two ordinary ways in which a sample differs from one read to the next."""

from __future__ import annotations

import pickle
import random
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from feedline._batches.tensors import as_array, framework_of
from feedline._random.context import current
from feedline._random.generators import HeldGenerators, generator_types, get_state
from feedline._random.seeding import global_generators
from feedline._system.attributes import own_attribute, reachable, search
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
        self.in_modules = _module_generators(dataset) if known.draws else []
        self.is_thread_safe = known.thread_safe

    def generators(self) -> list[Any]:
        assert self.held is not None
        found = [each.generator for each in self.held.found]
        # In our worker threads, a thread-safe dataset has promised to use only `feedline.rng()`.
        # Any draw from the global generators then comes from the training loop.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main or current.entropy is None or not self.is_thread_safe:
            found += [*global_generators(), *self.in_modules]
        return found if current.generator is None else [*found, current.generator]


def _module_generators(dataset: Any) -> list[Any]:
    """The generators among the globals of the dataset's methods and functions."""
    functions = (part for _, part in search(dataset=dataset) if type(part) is FunctionType)
    modules = {id(function.__globals__): function.__globals__ for function in functions}
    values = [value for module in modules.values() for value in list(module.values())]
    kinds = generator_types()
    found = (value for value in values if issubclass(type(value), kinds))
    return [each for each in found if not isinstance(each, random.SystemRandom)]  # It has no state.


class _PerThread(threading.local):
    """Holds each detector's `_Watched` outside the dataset.

    The loader numbers the generators that it finds in a dataset, and seeds them by their numbers.
    A reference to them from the cache could change that order, and so change the batches.
    """

    def __init__(self) -> None:
        self.watched: weakref.WeakKeyDictionary[DrawDetector, _Watched]
        self.watched = weakref.WeakKeyDictionary()


_per_thread = _PerThread()


class DrawDetector:
    """Watches the global generators, `feedline.rng()`, and those of a dataset or its modules."""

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
