"""Training loops whose bottleneck is known, because each is built to have only one.

`bench.diagnosis` and the tests check that the report names it.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import feedline


def compute(seconds: float) -> None:
    """Hold a core and the GIL for this long, however busy the machine is."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500))


@dataclasses.dataclass
class Samples:
    """Each sample waits, computes, or both. All times are in seconds."""

    waits: float = 0.0
    computes: float = 0.0
    every_200th_waits: float = 0.0
    floats: int = 4
    length: int = 100_000
    thread_safe: bool = False

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> np.ndarray:
        if wait := self.waits + (index % 200 == 199) * self.every_200th_waits:
            time.sleep(wait)
        compute(self.computes)
        return np.zeros(self.floats, np.float32)


class SlowToUnpickle:
    def __reduce__(self) -> tuple[Any, ...]:
        return compute, (0.02,)


class Stream:
    def __iter__(self) -> Iterator[int]:
        while True:
            time.sleep(0.005)
            yield 0


@dataclasses.dataclass
class SlowSampler:
    computes: float

    def __iter__(self) -> Iterator[int]:
        for index in range(100_000):
            compute(self.computes)
            yield index


def slow_collate(samples: list[Any]) -> Any:
    compute(0.02)
    return feedline.default_collate(samples)


def slow_start(worker: int) -> None:
    time.sleep(0.1)


Step = Callable[[int, Any], None]  # takes the batch's number and the batch


def blocking(seconds: float = 0.002) -> Step:
    return lambda number, batch: time.sleep(seconds)


def asynchronous(seconds: float, sync_every: int) -> Step:
    """A jitted step that takes this long on JAX's device, and returns before it has run."""
    import jax

    def update(weights: Any, rounds: Any) -> Any:
        return jax.lax.fori_loop(0, rounds, lambda _, each: jax.numpy.tanh(each @ each), weights)

    jitted, weights = jax.jit(update), jax.numpy.ones((64, 64))
    jitted(weights, 1).block_until_ready()
    start = time.process_time()
    jitted(weights, 5000).block_until_ready()
    rounds = round(5000 * seconds / (time.process_time() - start))

    def step(number: int, batch: Any) -> None:
        nonlocal weights
        weights = jitted(weights, rounds)
        if number % sync_every == sync_every - 1:
            weights.block_until_ready()

    return step


@dataclasses.dataclass(frozen=True)
class Loop:
    """`advice` is a phrase that the report must use, and `remedy` does what that phrase says."""

    bottleneck: str
    dataset: Any
    options: Mapping[str, Any]
    advice: str = ""
    remedy: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # options, or "dataset"
    step: Callable[[], Step] = blocking
    seconds: float = 0.6  # The loop runs for at least this long, and for this many batches.
    batches: int = 20
    most_workers: int | None = None  # that the tuner may settle on

    def run(self, with_remedy: bool = False, stretch: float = 1) -> feedline.Report:
        options = {"dataset": self.dataset, "batch_size": 4, **self.options}
        step, number = self.step(), 0
        with feedline.DataLoader(**{**options, **(self.remedy if with_remedy else {})}) as loader:
            end = time.perf_counter() + stretch * self.seconds
            while True:
                for batch in loader:
                    step(number, batch)
                    number += 1
                    if time.perf_counter() > end and number >= self.batches:
                        return loader.report()


_AUTO, _ONE, _INLINE = {"num_workers": "auto"}, {"num_workers": 1}, {"num_workers": 0}
_STORAGE, _IN_THREADS = Samples(waits=0.01), Samples(waits=0.01, thread_safe=True)

ON_THE_HOST = {
    "slow storage": Loop("storage", _STORAGE, _ONE, 'num_workers="auto"', _AUTO),
    "slow storage, in threads at max_workers": Loop(
        "storage", _IN_THREADS, {"max_workers": 4}, "higher max_workers", {"max_workers": 16}
    ),
    "computing": Loop(
        "cpu", Samples(computes=0.01), {}, "cheaper decoding", {"dataset": Samples(computes=0.002)}
    ),
    "computing in threads": Loop(
        "gil",
        Samples(computes=0.003),
        {"num_workers": 4, "worker_mode": "thread"},
        'worker_mode="process"',
        {"worker_mode": "process"},
    ),
    "a stream with one lane": Loop("lanes", Stream(), {}, "higher lanes=", {"lanes": 4}),
    "a slow collate_fn": Loop(
        "collate", Samples(), {"collate_fn": slow_collate}, "collate_fn", {"collate_fn": None}
    ),
    "workers that start slowly": Loop(
        "startup",
        Samples(length=40),
        {**_ONE, "worker_init_fn": slow_start},
        "persistent_workers=True",
        {"persistent_workers": True},
        seconds=1,
    ),
    "rare slow samples": Loop(
        "stragglers",
        Samples(every_200th_waits=0.15),
        {"num_workers": 4, "prefetch_factor": 1},
        "larger prefetch_factor",
        {"prefetch_factor": 32},
        seconds=1.2,
    ),
    "too little memory for more workers": Loop(
        "memory",
        Samples(waits=0.01, floats=1 << 16, thread_safe=True),
        {"memory_limit": "3 MiB"},
        "higher memory_limit",
        {"memory_limit": "1 GiB"},
        seconds=1,
    ),
    "objects that are slow to unpickle": Loop(
        "handover",
        [SlowToUnpickle()] * 100_000,
        {**_ONE, "batch_size": None},
        "Python objects",
        {"dataset": Samples()},
    ),
    "a slow sampler": Loop(
        "sampler",
        Samples(),
        {**_ONE, "sampler": SlowSampler(0.002)},
        "cheaper sampler",
        {"sampler": SlowSampler(0)},
    ),
    "a blocking step": Loop(
        "step", Samples(waits=0.002), {}, step=functools.partial(blocking, 0.05), most_workers=2
    ),
}


def _under_jax(name: str, dataset: Any, options: Any, sync_every: int, **fields: Any) -> Loop:
    step = functools.partial(asynchronous, 0.015, sync_every)
    return Loop(name, dataset, {**options, "framework": "jax"}, step=step, seconds=2, **fields)


# Once JAX has started, a process can't fork, so these run after the others or in another process.
_QUICK = Samples(waits=0.001, thread_safe=True)
ON_A_DEVICE = {
    "a jitted step, awaited each time": _under_jax("step", _QUICK, {}, 1, most_workers=2),
    "a jitted step, awaited every 50": _under_jax("step", _QUICK, {}, 50, most_workers=2),
    "the same, loading inline": _under_jax("step", _QUICK, _INLINE, 50),
    "a jitted step that slow storage starves": _under_jax(
        "storage",
        Samples(waits=0.03, thread_safe=True),
        _ONE,
        50,
        advice='num_workers="auto"',
        remedy=_AUTO,
    ),
}
LOOPS = {**ON_THE_HOST, **ON_A_DEVICE}
