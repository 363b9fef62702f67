"""For trainers that pull batches rather than loop over them."""

from __future__ import annotations

from typing import Any


class Stepper:
    """Pulls batches from a loader one at a time, running on from one epoch into the next.

    The loader's `state_dict()` and `padding` are about the batch last returned.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._batches: Any = None
        self._moves = 0

    @property
    def steps_per_epoch(self) -> int:
        """Batches in a whole epoch. TypeError where that can't be known."""
        return len(self._loader)

    def next_batch(self) -> Any:
        """The next batch, from the next epoch if this one is over."""
        loader, engine = self._loader, self._loader._feedline_engine
        if self._batches is not None:
            if engine.moves != self._moves:  # `set_epoch` or `load_state_dict` has been called.
                self._batches = None
            elif self._batches._epoch not in engine.epochs.live:  # It was closed or interrupted.
                self._batches = None
                loader.load_state_dict(loader.state_dict())
        for _ in range(3):  # This epoch's end, a checkpoint's empty remainder, a whole epoch.
            if self._batches is None:
                self._batches, self._moves = iter(loader), loader._feedline_engine.moves
            try:
                return next(self._batches)
            except StopIteration:
                self._batches = None
        raise ValueError("The loader has no batches")

    def last_batch(self) -> bool:
        """Whether the batch that `next_batch` last returned ends its epoch."""
        return self._batches is not None and self._batches._epoch.is_spent()

    def set_epoch(self, epoch: int) -> None:
        """Make the next batch the first of this epoch."""
        self._batches = None
        self._loader.set_epoch(epoch)
