"""Throwaway loaders on a random subset, for timing worker counts before training."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from feedline._loader.choices import choices_for
from feedline._loader.epoch import BatchIterator
from feedline._loader.scheduler import OutOfTime
from feedline._random.generators import HeldGenerators, set_states
from feedline._random.seeding import PrivateGlobals, fresh_seed
from feedline._sources.streams.source import is_one_shot
from feedline._tune.candidates import time_candidates
from feedline._tune.result import Tuning

if TYPE_CHECKING:
    from feedline._loader.engine import Engine

_ENDLESS = 1 << 40


class TrialBatches(Iterator[Any]):
    def __init__(self, batches: BatchIterator, deadline: float) -> None:
        self._batches, self._epoch = batches, batches._epoch
        self._epoch.scheduler.give_up_at = deadline

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except OutOfTime:
            raise StopIteration from None

    @property
    def samples(self) -> int:
        return self._epoch.samples

    def pids(self) -> tuple[int, ...]:
        return self._epoch.scheduler.pool_state().pids


@contextmanager
def trial(engine: Engine, workers: int, seconds: float) -> Iterator[TrialBatches]:
    deadline, dataset, options = perf_counter() + seconds, engine.dataset, engine.options
    if consumed := _one_shot(engine):
        raise TypeError(f"{consumed} is a one-shot iterator, which timing would use up")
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
        own_globals=True,
        is_trial=True,
    )
    states = HeldGenerators(dataset=dataset).states()
    throwaway = type(engine)(dataset, options, engine.converter)
    try:
        with PrivateGlobals(throwaway.seed):
            batches = throwaway.start()
        yield TrialBatches(batches, deadline)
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
    choices, _ = choices_for(engine.dataset, tuned, engine.source.stream)
    caps = [cap for cap in (choices.max_workers, choices.lanes) if cap is not None]
    return time_candidates(
        engine.trial,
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


def choose_workers(engine: Engine, steps: int, seconds: float) -> None:
    """Replace a fixed worker count with the one that subset timing picks."""
    options, monitor = engine.options, engine.monitor
    if options.executor is not None:
        monitor.restrict("keeping num_workers: remote workers take too long to start for timing")
    elif engine.source.stream is not None and not options.own_globals:
        monitor.restrict("keeping num_workers: it decides how this stream is divided")
    elif consumed := _one_shot(engine):
        monitor.restrict(f"keeping num_workers: timing would use up {consumed}, an iterator")
    else:
        tuning = time_workers(engine, steps, seconds)
        monitor.fix_workers(tuning.num_workers, tuning.reason)


def _one_shot(engine: Engine) -> str | None:
    options = engine.options
    parts = {
        "the dataset": engine.dataset,
        "the sampler": getattr(options.batch_sampler, "sampler", options.sampler),
        "the batch sampler": options.batch_sampler,
    }
    return next((name for name, part in parts.items() if is_one_shot(part)), None)
