"""Calls a dataset's set_epoch so that it has the same effect on every copy of the dataset."""

from __future__ import annotations

from typing import Any

from feedline._context import current
from feedline._seeding import HeldGenerators, PrivateGlobals, derive
from feedline._workers.orders import HeldOrders


class Herald:
    """It is forked or sent along with the dataset, and so knows what that copy has been told."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._shuffled = HeldOrders()
        self.told: tuple[int, int] | None = None  # (seed, epoch)

    def tell(self, seed: int, epoch: int, seed_held: bool = True) -> None:
        """`seed_held` says whether the generators that the dataset holds are ours to seed."""
        self.undo()
        self.told, self._shuffled = None, HeldOrders(self._dataset)
        entropy, outer = derive(seed, "set_epoch", epoch), (current.entropy, current.generator)
        held = HeldGenerators(self._dataset if seed_held else None)
        restores = held.snapshot()
        try:
            current.entropy, current.generator = entropy, None
            held.seed(entropy)
            with PrivateGlobals(entropy):
                self._dataset.set_epoch(epoch)
        finally:
            current.entropy, current.generator = outer
            for restore in restores:
                restore()
            self._shuffled.forget_unchanged()
        self.told = seed, epoch

    def undo(self) -> None:
        """Put back in order whatever the last call shuffled."""
        self._shuffled.restore()
