"""Throwaway loaders on a random subset, for timing worker counts before training."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter

from feedline._loader.engine import Engine
from feedline._random.generators import HeldGenerators, set_states
from feedline._random.seeding import PrivateGlobals, fresh_seed
from feedline._tune.candidates import time_candidates
from feedline._tune.measure import TimedBatches
from feedline._tune.result import Tuning
from feedline.datasets._traits import is_one_shot, traits

_SECONDS_AT_FIRST_PASS = 3.0
_ENDLESS = 1 << 40


class _ThrowawayEngine(Engine):
    def _tell_dataset(self) -> None:
        """Timing has to leave the dataset as it is, so its `set_epoch` isn't called."""


@contextmanager
def throwaway_loader(engine: Engine, workers: int, seconds: float) -> Iterator[TimedBatches]:
    """Load a random subset with this many workers, for at most about `seconds`."""
    deadline, dataset, options = perf_counter() + seconds, engine.dataset, engine.options
    if consumed := _one_shot(engine):
        raise TypeError(f"{consumed} is an iterator, so timing would use it up")
    memo = {id(dataset): dataset}
    sampler, batch_sampler = copy.deepcopy((options.sampler, options.batch_sampler), memo)
    stream = engine.source.stream
    options = replace(
        options,
        shuffle=options.shuffle if stream else sampler is None and batch_sampler is None,
        sampler=sampler,
        batch_sampler=batch_sampler,
        num_workers=workers,
        max_workers=None,
        steps_per_epoch=None if stream else _ENDLESS,
        persistent_workers=False,
        overlap_epochs=False,
        timeout=0,
        seed=fresh_seed(),
        progress=False,
    )
    states = HeldGenerators(dataset=dataset).states()
    throwaway = _ThrowawayEngine(dataset, options, engine.converter)
    throwaway.monitor.recorder.quiet = throwaway.monitor.warnings.quiet = True
    try:
        with PrivateGlobals(throwaway.seed):
            epoch = throwaway.start()
        yield TimedBatches(epoch, deadline)
    finally:
        throwaway.close()
        set_states(states)


def time_workers(
    engine: Engine,
    steps: int,
    seconds: float,
    step_time: float = 0.0,
    announce: Callable[[int], None] | None = None,
) -> Tuning:
    """Time the counts that "auto" could choose from, beginning with a fixed one if there is one."""
    current, tuned = engine.options.fixed_workers, replace(engine.options, num_workers="auto")
    choices, _ = engine.monitor.choices_for(tuned)
    caps = [cap for cap in (choices.max_workers, choices.lanes) if cap is not None]
    return time_candidates(
        partial(throwaway_loader, engine),
        steps=steps,
        seconds=seconds,
        step_time=step_time,
        current=current,
        length=engine.source.length(),
        max_workers=0 if choices.kinds == ("inline",) else min(caps, default=None),
        memory_limit=choices.memory_limit,
        allow_inline=current == 0 or "inline" in choices.kinds,
        announce=announce,
    )


def choose_workers(engine: Engine, steps: int) -> None:
    """Replace a fixed worker count with the one that subset timing picks."""
    options, monitor = engine.options, engine.monitor
    if options.executor is not None:
        monitor.restrict("keeping num_workers, because remote workers start too slowly to time")
    elif engine.source.stream is not None and engine.rules.workers_are_lanes:
        monitor.restrict("keeping num_workers, because it decides how this stream is divided")
    elif consumed := _one_shot(engine):
        monitor.restrict(f"keeping num_workers, because timing would use up {consumed}")
    else:
        tuning = time_workers(engine, steps, _SECONDS_AT_FIRST_PASS)
        monitor.fix_workers(tuning.num_workers, tuning.reason)


def _one_shot(engine: Engine) -> str | None:
    options = engine.options
    if traits(engine.dataset).one_shot:
        return "the dataset"
    parts = {
        "the sampler": getattr(options.batch_sampler, "sampler", options.sampler),
        "the batch sampler": options.batch_sampler,
    }
    return next((name for name, part in parts.items() if is_one_shot(part)), None)
