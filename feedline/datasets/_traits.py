"""What we know about a dataset, and so which shortcuts the loader may take with it."""

from __future__ import annotations

import functools
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._batches.tensors import as_array, framework_of, is_plain_tensor
from feedline._system.attributes import own_attribute
from feedline.datasets import _gather
from feedline.datasets._base import Dataset
from feedline.datasets._gather import Gather


class Traits(NamedTuple):
    """The defaults are those of a dataset that we know nothing about."""

    thread_safe: bool = False
    inline_safe: bool = False  # reading it leaves nothing behind that a later fork would share
    draws: bool = True  # it runs the user's code, which may draw random numbers
    views: bool = False  # samples are views of mapped files, which a process could only copy


PLAIN = Traits(thread_safe=True, inline_safe=True, draws=False)


def traits(dataset: Any) -> Traits:
    """What the dataset's type tells us, corrected by its own `thread_safe`."""
    known = _known(dataset)
    if isinstance(getattr(type(dataset), "thread_safe", None), _Deduced):
        declared = vars(dataset).get("thread_safe")
    else:
        declared = own_attribute(dataset, "thread_safe")
    if not isinstance(declared, bool):
        return known
    return known._replace(thread_safe=declared, inline_safe=known.inline_safe or declared)


def gather_of(dataset: Any) -> Gather | None:
    """How to read whole batches from the arrays that the dataset holds at this moment."""
    if Builtin in type(dataset).__mro__:
        return dataset._gather() if reads_as_ours(dataset) else None
    if type(dataset) in (np.ndarray, np.memmap):
        return _gather.of_arrays([dataset], "array")
    if is_plain_tensor(dataset):
        return _gather.of_arrays([as_array(dataset)], "array")
    if _reads_as_torch(dataset, "TensorDataset") and all(map(is_plain_tensor, dataset.tensors)):
        return _gather.of_arrays([as_array(tensor) for tensor in dataset.tensors], "tuple")
    if _reads_as_torch(dataset, "Subset"):
        chosen = as_array(dataset.indices) if framework_of(dataset.indices) else dataset.indices
        return _gather.of_subset(gather_of(dataset.dataset), chosen)
    if _reads_as_torch(dataset, "ConcatDataset") and len(dataset) == dataset.cumulative_sizes[-1]:
        return _gather.of_parts(dataset.datasets, [0, *dataset.cumulative_sizes], gather_of)
    return None


def batch_reader(dataset: Any) -> Callable[[Sequence[Any]], Any] | None:
    """The dataset's `__getitems__`, unless calling it would pass over a `__getitem__`."""
    kind = type(dataset)
    owner = next((base for base in kind.__mro__ if "__getitems__" in vars(base)), kind)
    if hasattr(owner, "__getitem__") and owner.__getitem__ is not kind.__getitem__:
        return None
    # torch's wrappers call whatever `__getitems__` their parts seem to have.
    is_torchs = owner.__module__.startswith("torch.")
    if is_torchs and not all(map(batch_reader, parts_of(dataset))):
        return None
    reader: Callable[[Sequence[Any]], Any] | None = own_attribute(dataset, "__getitems__")
    return reader


def parts_of(dataset: Any) -> list[Any]:
    """The datasets inside one of our wrappers, torch's or Paddle's."""
    if _is_a_frameworks(dataset, "Subset"):
        return [dataset.dataset]
    names = ("ConcatDataset", "ChainDataset", "StackDataset", "ComposeDataset")
    if isinstance(dataset, Builtin) or _is_a_frameworks(dataset, *names):
        parts = own_attribute(dataset, "datasets")
        if isinstance(parts, (list, tuple, dict)):
            return list(parts.values() if isinstance(parts, dict) else parts)
    return []


class _Deduced:
    """`thread_safe` as a default, which unlike a property a subclass or instance can overwrite."""

    def __get__(self, dataset: Any, owner: type) -> Any:
        return self if dataset is None else _known(dataset).thread_safe


class Builtin(Dataset[Any]):
    """One of our datasets. Its traits are void in a subclass that reads samples its own way."""

    thread_safe: Any = _Deduced()
    # How many samples of tar shards were left out for being in hidden folders. An older checkpoint
    # counted them, so its indices mean other samples and it has to be refused.
    _hidden_samples: Any = 0

    @abstractmethod
    def _traits(self) -> Traits: ...

    def _gather(self) -> Gather | None:
        return None


def is_fork_safe(dataset: Any) -> bool:
    return not isinstance(dataset, Builtin) or getattr(dataset, "_fork_safe", True)


def reads_as_ours(dataset: Any) -> bool:
    """Whether no method through which samples come has been overridden."""
    return is_ours(dataset, "__getitem__", "__getitems__", "__iter__")


def is_ours(dataset: Any, *methods: str) -> bool:
    """Whether none of the user's classes defines one of these methods for the dataset."""
    kind: type = type(dataset)
    return _defines_only_ours(kind, methods)


@functools.lru_cache(maxsize=256)
def _defines_only_ours(kind: type, methods: tuple[str, ...]) -> bool:
    definers = (base for base in kind.__mro__ if not vars(base).keys().isdisjoint(methods))
    return all(base.__module__.startswith(("feedline.", "collections.abc")) for base in definers)


def running(functions: Sequence[Any]) -> Traits:
    """Of a reader of ours that calls these functions of the user's. None stands for no function."""
    if not (given := [function for function in functions if function is not None]):
        return PLAIN
    return Traits(all(own_attribute(f, "thread_safe") is True for f in given), inline_safe=True)


def of_parts(datasets: Sequence[Any]) -> Traits:
    parts = [traits(dataset) for dataset in datasets]
    return Traits(
        thread_safe=all(part.thread_safe for part in parts),
        inline_safe=all(part.inline_safe for part in parts),
        draws=any(part.draws for part in parts),
        views=all(part.views for part in parts),
    )


def _known(dataset: Any) -> Traits:
    if Builtin in type(dataset).__mro__:
        return dataset._traits() if reads_as_ours(dataset) else Traits()
    if type(dataset) in (list, tuple, range, dict, np.ndarray, np.memmap) or _is_tensor(dataset):
        return PLAIN
    if _reads_as_torch(dataset, "TensorDataset") and all(map(_is_tensor, dataset.tensors)):
        return PLAIN
    if _reads_as_torch(dataset, "Subset") or _reads_as_torch(dataset, "ConcatDataset"):
        return of_parts(parts_of(dataset))
    return Traits()


def _is_tensor(value: Any) -> bool:
    """A user's subclass of a tensor may index in its own way."""
    return framework_of(value) is not None and type(value).__module__.startswith(
        ("torch", "paddle", "jax")
    )


def _is_a_frameworks(dataset: Any, *names: str) -> bool:
    modules = [sys.modules.get(name) for name in ("torch.utils.data", "paddle.io")]
    return any(issubclass(type(dataset), getattr(m, name, ())) for m in modules for name in names)


def _reads_as_torch(dataset: Any, name: str) -> bool:
    kind, stock = type(dataset), getattr(sys.modules.get("torch.utils.data"), name, ())
    return issubclass(kind, stock) and all(
        getattr(kind, method, None) is getattr(stock, method, None)
        for method in ("__getitem__", "__getitems__")
    )
