"""The tuner on large hosts, all simulated: `python -m bench.hosts`.

The loaders are real, and `bench/simulator.py` plays the machine and the workers. Each case sets the
tuner, from 3 seconds after the start, beside the best fixed number of workers. Nothing here depends
on the speed of the machine that runs it.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import statistics
import zlib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from bench.race import table
from bench.simulator import Machine, Work

CORES, RANKS = (8, 32, 96, 192), (1, 8)
HOSTS = ("plain", "hyperthreads", "memory-bound", "throttled")
LOOPS = ("computing", "fed", "storage")
BATCH = 0.1  # seconds to load one
START = 0.005  # seconds to fork a worker
DEADLINE, STRETCH = 3.0, 3.0  # seconds before the tuner is judged, and for which it is
SHARE, SPARE = 0.95, 1.25  # the targets


class Case(NamedTuple):
    host: str
    loop: str
    cores: int
    ranks: int

    def machine(self, start: float, **options: Any) -> Machine:
        host = {
            "plain": {},
            "hyperthreads": {"hyperthreads": True},
            "memory-bound": {"bandwidth": self.cores / 3},
            "throttled": {"quota": self.cores / 2},
        }[self.host]
        step = 4 * BATCH * self.ranks / self.cores  # A quarter of the cores can keep up with this.
        work = {
            "computing": Work(cpu=BATCH, step=step / 8),
            "fed": Work(cpu=BATCH, step=step),
            "storage": Work(cpu=BATCH / 10, io=BATCH * 0.9, step=step / 2),
        }[self.loop]
        return Machine(replace(work, start=start), self.cores, self.ranks, **host, **options)


class Outcome(NamedTuple):
    share: float  # of the best fixed setting's rate
    workers: float  # the most that a rank had while it was judged, averaged over the ranks
    needed: int  # the fewest fixed workers that reach `SHARE` of the best

    @property
    def is_met(self) -> bool:
        return self.share >= SHARE and self.workers <= math.ceil(SPARE * self.needed)


def steady_rate(machine: Machine, seconds: float) -> float:
    """Batches a second, counted from one batch to another. A slow loop is watched for longer."""
    batches, start = machine.rank.batches, machine.rank.stepped_at
    machine.run(seconds)
    while machine.rank.batches < batches + 100:
        machine.run(1)
    return (machine.rank.batches - batches) / (machine.rank.stepped_at - start)


@functools.cache
def best_fixed(case: Case) -> tuple[float, int]:
    """The best rate of any fixed count, and the fewest workers that reach `SHARE` of it."""

    @functools.cache
    def rate(workers: int) -> float:
        with case.machine(0, num_workers=workers) as machine:
            machine.run(1)
            return steady_rate(machine, 1.5)

    each = case.cores // case.ranks
    counts = sorted({math.ceil(each * part) for part in (1 / 3, 1 / 2, 3 / 4, 1)} | {each + 1})
    best = max(map(rate, counts))
    enough = min(count for count in counts if rate(count) >= SHARE * best)
    too_few = max((count for count in counts if count < enough), default=0)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if rate(middle) >= SHARE * best else (middle, enough)
    return best, enough


def tuned(case: Case, seed: int = 0) -> tuple[float, float]:
    """The tuner's rate after the deadline, and its workers as `Outcome` counts them."""
    with case.machine(START, seed=zlib.crc32(repr((case, seed)).encode())) as machine:
        machine.run(DEADLINE)
        moves = [len(rank.pools) for rank in machine.ranks]
        rate = steady_rate(machine, STRETCH)
        pools = (rank.pools[first - 1 :] for rank, first in zip(machine.ranks, moves, strict=True))
        return rate, statistics.mean(max(workers for _, workers in each) for each in pools)


def outcome(case: Case, seed: int = 0) -> Outcome:
    (best, needed), (rate, workers) = best_fixed(case), tuned(case, seed)
    return Outcome(rate / best, workers, needed)


def cell(result: Outcome) -> str:
    text = f"{math.floor(100 * result.share)}%, {round(result.workers, 1):g} for {result.needed}"
    return text if result.is_met else f"**{text}**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the tuned runs' noise")
    seed = parser.parse_args().seed
    cases = list(itertools.starmap(Case, itertools.product(HOSTS, LOOPS, CORES, RANKS)))
    with ProcessPoolExecutor() as pool:
        results = dict(zip(cases, pool.map(outcome, cases, itertools.repeat(seed)), strict=True))
    rows = [
        [host, loop, str(ranks), *(cell(results[Case(host, loop, n, ranks)]) for n in CORES)]
        for host, loop, ranks in itertools.product(HOSTS, LOOPS, RANKS)
    ]
    print(table(["Simulated host", "Loop", "Ranks", *(f"{n} cores" for n in CORES)], rows))
    met = sum(result.is_met for result in results.values())
    print(f"\nSimulated. The target is met in {met} of {len(cases)} cases. Any miss is in bold.")
    exact = sum(each.is_met and each.workers <= SPARE * each.needed for each in results.values())
    print(f"If the limit on workers is not rounded up, it is met in {exact}.")


if __name__ == "__main__":
    main()
