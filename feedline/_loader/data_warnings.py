"""Warns, once, where the loader can see that the data may not be what the user expects."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from feedline._random.generators import generator_out_of_reach
from feedline._system.attributes import reachable
from feedline._workers.tasks import DataWarning
from feedline.datasets._mixed import MixedDataset
from feedline.datasets._traits import traits
from feedline.images._wheels import fallbacks

_MOST_REMEMBERED = 10_000

FRESH_INTERPRETERS = DataWarning(
    "JAX has started, so worker processes can no longer be forked. From now on they get a pickled "
    "copy of the dataset. They won't see settings that your program has changed in imported "
    "modules or on their classes, so keep such settings in attributes of the dataset."
)


class DataWarnings:
    def __init__(self) -> None:
        self.quiet = False
        self._origins: dict[tuple[str, bytes], int] = {}
        self._said: set[str] = set()

    def add(self, found: Iterable[DataWarning]) -> None:
        for message, evidence, origin in () if self.quiet else found:
            if origin is not None and len(self._origins) < _MOST_REMEMBERED:
                self._origins.setdefault((message, evidence), origin)
            is_confirmed = (
                origin is None or self._origins.get((message, evidence), origin) != origin
            )
            # Messages about generators begin with a path, and one of each kind is enough.
            if is_confirmed and (kind := message[-80:]) not in self._said:
                self._said.add(kind)
                warnings.warn(message, stacklevel=2)


def unseeded_generators(dataset: Any, collate_fn: Any) -> Iterable[DataWarning]:
    if path := generator_out_of_reach(dataset=dataset, collate_fn=collate_fn):
        yield DataWarning(
            f"{path} holds random generators, but has too many objects for feedline to find and "
            "seed them all. Workers will therefore repeat each other's random numbers. Let the "
            "objects share one generator, or draw from feedline.rng()."
        )


def idle_mixtures(dataset: Any) -> Iterable[DataWarning]:
    for path, part in reachable(dataset):
        if MixedDataset in type(part).__mro__ and part._epoch_was_set is None:
            yield DataWarning(
                f"{path} is a MixedDataset that is never told the epoch, so it gives the same "
                "samples in every epoch. Call its set_epoch() before each epoch."
            )


def slower_image_libraries(dataset: Any) -> list[str]:
    """What the report should say if this dataset may call a crop that falls back on Pillow."""
    # A function may name a crop as a global, where no search of the dataset would find it.
    return found if (found := fallbacks()) and traits(dataset).draws else []
