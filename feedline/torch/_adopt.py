"""Puts our loader back where a library has built torch's."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from torch.utils import data

from feedline._compat.base import AUTO, Auto, count_or_auto
from feedline._system.checks import integer
from feedline.torch._loader import SWAPPED, DataLoader

T = TypeVar("T")

_ADDED_OPTIONS = ("device", "executor", "max_workers", "memory_limit")
_TRAINERS_GETTERS = [f"get_{which}_dataloader" for which in ("train", "eval", "test", "resumed")]


def adopt(target: T, *, num_workers: int | Literal["auto"] | None = None) -> T:
    """Make a library that builds loaders of its own use feedline, and return it.

    Args:
        target: An accelerate `Accelerator` or a Hugging Face `Trainer`, whose loaders are
            feedline's from now on. Or one loader: accelerate's, which is changed in place, or
            torch's, for which a new one is returned.
        num_workers: Replaces the loaders' own count, for a library that can't be told "auto".
    """
    anything: Any = target
    if num_workers is not None:
        integer("num_workers", count_or_auto(num_workers))
    if isinstance(target, data.DataLoader):
        return _adopt_loader(target, num_workers)  # type: ignore[no-any-return]
    if hasattr(target, "prepare_data_loader"):
        anything.prepare_data_loader = _adopting(anything.prepare_data_loader, num_workers)
    elif hasattr(target, "get_train_dataloader"):
        adopt(anything.accelerator, num_workers=num_workers)
        for name in _TRAINERS_GETTERS:
            if hasattr(target, name):
                setattr(target, name, _adopting(getattr(target, name), num_workers))
    else:
        raise TypeError(
            f"adopt takes an Accelerator, a Trainer or a DataLoader, not a {type(target).__name__}"
        )
    return target


def _adopting(make: Callable[..., Any], num_workers: Any) -> Callable[..., Any]:
    return functools.partial(_make_ours, make, num_workers)  # A closure wouldn't pickle.


def _make_ours(make: Callable[..., Any], num_workers: Any, /, *args: Any, **kwargs: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", SWAPPED[:30])
        loader = make(*args, **kwargs)
    given = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, DataLoader))
    return _adopt_loader(loader, num_workers, next(given, None))


def _adopt_loader(loader: Any, num_workers: Any, original: Any = None) -> Any:
    """`original` is the loader of ours that the library made this one from, if there was one."""
    if "base_dataloader" in getattr(loader, "__dict__", ()):
        loader.base_dataloader = base = _adopt_loader(loader.base_dataloader, num_workers, original)
        if isinstance(base, DataLoader):
            checkpoints = _Checkpoints(loader)
            # accelerate reads a batch ahead, and would encode a whole checkpoint before each.
            loader._update_state_dict = checkpoints.bookmark
            loader.state_dict = checkpoints.state_dict
            loader.load_state_dict = checkpoints.load_state_dict
        return loader
    if not isinstance(loader, DataLoader):
        if type(loader) is not data.DataLoader:  # Its own behaviour would be lost.
            message = f"feedline can't stand in for a {type(loader).__name__}, which stays in use"
            warnings.warn(message, stacklevel=3)
            return loader
        attributes = vars(loader)
        loader = DataLoader.__new__(DataLoader)
        added = {name: getattr(original, name, None) for name in _ADDED_OPTIONS}
        vars(loader).update(attributes, _iterator=None, **added)
    if num_workers is not None:
        loader.num_workers = num_workers
        if loader.prefetch_factor is None and loader.num_workers:
            loader.prefetch_factor = AUTO if isinstance(loader.num_workers, Auto) else 2
    return loader


def _per_step(loader: Any) -> int:
    """How many batches accelerate takes for a step. A dispatcher takes one for each rank."""
    dispatches = type(loader).__name__ == "DataLoaderDispatcher"
    if not dispatches or loader.split_batches or getattr(loader, "submesh_tp", None):
        return 1
    return int(loader.state.num_processes)


class _Checkpoints:
    """Those of accelerate's wrapper, whose count of epochs shuffles the sampler or the stream."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._every = wrapper, _per_step(wrapper)
        self._epoch: int | None = None  # at the bookmark

    def bookmark(self) -> None:
        wrapper = self._wrapper
        wrapper.base_dataloader._driver().bookmark(self._every)
        self._epoch = wrapper.iteration + wrapper.end_of_dataloader

    def state_dict(self) -> dict[str, Any]:
        epoch = self._wrapper.iteration if self._epoch is None else self._epoch
        return {**self._wrapper.base_dataloader.state_dict(), "accelerate_epoch": epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        wrapper = self._wrapper
        wrapper.base_dataloader.load_state_dict(state)
        wrapper.iteration, self._epoch = state.get("accelerate_epoch", wrapper.iteration), None
