"""Check the online tuner against fixed settings: `python -m bench.tuning [grid] [fed] [change]`.

grid    throughput beside a grid search's winner, timed again
fed     waiting and workers under a slow step, beside the fewest fixed workers that feed it
change  the same, ten seconds after sample latency has changed tenfold
"""

from __future__ import annotations

import argparse
import bisect
import dataclasses
import functools
import itertools
import mmap
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import feedline
from bench.ceiling import cores
from bench.consumer import Result, batch_rate, consume
from bench.race import rounded, table
from bench.ratios import Ratio, verdict
from bench.search import Options, describe, machine
from bench.workloads import WORKLOADS, Labelled, Remote, Tiny, Workload
from feedline.datasets import ImageFolder

WAITING_GRID = (8, 16, 32, 64, 128)
SETTLE_SECONDS, SETTLE_BATCHES = 3, 50
FOLLOW_SECONDS = 10
SHARE_OF_BEST = 0.95
FED = 0.015
FED_STEP, FED_WORKERS = 0.02, (2, 4, 7, 13)

Row = list[str]


def _loader(dataset: Any, batch_size: int, **options: Any) -> feedline.DataLoader:
    return feedline.DataLoader(dataset, batch_size, True, **options)


def grid(name: str, runs: int) -> Row:
    workload = WORKLOADS[name]
    dataset = workload.dataset()
    brief = dataclasses.replace(workload, warmup=0.3, seconds=workload.seconds / 3)
    again = dataclasses.replace(workload, warmup=workload.warmup / 2)
    if workload.step:  # Under a step, a fixed count needs time to tune its prefetch too.
        brief, again = dataclasses.replace(brief, warmup=workload.warmup), workload
    settled = dataclasses.replace(workload, warmup=SETTLE_SECONDS)

    def timed(how: Workload, options: Options) -> Result:
        # consume() warms up for two batches per worker.
        workers = options.get("num_workers", SETTLE_BATCHES // 2)
        if how is brief and workload.cpu_bound:
            workers = (workers + 1) // 2
        with _loader(dataset, workload.batch_size, **options) as loader:
            result = consume(loader, dataset, how, workers)
        print(f"{name} {describe(options) or 'auto'}: {result.rate:,.0f}", file=sys.stderr)
        return result

    @functools.cache
    def rate(options: tuple[tuple[str, Any], ...]) -> float:
        return timed(brief, dict(options)).rate

    def winner(settings: Iterable[Options]) -> Options:
        return max(settings, key=lambda options: rate(tuple(options.items())))

    modes = ("process", "thread") if getattr(dataset, "thread_safe", False) else ("process",)
    counts = _computing_grid() if workload.cpu_bound else WAITING_GRID
    pools = [{"num_workers": n, "worker_mode": mode} for mode in modes for n in counts]
    pools += [{"num_workers": 256, "worker_mode": "thread"}] * ("thread" in modes)
    best = winner([{"num_workers": 0}] * workload.cpu_bound + pools)
    # A fixed count still has its prefetch tuned, so fixed depths get a turn at the best count.
    if best["num_workers"]:
        best = winner([best, *({**best, "prefetch_factor": factor} for factor in (2, 8))])

    pairs = [(timed(again, best), timed(settled, {})) for _ in range(runs)]
    return _grid_row(name, best, pairs)


def _computing_grid() -> list[int]:
    return sorted({1, cores(), cores() + 1, 2 * cores()})


def _grid_row(name: str, best: Options, pairs: list[tuple[Result, Result]]) -> Row:
    fixed, tuned = ([result.rate for result in side] for side in zip(*pairs, strict=True))
    workers = statistics.median_high(result.workers for _, result in pairs)
    return [
        name,
        f"{rounded(statistics.median(fixed))} ({describe(best)})",
        f"{rounded(statistics.median(tuned))} ({workers})",
        *Ratio.of(tuned, fixed).at_least(SHARE_OF_BEST),
    ]


def _image_recipe() -> tuple[Any, int]:
    from bench import images

    return ImageFolder(images.SMALL.root / "files", images.CROP), images.BATCH


def _text_recipe() -> tuple[Any, int]:
    from bench import packing

    return packing.packed_dataset(), packing.BATCH


RECIPES: dict[str, Callable[[], tuple[Any, int]]] = {
    "image-recipe": _image_recipe,
    "text-recipe": _text_recipe,
}


def recipe(name: str, runs: int) -> Row:
    """Like `grid`, for samples that are random or packed, and so can't be checked by index."""
    dataset, batch_size = RECIPES[name]()

    def timed(warmup: float, seconds: float, options: Options) -> Result:
        with _loader(dataset, batch_size, **options) as loader:
            arrivals: list[float] = []
            for _ in itertools.chain.from_iterable(itertools.repeat(loader)):
                arrivals.append(time.perf_counter())
                if arrivals[-1] > arrivals[0] + warmup + seconds:
                    break
            warm = bisect.bisect(arrivals, arrivals[0] + warmup)
            rate = batch_size * batch_rate(arrivals, warm)
            return Result(rate, workers=loader.report().num_workers)

    modes = ("process", "thread") if name == "image-recipe" else ("process",)
    pools = [{"num_workers": n, "worker_mode": mode} for mode in modes for n in _computing_grid()]
    best = max(pools, key=lambda options: timed(0.6, 1, options).rate)
    return _grid_row(
        name, best, [(timed(1, 2, best), timed(SETTLE_SECONDS, 2, {})) for _ in range(runs)]
    )


class Stretch(NamedTuple):
    waiting: float  # share of the time spent inside next()
    workers: int  # the larger of the counts at its start and its end


class Loop:
    """A training loop whose step sleeps, as it would on an accelerator."""

    def __init__(self, loader: feedline.DataLoader, step: float) -> None:
        self._loader, self._step = loader, step
        self._batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def run(self, seconds: float, batches: int = 0) -> Stretch:
        workers = self._loader.report().num_workers
        start, waited = time.perf_counter(), 0.0
        while (asked := time.perf_counter()) < start + seconds or batches > 0:
            next(self._batches)
            waited += time.perf_counter() - asked
            time.sleep(self._step)
            batches -= 1
        return Stretch(waited / (asked - start), max(workers, self._loader.report().num_workers))


def fewest(dataset: Any, batch_size: int, step: float) -> int | None:
    """The smallest fixed count that keeps up, counting up from one that can't."""
    start = time.perf_counter()
    for index in range(batch_size):
        dataset[index]
    least = max(1, int(0.9 * (time.perf_counter() - start) / step))
    mode = "thread" if getattr(dataset, "thread_safe", False) else "process"
    for workers in range(least, least + 5):
        with _loader(dataset, batch_size, num_workers=workers, worker_mode=mode) as loader:
            loop = Loop(loader, step)
            loop.run(1, 3 * workers)
            if loop.run(2, 6 * workers).waiting < 2 * FED:
                return workers
    return None


def _fed_row(case: str, stretch: Stretch, least: int | None) -> Row:
    few = least is not None and stretch.workers <= max(least + 1, 1.25 * least)
    met = few and stretch.waiting < FED
    print(f"{case}: {stretch}, fewest {least}", file=sys.stderr)
    return [case, str(least), str(stretch.workers), f"{stretch.waiting:.2%}", verdict(met)]


def fed() -> Iterator[Row]:
    for workers in FED_WORKERS:
        # This latency calls for about that many workers.
        dataset = Remote(latency=(workers - 0.6) / 1.15 * FED_STEP / 32)
        with _loader(dataset, 32) as loader:
            loop = Loop(loader, FED_STEP)
            loop.run(SETTLE_SECONDS, SETTLE_BATCHES)
            stretch = loop.run(4)
        case = f"{dataset.latency * 1e3:.1f} ms a sample, {FED_STEP * 1e3:g} ms step"
        yield _fed_row(case, stretch, fewest(dataset, 32, FED_STEP))


class Changing(Tiny):
    """Storage whose latency the trainer can change under its forked workers."""

    def __init__(self) -> None:
        super().__init__(128_000)
        self.latency = np.frombuffer(mmap.mmap(-1, 8))

    def __getitem__(self, index: int) -> Labelled:
        time.sleep(self.latency[0])
        return self.rows[index], index


def change(fast: float = 0.002, slow: float = 0.020, step: float = 0.06) -> Iterator[Row]:
    dataset, stretches = Changing(), []
    dataset.latency[0] = fast
    with _loader(dataset, 32) as loader:
        loop = Loop(loader, step)
        loop.run(SETTLE_SECONDS, SETTLE_BATCHES)
        for dataset.latency[0] in (slow, fast):
            loop.run(FOLLOW_SECONDS)
            stretches.append(loop.run(3))
    for (old, new), stretch in zip([(fast, slow), (slow, fast)], stretches, strict=True):
        dataset.latency[0] = new
        case = f"{old * 1e3:g} ms to {new * 1e3:g} ms a sample, {step * 1e3:g} ms step"
        yield _fed_row(case, stretch, fewest(dataset, 32, step))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*WORKLOADS, *RECIPES]
    parser.add_argument("checks", nargs="*", help="which to run (default: all)")
    parser.add_argument("-w", "--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--runs", type=int, default=3, help="of the winner and of the tuner")
    args = parser.parse_args()

    racing = ["Workload", "Best fixed", "Tuned (workers)", "Share", "Target"]
    feeding = ["Fewest that feed it", "Tuned", "Waiting", "Target"]
    checks = {
        "grid": (
            racing,
            ((recipe if name in RECIPES else grid)(name, args.runs) for name in args.workloads),
        ),
        "fed": (["Fed loop", *feeding], fed()),
        "change": (["Ten seconds after a change", *feeding], change()),
    }
    if unknown := set(args.checks) - set(checks):
        parser.error(f"choose from {', '.join(checks)}, not {', '.join(sorted(unknown))}")
    for name in args.checks or checks:
        print(table(*checks[name]), end="\n\n", flush=True)
    print(f"{machine()}.")


if __name__ == "__main__":
    main()
