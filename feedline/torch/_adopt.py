"""Puts our loader back where a library has built torch's."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar

from torch.utils import data

from feedline._loader.options import AUTO, Auto, count_or_auto
from feedline._random.seeding import derive
from feedline._report import Report
from feedline._system.checks import integer
from feedline._system.ranks import resolve
from feedline.torch._accelerate_state import SavedLoaders
from feedline.torch._loader import SWAPPED, DataLoader
from feedline.torch._rebuilding import (
    CollateWithSettings,
    batches_to_skip,
    settings_under_accelerate,
)

T = TypeVar("T")

_LOADED_TOO_EARLY = (
    "accelerate's copy of this loader starts afresh, and not from the loaded checkpoint. Call "
    "load_state_dict() on the loader that accelerator.prepare() returns."
)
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
        _TrainingLoaders(target)
    else:
        anything.skip_first_batches = functools.partial(_skip, anything.skip_first_batches)
    return target


def _skip(skip_first_batches: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    """Scripts skip batches after `load_state`, which has put our loader in its place already."""
    base = getattr(dataloader, "base_dataloader", None)
    if isinstance(base, DataLoader) and base._feedline_engine.resumes_within_epoch:
        return dataloader
    return skip_first_batches(dataloader, num_batches)


class _TrainingLoaders:
    """Joins up the loaders that a Hugging Face Trainer makes for one run.

    The Trainer saves no loader's state. To resume, it makes a new loader, tells it the epoch, and
    makes another that skips some batches. So their seeds must follow from those two numbers.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loaders: list[DataLoader[Any]] = []
        for name in ("get_train_dataloader", "get_resumed_dataloader"):
            if hasattr(trainer, name):
                setattr(trainer, name, functools.partial(self._make, getattr(trainer, name)))

    def report(self) -> Report:
        """That of the loader that began a pass last."""
        return max(self._loaders, key=_started_at).report()

    def _make(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        wrapper, arguments = make(*args, **kwargs), self._trainer.args
        if isinstance(base := getattr(wrapper, "base_dataloader", None), DataLoader):
            seed = arguments.seed if arguments.data_seed is None else arguments.data_seed
            base._feedline_trainers_seed = derive(seed, "trainer") >> 2
            # A resumed loader is made from the newest, which is used again for later epochs.
            latest = sorted(self._loaders, key=_started_at)[-1:]
            self._loaders = [base, *self._loaders[:1], *latest]
            wrapper.report = self.report
        return wrapper


def _started_at(loader: DataLoader[Any]) -> float:
    return loader._feedline_engine.started_at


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
        if ours is not loader and _cannot_skip(ours):
            raise ValueError(
                "To skip this loader's batches, pass it to accelerator.prepare() first"
            )
        if ours is not loader:
            _take_position(ours, original)
        return ours
    loader.base_dataloader = base = _replacement(loader.base_dataloader, num_workers, original)
    if isinstance(base, DataLoader) and "load_state_dict" not in vars(loader):
        if _take_position(base, original):
            loader.iteration = base.epoch
        _Hooks(loader)
    return loader


def _replacement(loader: Any, num_workers: Any, original: Any) -> Any:
    """Return one of our loaders, with the attributes of this one."""
    settings = None
    if not isinstance(loader, DataLoader):
        if type(loader) is not data.DataLoader:  # Its own behaviour would be lost.
            message = f"feedline can't stand in for a {type(loader).__name__}, which stays in use"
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
    """Have the copy start where the user's loader would have. False if it starts afresh."""
    # accelerate's wrappers pass for our class with `isinstance`, but count epochs themselves.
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


def _cannot_skip(loader: Any) -> bool:
    """Whether the batches that `skip_first_batches` leaves out would have to be read."""
    return bool(batches_to_skip(loader)) and loader._feedline_engine.source.cursor_at(0) is None


class _Hooks:
    """Replaces the methods by which accelerate's wrapper counts epochs and makes checkpoints."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._base = wrapper, wrapper.base_dataloader
        self._epoch: int | None = None  # the wrapper's count, as it was at the held position
        self._batches_per_step = 1
        if type(wrapper).__name__ == "DataLoaderDispatcher":  # It reads a batch for each rank.
            if resolve(self._base._feedline_settings.options["shard"]).world > 1:
                raise ValueError(
                    "shard would leave out most of the data, because accelerate reads it on one "
                    "rank only. Leave out shard, or pass dispatch_batches=False to accelerate."
                )
            if not (wrapper.split_batches or getattr(wrapper, "submesh_tp", None)):
                self._batches_per_step = wrapper.state.num_processes

        # accelerate reads a batch ahead, and would encode a whole checkpoint before each.
        wrapper._update_state_dict = self.hold_position
        wrapper.state_dict, wrapper.load_state_dict = self.state_dict, self.load_state_dict
        if not self._base._feedline_settings.is_stock:
            wrapper.set_epoch = self.set_epoch
            self._base.set_epoch(wrapper.iteration)
            if _cannot_skip(self._base):  # The wrapper will read and drop them.
                wrapper.skip_batches = batches_to_skip(self._base)
        else:
            wrapper.set_epoch = self.set_stock_epoch

    def set_epoch(self, epoch: int) -> None:
        """The wrapper also calls this as each pass begins, with its own count of whole passes."""
        if epoch != self._wrapper.iteration:
            self._wrapper.iteration = epoch
            self._base.set_epoch(epoch)

    def set_stock_epoch(self, epoch: int) -> None:
        type(self._wrapper).set_epoch(self._wrapper, epoch)
        if self._base._feedline_trainers_seed is not None:  # The epoch goes into its seeds.
            self._base._feedline_engine.set_epoch(epoch)

    def hold_position(self) -> None:
        self._base._feedline_engine.hold_position(self._batches_per_step)
        self._epoch = self._wrapper.iteration + self._wrapper.end_of_dataloader

    def state_dict(self) -> dict[str, Any]:
        epoch = self._wrapper.iteration if self._epoch is None else self._epoch
        return {**self._base.state_dict(), "accelerate_epoch": epoch}

    def load_state_dict(self, state: Any) -> None:
        self._base.load_state_dict(state)
        first = state if isinstance(state, Mapping) else state[0]
        self._wrapper.iteration = first.get("accelerate_epoch", self._wrapper.iteration)
        self._epoch = None
