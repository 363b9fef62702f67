"""The two kinds of dataset, and how to tell them apart."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


class Dataset(ABC, Generic[T_co]):
    """An optional base class for map-style datasets, which are read by index.

    Define `__getitem__`. Define `__len__` too, unless a sampler supplies the indices.

    Set the attribute `thread_safe = True` to let the loader use threads as workers. Do so only if
    several threads may read the dataset at once, and all its random numbers come from
    `feedline.rng()`.

    Examples:
        >>> class Squares(feedline.Dataset):
        ...     def __len__(self):
        ...         return 4
        ...     def __getitem__(self, index):
        ...         return index**2
        >>> [batch.tolist() for batch in feedline.DataLoader(Squares(), batch_size=2)]
        [[0, 1], [4, 9]]
    """

    @abstractmethod
    def __getitem__(self, index: Any) -> T_co: ...


class IterableDataset(ABC, Generic[T_co]):
    """An optional base class for streams, which are datasets that are read by iterating.

    Define `__iter__`, and have it start from the beginning each time that it is called. The loader
    iterates over a subclass even if it also has `__getitem__` and `__len__`.

    Examples:
        >>> class Countdown(feedline.IterableDataset):
        ...     def __iter__(self):
        ...         yield from (3, 2, 1)
        >>> [batch.tolist() for batch in feedline.DataLoader(Countdown(), batch_size=2)]
        [[3, 2], [1]]
    """

    @abstractmethod
    def __iter__(self) -> Iterator[T_co]: ...


def is_stream(dataset: Any) -> bool:
    """Whether the dataset is read by iterating rather than by index."""
    if (declared := is_declared_stream(dataset)) is not None:
        return declared
    kind = type(dataset)
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return hasattr(kind, "__iter__") and not is_indexed


def is_declared_stream(dataset: Any) -> bool | None:
    """Whether the dataset's class says that it is a stream. None if the class says nothing."""
    kind = type(dataset)
    if Dataset in kind.__mro__ and hasattr(kind, "_wraps_a_stream"):
        return bool(dataset._wraps_a_stream())
    # torch's, Paddle's and Hugging Face's streams all have a __getitem__ too.
    return any(base.__name__ == "IterableDataset" for base in kind.__mro__) or None
