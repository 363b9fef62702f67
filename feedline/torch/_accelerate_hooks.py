"""Keeps accelerate's count of epochs and its skipping of batches in step with our loader."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from feedline._system.ranks import resolve
from feedline.datasets._traits import traits
from feedline.torch._loader import DataLoader
from feedline.torch._rebuilding import (
    batches_to_skip,
)


def cannot_skip(loader: Any) -> bool:
    """Whether the batches that `skip_first_batches` leaves out would have to be read."""
    return bool(batches_to_skip(loader)) and loader._feedline_engine.source.cursor_at(0) is None


class WrapperHooks:
    """Replaces the methods by which accelerate's wrapper counts epochs and makes checkpoints."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._base = wrapper, wrapper.base_dataloader
        self._epoch: int | None = None  # the wrapper's epoch when `hold_position` was last called
        self._batches_per_step = 1
        if type(wrapper).__name__ == "DataLoaderDispatcher":  # It reads a batch for each rank.
            if resolve(self._base._feedline_settings.options["shard"]).world > 1:
                raise ValueError(
                    "shard= would leave out most of the data, because accelerate reads it on one "
                    "rank only. Remove shard=, or pass dispatch_batches=False to accelerate."
                )
            if not (wrapper.split_batches or getattr(wrapper, "submesh_tp", None)):
                self._batches_per_step = wrapper.state.num_processes

        # accelerate reads a batch ahead, and would encode a whole checkpoint before each.
        wrapper._update_state_dict = self.hold_position
        wrapper.state_dict, wrapper.load_state_dict = self.state_dict, self.load_state_dict
        if not self._base._feedline_settings.is_stock:
            wrapper.set_epoch = self.set_epoch
            self._base.set_epoch(wrapper.iteration)
            if cannot_skip(self._base):  # The wrapper will read and drop them.
                wrapper.skip_batches = batches_to_skip(self._base)
        else:
            wrapper.set_epoch = self.set_stock_epoch

    def set_epoch(self, epoch: int) -> None:
        """The wrapper also calls this as each pass begins, with its own count of whole passes."""
        if epoch != self._wrapper.iteration:
            self._wrapper.iteration = epoch
            self._base.set_epoch(epoch)

    def set_stock_epoch(self, epoch: int) -> None:
        engine, later = self._base._feedline_engine, epoch - self._wrapper.iteration
        if later > 0 and engine.resumes_within_epoch:  # The rest of that epoch isn't wanted.
            engine.set_epoch(engine.epoch + later)
        type(self._wrapper).set_epoch(self._wrapper, epoch)
        if self._base._feedline_trainers_seed is not None:  # The epoch is part of the seeds.
            self._base._feedline_engine.set_epoch(epoch)
            for mixture in traits(self._base.dataset).mixtures:  # A new loader's would start at 0.
                mixture._move_to(epoch)
                mixture._epoch_was_set = True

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


def skip_unless_resumed(
    skip_first_batches: Callable[..., Any], dataloader: Any, num_batches: int = 0
) -> Any:
    """Skip nothing if `load_state` has already moved the loader to the checkpoint's batch."""
    base = getattr(dataloader, "base_dataloader", None)
    if isinstance(base, DataLoader) and base._feedline_engine.resumes_within_epoch:
        return dataloader
    return skip_first_batches(dataloader, num_batches)
