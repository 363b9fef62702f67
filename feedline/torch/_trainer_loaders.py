"""Gives the loaders of a Hugging Face Trainer their seeds and one report."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from feedline._random.seeding import derive
from feedline._report import Report
from feedline.torch._loader import DataLoader


class TrainingLoaders:
    """Seeds and keeps track of the loaders that a Hugging Face Trainer makes for one run.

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
        """Return the report of the loader that most recently began a pass."""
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
            for original in args[:1]:  # The skipping copy doesn't pass its epoch to the dataset.
                original.set_epoch(int(self._trainer.state.epoch or 0))
        return wrapper


def _started_at(loader: DataLoader[Any]) -> float:
    return loader._feedline_engine.started_at
