"""Check the online tuner against fixed settings: `python -m bench.tuning [grid] [fed] [change]`.

grid    throughput beside a grid search's winner, timed again, and beside Paddle's tuner
fed     waiting and workers under a slow step, beside the fewest fixed workers that feed it
change  the same, ten seconds after sample latency has changed tenfold
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import mmap
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import feedline
from bench.consumer import Result, consume
from bench.race import table
from bench.search import Options, describe, machine
from bench.targets import verdict
from bench.trial import Trial
from bench.workloads import WORKLOADS, Labelled, Tiny, Workload

GRID = (1, 2, 3, 4, 8, 16, 32, 64)
SETTLE_SECONDS, SETTLE_BATCHES = 3, 50
FOLLOW_SECONDS = 10
SHARE_OF_BEST = 0.95
FED = 0.02
FED_CASES = (("remote", 0.05), ("remote-threads", 0.05), ("text", 0.02), ("jpeg", 0.15))

Row = list[str]


def _loader(dataset: Any, batch_size: int, **options: Any) -> feedline.DataLoader:
    return feedline.DataLoader(dataset, batch_size, True, persistent_workers=True, **options)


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
    pools = [{"num_workers": n, "worker_mode": mode} for mode in modes for n in GRID]
    best = winner([{"num_workers": 0}, *pools])
    # A fixed count still has its prefetch tuned, so fixed depths get a turn at the best count.
    if best["num_workers"]:
        best = winner([best, *({**best, "prefetch_factor": factor} for factor in (2, 8))])

    pairs = [(timed(again, best), timed(settled, {})) for _ in range(runs)]
    fixed, auto = (statistics.median(r.rate for r in side) for side in zip(*pairs, strict=True))
    paddle = Trial(name, "bench.tuning:PaddleTuned", {}, {"warmup": 0.3, "seconds": 1}).run()
    return [
        name,
        f"{fixed:,.0f} ({describe(best)})",
        f"{auto:,.0f} ({statistics.median_high(tuned.workers for _, tuned in pairs)})",
        f"{auto / fixed:.0%}",
        f"{paddle.rate:,.0f} ({paddle.workers})",
        verdict(auto >= SHARE_OF_BEST * fixed),
    ]


class PaddleTuned:
    """Paddle's loader, on the worker count that its own tuner picks."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        import paddle

        # Its default of 500 batches would block for minutes on a dataset that waits.
        paddle.incubate.autotune.set_config({"dataloader": {"enable": True, "tuning_steps": 8}})
        self.loader = paddle.io.DataLoader(dataset, batch_size=batch_size, shuffle=True)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def report(self) -> SimpleNamespace:
        return SimpleNamespace(num_workers=self.loader.num_workers, to_dict=dict)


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
    """The smallest fixed count that keeps the loop fed, counting up from one that can't."""
    start = time.perf_counter()
    for index in range(batch_size):
        dataset[index]
    least = max(1, int(0.9 * (time.perf_counter() - start) / step))
    mode = "thread" if getattr(dataset, "thread_safe", False) else "process"
    for workers in range(least, least + 5):
        with _loader(dataset, batch_size, num_workers=workers, worker_mode=mode) as loader:
            loop = Loop(loader, step)
            loop.run(1, 3 * workers)
            if loop.run(2, 6 * workers).waiting < FED:
                return workers
    return None


def _fed_row(case: str, stretch: Stretch, least: int | None) -> Row:
    few = least is not None and stretch.workers <= max(least + 1, 1.25 * least)
    met = few and stretch.waiting < FED
    print(f"{case}: {stretch}, fewest {least}", file=sys.stderr)
    return [case, str(least), str(stretch.workers), f"{stretch.waiting:.2%}", verdict(met)]


def fed() -> Iterator[Row]:
    for name, step in FED_CASES:
        dataset, batch_size = WORKLOADS[name].dataset(), WORKLOADS[name].batch_size
        with _loader(dataset, batch_size) as loader:
            loop = Loop(loader, step)
            loop.run(SETTLE_SECONDS, SETTLE_BATCHES)
            stretch = loop.run(3)
        case = f"{name}, {step * 1e3:g} ms step"
        yield _fed_row(case, stretch, fewest(dataset, batch_size, step))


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
    parser.add_argument("checks", nargs="*", help="which to run (default: all)")
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--runs", type=int, default=3, help="of the winner and of the tuner")
    args = parser.parse_args()

    racing = ["Workload", "Best fixed", "Tuned (workers)", "Share", "Paddle (workers)", "95%"]
    feeding = ["Fewest that feed it", "Tuned", "Waiting", "Target"]
    checks = {
        "grid": (racing, (grid(name, args.runs) for name in args.workloads)),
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
