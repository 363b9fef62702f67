"""Puts our loader back where a library has built torch's."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeVar

from torch.utils import data

from feedline._loader.options import AUTO, Auto, count_or_auto
from feedline._system.checks import integer
from feedline.torch._accelerate_hooks import WrapperHooks, cannot_skip, skip_unless_resumed
from feedline.torch._accelerate_state import SavedLoaders
from feedline.torch._loader import SWAPPED, DataLoader
from feedline.torch._rebuilding import (
    CollateWithSettings,
    settings_under_accelerate,
)
from feedline.torch._trainer_loaders import TrainingLoaders

T = TypeVar("T")

_LOADED_TOO_EARLY = (
    "accelerate has made a copy of this loader, which doesn't have the checkpoint that you loaded. "
    "Call load_state_dict() on the loader that accelerator.prepare() returns."
)
_TRAINERS_GETTERS = [f"get_{which}_dataloader" for which in ("train", "eval", "test", "resumed")]


def adopt(target: T, *, num_workers: int | Literal["auto"] | None = None) -> T:
    """Make accelerate or Hugging Face's Trainer use feedline's loader in place of torch's.

    Those libraries build loaders of their own, even if you give them one of feedline's. Adopt an
    accelerator before you call its `prepare`. Its `save_state` and `load_state` then include the
    position of each loader.

    Args:
        target: An accelerate `Accelerator` or a Hugging Face `Trainer`. The loaders that it makes
            from now on are feedline's. You may also pass a single loader, either torch's own or
            one that accelerate has prepared. A subclass of torch's loader is left in use, with a
            warning, because replacing it would lose its own behaviour.
        num_workers: A number of workers, or "auto", to use in place of each loader's own. This is
            the way to give "auto" to the Trainer, whose arguments take only a number.

    Returns:
        `target` itself, which has been changed. For torch's own loader, a new loader of feedline's.

    Examples:
        >>> import torch
        >>> from feedline.torch import adopt
        >>> loader = adopt(torch.utils.data.DataLoader(range(10), batch_size=4), num_workers="auto")
        >>> isinstance(loader, feedline.torch.DataLoader)
        True

        Adopt an accelerator with `accelerator = adopt(Accelerator())`, and a Trainer with
        `trainer = adopt(Trainer(...), num_workers="auto")`.
    """
    anything: Any = target
    if num_workers is not None:
        integer("num_workers", count_or_auto(num_workers))
    if isinstance(target, data.DataLoader):
        return _adopt_loader(target, num_workers)  # type: ignore[no-any-return]
    if hasattr(target, "prepare_data_loader"):
        if not isinstance(anything.prepare_data_loader, functools.partial):
            SavedLoaders(target)
        methods = ["prepare_data_loader", "skip_first_batches"]
    elif hasattr(target, "get_train_dataloader"):
        adopt(anything.accelerator, num_workers=num_workers)
        methods = _TRAINERS_GETTERS
    else:
        raise TypeError(
            f"adopt takes an Accelerator, a Trainer or a DataLoader, not a {type(target).__name__}"
        )
    for name in methods:
        if hasattr(target, name):  # A closure in place of the partial wouldn't pickle.
            setattr(target, name, functools.partial(_make_ours, getattr(target, name), num_workers))
    if methods is _TRAINERS_GETTERS:
        TrainingLoaders(target)
    else:
        anything.skip_first_batches = functools.partial(
            skip_unless_resumed, anything.skip_first_batches
        )
    return target


def _make_ours(make: Callable[..., Any], num_workers: Any, /, *args: Any, **kwargs: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", SWAPPED[:30])
        loader = make(*args, **kwargs)
    given = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, DataLoader))
    return _adopt_loader(loader, num_workers, next(given, None))


def _adopt_loader(loader: Any, num_workers: Any, original: Any = None) -> Any:
    """`original` is the loader of ours that the library made this one from, if there was one."""
    if "base_dataloader" not in getattr(loader, "__dict__", ()):
        ours = _replacement(loader, num_workers, original)
        if ours is not loader and cannot_skip(ours):
            raise ValueError(
                "skip_first_batches() can't skip in this loader, because accelerate has not "
                "prepared it. Pass the loader to accelerator.prepare() first."
            )
        if ours is not loader:
            _take_position(ours, original)
        return ours
    loader.base_dataloader = base = _replacement(loader.base_dataloader, num_workers, original)
    if isinstance(base, DataLoader) and "load_state_dict" not in vars(loader):
        if _take_position(base, original):
            loader.iteration = base.epoch
        WrapperHooks(loader)
    return loader


def _replacement(loader: Any, num_workers: Any, original: Any) -> Any:
    """Return one of our loaders, with the attributes of this one."""
    settings = None
    if not isinstance(loader, DataLoader):
        if type(loader) is not data.DataLoader:
            message = (
                f"adopt() can't replace a {type(loader).__name__}, because that subclass's own "
                "behaviour would be lost. It stays in use. To use feedline, derive it from "
                "feedline.torch.DataLoader."
            )
            warnings.warn(message, stacklevel=4)
            return loader
        settings = settings_under_accelerate(loader, getattr(original, "_feedline_settings", None))
        attributes, loader = vars(loader), DataLoader.__new__(DataLoader)
        vars(loader).update(attributes, _iterator=None)
        vars(loader).setdefault("in_order", True)  # Older versions of torch lack it.
    if num_workers is not None:
        loader.num_workers = num_workers
        if loader.prefetch_factor is None and loader.num_workers:
            loader.prefetch_factor = AUTO if isinstance(loader.num_workers, Auto) else 2
    if settings is not None:
        if not settings.is_stock:
            vars(loader)["collate_fn"] = CollateWithSettings(loader.collate_fn, settings)
        loader._feedline_configure(settings)
    return loader


def _take_position(copy: DataLoader[Any], original: Any) -> bool:
    """Move the copy to the original's position. Return whether that could be done."""
    # `isinstance` would also accept accelerate's wrappers, which count the epochs themselves.
    if not issubclass(type(original), DataLoader) or original._feedline_built is None:
        return False
    engine = original._feedline_engine
    if not original._feedline_settings.is_stock:
        with suppress(ValueError):  # The checkpoint doesn't fit accelerate's division among ranks.
            copy._feedline_engine.continue_from(engine)
            return True
    if engine.was_just_loaded:
        warnings.warn(_LOADED_TOO_EARLY, stacklevel=4)
    return False
