"""The rules that torch's and Paddle's loaders have in common."""

from __future__ import annotations

import functools
import random
import warnings
from contextlib import ExitStack
from typing import Any

import numpy as np

from feedline._compat.plan import StockPlan
from feedline._compat.sampler_state import SamplerState
from feedline._loader.checkpoint import Position
from feedline._loader.options import Options
from feedline._loader.rules import Rules, SeedWorker
from feedline._random.seeding import derive
from feedline._sources.base import Source
from feedline._sources.epoch_setter import EpochSetter
from feedline._sources.indexed.source import IndexSource
from feedline._sources.streams.source import StreamSource
from feedline._system.ranks import detect
from feedline.datasets._traits import traits

_REPEATS = (
    "This resumed epoch has the same seed as the run's first epoch, so it may repeat that epoch's "
    "order or augmentation. Pass seed= in new runs. Or save the global generator with the "
    "checkpoint, and restore it after load_state_dict(): use torch.get_rng_state() for torch's "
    "loader, and np.random.get_state() for Paddle's."
)


class StockRules(Rules):
    """Each epoch draws a base seed from the global generator, and that seeds the workers.

    The sampler alone decides the order, and only the user calls `set_epoch`. With
    `num_workers="auto"` there is no fixed set of workers, so the base seed seeds each batch.

    Args:
        plan: None for a stream.
        keeps_seed: The loader has persistent workers, so only its first epoch draws a seed.
    """

    counts_epochs, workers_are_lanes = False, True
    generator: Any = None  # torch's `generator=`, which a checkpoint holds
    trainers_seed: int | None = None  # Hugging Face's Trainer gives it, to replace the base seed.

    def __init__(
        self, dataset: Any, plan: StockPlan | None, round_robin: bool, keeps_seed: bool
    ) -> None:
        self.dataset, self.plan, self.round_robin = dataset, plan, round_robin
        self._keeps_seed, self._has_seed = keeps_seed, False
        self._rank = detect().rank
        self._first_seed: int | None = None  # the base seed that the run drew first
        self._expects_new_seeds = False  # The run has been resumed, and hasn't drawn a seed since.

    def draw_seed(self) -> int | None:
        """Draw an epoch's base seed. Return None where the stock loader draws none."""
        raise NotImplementedError

    @staticmethod
    def seed_worker(base: int, worker: int) -> int:
        """Seed a new worker, and return the seed that `get_worker_info()` shows in it."""
        raise NotImplementedError

    def initial_seed(self) -> int:
        """The number that the generator of base seeds was itself seeded with, if that is known."""
        return 0

    def source(self, dataset: Any, options: Options) -> Source:
        self._is_tuned = options.fixed_workers is None
        self.overlapping_passes = not options.persistent_workers
        source: Source
        if self.plan is None:
            is_in_trainer = options.fixed_workers == 0 or options.worker_mode == "thread"
            keeps_stream = is_in_trainer or options.persistent_workers
            source = StreamSource(dataset, options, False, self._is_tuned, keeps_stream)
        else:
            source = IndexSource(dataset, options, self.plan, self.round_robin)
        source.rank = self._rank
        return source

    def epoch_setter(self, source: Source) -> EpochSetter:
        return EpochSetter(self.dataset, True, self.plan is None, self._is_tuned)

    def begin_epoch(self, position: Position, is_loaded: bool) -> tuple[int, SeedWorker | None]:
        drawn, place = None, position.cursor
        if place is None:
            if self.plan is not None:
                self.plan.rewind()
            if not (self._keeps_seed and self._has_seed):
                drawn = self.draw_seed()
                self._check_seed(drawn)
        self._has_seed = True
        base = seed = position.seed if drawn is None else drawn
        if self._is_tuned and self.trainers_seed is not None:
            return self.trainers_seed, None
        if is_loaded and self.plan is not None and drawn is None:
            # New workers would otherwise repeat the draws that the old ones began with.
            step = place["order"]["step"] + place["order"].get("serial", 0) if place else 0
            base = derive(seed, "resumed", position.epoch, step) >> 2
        return seed, None if self._is_tuned else functools.partial(self.seed_worker, base)

    def user_set_epoch(self, epoch: int) -> bool:
        """Make the calls that a loop over the stock loader would make itself."""
        if self.plan is not None:
            SamplerState(self.plan.sampler).set_epoch(epoch)
        known, is_told = traits(self.dataset), hasattr(self.dataset, "set_epoch")
        for target in [self.dataset] if is_told else known.mixtures:
            target.set_epoch(epoch)
        return is_told and known.draws and self._keeps_seed  # Persistent workers have old copies.

    def fingerprint(self, source: Source) -> dict[str, Any]:
        return {**source.fingerprint(), "rank": None, "loader": "facade"}

    def save(self, position: Position) -> Position:
        cursor = {
            "place": position.cursor,
            "rank": self._rank,
            "sampler": self.plan and SamplerState(self.plan.sampler).save(),
            "generator": self.generator and self.generator.get_state(),
            "origin": self.initial_seed(),
            "first_seed": self._first_seed,
        }
        return position._replace(cursor=cursor)

    def restore(self, saved: Position, epoch_over: bool, undo: ExitStack) -> Position:
        if saved.cursor["rank"] != self._rank:
            saved = self._for_this_rank(saved)
        cursor = saved.cursor
        if self.generator is not None and cursor["generator"] is not None:
            undo.callback(self.generator.set_state, self.generator.get_state())
            self.generator.set_state(cursor["generator"])
        if self.plan is not None:
            state = SamplerState(self.plan.sampler)
            undo.callback(state.restore, state.save())
            state.restore(cursor["sampler"], epochs_later=epoch_over)
        for name in ("_has_seed", "_first_seed", "_expects_new_seeds"):
            undo.callback(setattr, self, name, getattr(self, name))
        self._first_seed, self._expects_new_seeds = cursor.get("first_seed"), True
        self._has_seed = saved.begun or saved.epoch > 0 or _is_within_epoch(cursor["place"])
        return saved._replace(cursor=cursor["place"])

    def cursor_in(self, saved: Position) -> Any:
        return saved.cursor["place"]

    def reset(self) -> None:
        self._has_seed = False
        if self.plan is not None:
            self.plan.turn = 0

    def _check_seed(self, drawn: int | None) -> None:
        """Warn if a resumed script has seeded itself again, and not restored its generator."""
        if self._first_seed is None:
            self._first_seed = drawn
        elif self._expects_new_seeds and drawn == self._first_seed:
            warnings.warn(_REPEATS, stacklevel=6)
        self._expects_new_seeds = False

    def _for_this_rank(self, saved: Position) -> Position:
        """Trainers give every rank the first one's checkpoint, not all of which applies to it."""
        cursor, plan = saved.cursor, self.plan
        place = cursor["place"]
        if plan is None and place is not None:
            for lane in place["lanes"]:  # Only the count of batches applies to another stream.
                lane.update(state=None, start=None, before=None, last_generators=None)
        if cursor["origin"] == self.initial_seed():
            return saved
        # The ranks had different seeds. Taking the other rank's draws would duplicate its data.
        if plan and plan.shuffles_alone(place and place["order"]):
            raise ValueError(
                f"The checkpoint is from rank {cursor['rank']}, which shuffled from another seed "
                "than this rank. Load each rank's own checkpoint, or a list of them all."
            )
        seed = derive(saved.seed, "rank", self._rank) >> 2
        return saved._replace(seed=seed, cursor={**cursor, "generator": None})


def _is_within_epoch(place: Any) -> bool:
    """A checkpoint of version 1 can be at step 0 of a pass, and not count as begun."""
    return place is not None and place.get("order") is not None


def seed_python_and_numpy(base: int, worker: int) -> None:
    """Seed them as both frameworks do in a new worker."""
    random.seed(base + worker)
    entropy = [worker, base & 0xFFFFFFFF, base >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
