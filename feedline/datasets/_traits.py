"""What we know about a dataset, and so which shortcuts the loader may take with it."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._base import Dataset
from feedline._tensors import as_array, framework_of
from feedline.datasets import _gather
from feedline.datasets._gather import Gather


class Traits(NamedTuple):
    """The defaults are those of a dataset that we know nothing about."""

    thread_safe: bool = False
    inline_safe: bool = False  # reading it leaves nothing behind that a later fork would share
    draws: bool = True  # it may draw random numbers
    gather: Gather | None = None
    views: bool = False  # samples are views of mapped files, which a process could only copy


PLAIN = Traits(thread_safe=True, inline_safe=True, draws=False)


def traits(dataset: Any) -> Traits:
    """What the dataset's type tells us, corrected by its own `thread_safe`."""
    known = _known(dataset)
    if isinstance(getattr(type(dataset), "thread_safe", None), _Deduced):
        declared = vars(dataset).get("thread_safe")
    else:
        declared = getattr(dataset, "thread_safe", None)
    if not isinstance(declared, bool):
        return known
    return known._replace(thread_safe=declared, inline_safe=known.inline_safe or declared)


class _Deduced:
    """`thread_safe` as a default, which unlike a property a subclass or instance can overwrite."""

    def __get__(self, dataset: Any, owner: type) -> Any:
        return self if dataset is None else _known(dataset).thread_safe


class Builtin(Dataset[Any]):
    """One of our datasets. Its traits are void in a subclass that reads samples its own way."""

    thread_safe: Any = _Deduced()

    @abstractmethod
    def _traits(self) -> Traits: ...


def is_fork_safe(dataset: Any) -> bool:
    return not isinstance(dataset, Builtin) or getattr(dataset, "_fork_safe", True)


def reads_as_ours(dataset: Any) -> bool:
    """Whether no method through which samples come has been overridden."""
    return all(
        base.__module__.startswith("feedline.")
        for base in type(dataset).__mro__
        if not {"__getitem__", "__getitems__", "__iter__"}.isdisjoint(vars(base))
        and base.__module__ != "collections.abc"
    )


def running(functions: Sequence[Any]) -> Traits:
    """Of a reader of ours that calls these functions of the user's. None stands for no function."""
    if not (given := [function for function in functions if function is not None]):
        return PLAIN
    return Traits(all(getattr(f, "thread_safe", None) is True for f in given), inline_safe=True)


def of_subset(dataset: Any, indices: Any) -> Traits:
    whole = traits(dataset)
    return whole._replace(
        gather=whole.gather and _gather.of_subset(whole.gather, np.asarray(indices))
    )


def of_parts(datasets: Sequence[Any]) -> Traits:
    parts = [traits(dataset) for dataset in datasets]
    return Traits(
        thread_safe=all(part.thread_safe for part in parts),
        inline_safe=all(part.inline_safe for part in parts),
        draws=any(part.draws for part in parts),
        gather=_gather.of_parts([part.gather for part in parts]),
        views=all(part.views for part in parts),
    )


def _known(dataset: Any) -> Traits:
    if isinstance(dataset, Builtin):
        return dataset._traits() if reads_as_ours(dataset) else Traits()
    if type(dataset) in (list, tuple, range, dict):
        return PLAIN
    if type(dataset) in (np.ndarray, np.memmap):
        return PLAIN._replace(gather=_gather.of_arrays([dataset], "array"))
    if framework_of(dataset):
        return _of_tensors([dataset], "array")
    if _reads_as_torch(dataset, "TensorDataset"):
        return _of_tensors(dataset.tensors, "tuple")
    if _reads_as_torch(dataset, "Subset"):
        return of_subset(dataset.dataset, dataset.indices)
    if _reads_as_torch(dataset, "ConcatDataset"):
        return of_parts(dataset.datasets)
    return Traits()


def _of_tensors(tensors: Sequence[Any], form: str) -> Traits:
    if not all(map(framework_of, tensors)):
        return Traits()
    torch: Any = sys.modules.get("torch")
    viewable = torch and all(
        type(t) is torch.Tensor
        and t.is_cpu
        and t.layout == torch.strided
        and not (t.requires_grad or t.is_quantized or t.is_nested)
        for t in tensors
    )
    if not viewable:
        return PLAIN
    return PLAIN._replace(gather=_gather.of_arrays([as_array(t) for t in tensors], form))


def _reads_as_torch(dataset: Any, name: str) -> bool:
    stock: Any = getattr(sys.modules.get("torch.utils.data"), name, ())
    return isinstance(dataset, stock) and all(
        getattr(type(dataset), method, None) is getattr(stock, method, None)
        for method in ("__getitem__", "__getitems__")
    )
