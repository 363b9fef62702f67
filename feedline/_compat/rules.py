"""Runs an engine by a stock loader's rules for seeds, persistence and samplers."""

from __future__ import annotations

import functools
import random
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._compat.plan import StockPlan
from feedline._compat.sampler_state import SamplerState
from feedline._devices.converters import Converter
from feedline._loader import checkpoint
from feedline._loader.engine import Engine
from feedline._loader.epoch import BatchIterator
from feedline._loader.options import Options
from feedline._loader.sources import IndexSource, StreamSource
from feedline._random.seeding import derive
from feedline._system.ranks import detect

SeedWorker = Callable[[int, int], int]  # (base seed, worker) -> the seed that the worker is shown


class Driver:
    """An engine, and what a stock loader keeps from one epoch to the next.

    Args:
        plan: None for a stream.
        generator: torch's `generator=`, which a checkpoint holds.
        origin: Gives the number that the source of base seeds was itself seeded with.
    """

    def __init__(
        self,
        dataset: Any,
        options: Options,
        converter: Converter,
        plan: StockPlan | None,
        seed_worker: SeedWorker,
        generator: Any = None,
        origin: Callable[[], int] = int,
    ) -> None:
        source = IndexSource(dataset, options, plan) if plan else StreamSource(dataset, options)
        source.rank = detect().rank
        self.engine = Engine(dataset, options, converter, source)
        self.seeded = False  # An earlier epoch has drawn a base seed.
        self.loaded: tuple[Any, bool] | None = None  # a checkpoint that no pass has started from
        self._plan, self._seed_worker = plan, seed_worker
        self._generator, self._origin = generator, origin
        self._bookmark: checkpoint.Position | None = None
        self._reads = 0
        self._resuming = False
        self._latest: weakref.ref[BatchIterator] | None = None

    def start(self, draw_seed: Callable[[], int] | None) -> BatchIterator:
        """`draw_seed` is left out where the stock loader draws none."""
        engine, options = self.engine, self.engine.options
        if options.persistent_workers and self._latest and (earlier := self._latest()):
            earlier._epoch.close()  # There is one set of workers, and so one pass at a time.
        if not self._resuming:
            self.rewind()
            if draw_seed is not None:
                engine.seed = draw_seed()
        seed = engine.seed
        if self.loaded and self._plan and (self._resuming or draw_seed is None):
            # New workers would otherwise repeat the draws that the old ones began with.
            place = engine.position().cursor
            step = place["order"]["step"] if place else 0
            seed = derive(seed, "resumed", engine.epoch, step) >> 2
        tuned = options.fixed_workers is None
        batches = engine.start(None if tuned else functools.partial(self._seed_worker, seed))
        self.seeded, self.loaded, self._resuming = True, None, False
        self._bookmark, self._reads = None, 0
        self._latest = weakref.ref(batches)
        return batches

    def rewind(self) -> None:
        if self._plan is not None:
            self._plan.rewind()

    def bookmark(self, every: int = 1) -> None:
        """Make checkpoints hold the present position: a trainer is about to read a batch ahead.

        If it takes several batches for a step, only the call before the first of them counts.
        """
        if self._reads % every == 0 or not self.engine.live:
            self._bookmark = self._position()
        self._reads += 1

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.save(self._bookmark or self._position(), self._fingerprint())

    def load_state_dict(self, state: Any, epoch_over: bool = False) -> None:
        """With `epoch_over`, the next pass is the next epoch, whatever was left of this one."""
        position, saved = checkpoint.read(state)
        checkpoint.compare(position, saved, self._fingerprint(), None)
        if position.cursor["rank"] != self.engine.source.rank:
            position = self._as_this_ranks(position)
        cursor = position.cursor
        place = cursor["place"]
        if self._generator is not None and cursor["generator"] is not None:
            self._generator.set_state(cursor["generator"])
        if self._plan is not None:
            SamplerState(self._plan.sampler).restore(cursor["sampler"], epochs_later=epoch_over)
        if place is not None and epoch_over:
            place, position = None, position._replace(epoch=position.epoch + 1, begun=False)
        self.engine.replay_set_epoch(position)
        self.engine.seek(position._replace(cursor=place))
        self.loaded, self._resuming, self._bookmark = (state, epoch_over), place is not None, None
        self.seeded = self._resuming or position.epoch > 0

    def start_afresh(self) -> None:
        """Give up a loaded checkpoint's place within its epoch."""
        self.engine.seek(checkpoint.Position(self.engine.seed, self.engine.epoch, None))
        self.loaded, self._resuming, self.seeded = None, False, False

    def close(self) -> None:
        self.engine.close()
        self.seeded = False
        if self._plan is not None:
            self._plan.turn = 0

    def _position(self) -> checkpoint.Position:
        position = self.engine.position()
        cursor = {
            "place": position.cursor,
            "rank": self.engine.source.rank,
            "sampler": self._plan and SamplerState(self._plan.sampler).save(),
            "generator": self._generator and self._generator.get_state(),
            "origin": self._origin(),
        }
        return position._replace(cursor=cursor)

    def _as_this_ranks(self, position: checkpoint.Position) -> checkpoint.Position:
        """Trainers give every rank the first one's checkpoint, not all of which applies to it."""
        cursor, plan = position.cursor, self._plan
        place = cursor["place"]
        if plan is None and place is not None:
            for lane in place["lanes"]:  # Only the count applies to another stream.
                lane["state"] = None
        if cursor["origin"] == self._origin():
            return position
        # The ranks were seeded apart. With that one's draws, this one would load the same data.
        if plan and plan.shuffles_alone(place and place["order"]):
            raise ValueError(
                f"The checkpoint is from rank {cursor['rank']}, which shuffled from another seed"
            )
        seed = derive(position.seed, "rank", self.engine.source.rank) >> 2
        return position._replace(seed=seed, cursor={**cursor, "generator": None})

    def _fingerprint(self) -> dict[str, Any]:
        return {**self.engine.source.fingerprint(), "rank": None, "loader": "facade"}


def seed_python_and_numpy(base: int, worker: int) -> None:
    """As both frameworks do in a new worker."""
    random.seed(base + worker)
    entropy = [worker, base & 0xFFFFFFFF, base >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
