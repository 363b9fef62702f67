"""For training code that asks for one batch at a time, and has no loop over the loader."""

from __future__ import annotations

from typing import Any


class Stepper:
    """Takes batches from a loader one call at a time, for training code that has no `for` loop.

    When an epoch ends, the stepper goes on into the next. The loader's `state_dict()` and
    `padding` refer to the batch that `next_batch` returned last.

    Args:
        loader: Any of feedline's loaders.

    Examples:
        >>> stepper = feedline.Stepper(feedline.DataLoader(range(4), batch_size=2))
        >>> for _ in range(3):
        ...     print(stepper.next_batch(), stepper.last_batch())
        [0 1] False
        [2 3] True
        [0 1] False
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._batches: Any = None
        self._moves = 0

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch. It raises TypeError if the loader has no length."""
        return len(self._loader)

    def next_batch(self) -> Any:
        """Return the next batch, which is the first of the next epoch if this one has ended."""
        loader, engine = self._loader, self._loader._feedline_engine
        if self._batches is not None:
            if engine.moves != self._moves:  # `set_epoch` or `load_state_dict` has been called.
                self._batches = None
            elif self._batches._epoch not in engine.epochs.live:  # It was closed or interrupted.
                self._batches = None
                loader.load_state_dict(loader.state_dict())
        # This epoch may be over, and so may a checkpoint's. The third try starts a whole epoch.
        for _ in range(3):
            if self._batches is None:
                self._batches, self._moves = iter(loader), loader._feedline_engine.moves
            try:
                return next(self._batches)
            except StopIteration:
                self._batches = None
        raise ValueError("The loader has no batches")

    def last_batch(self) -> bool:
        """Return whether the batch that `next_batch` returned last is the last of its epoch."""
        return self._batches is not None and self._batches._epoch.is_spent()

    def set_epoch(self, epoch: int) -> None:
        """Make the next batch the first of the given epoch.

        Args:
            epoch: The epoch's number, counted from 0.
        """
        self._batches = None
        self._loader.set_epoch(epoch)
