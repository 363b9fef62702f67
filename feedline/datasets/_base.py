"""The two kinds of dataset, and how to tell them apart."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


class Dataset(ABC, Generic[T_co]):
    """An optional base for datasets that are read by index.

    Add `__len__`, unless a sampler supplies the keys. Set `thread_safe = True` if several threads
    may read at once, and the only random numbers drawn come from `feedline.rng()`.
    """

    @abstractmethod
    def __getitem__(self, index: Any) -> T_co: ...


class IterableDataset(ABC, Generic[T_co]):
    """An optional base for datasets that are read as a stream."""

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
