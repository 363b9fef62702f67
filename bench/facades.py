"""Each drop-in against its stock loader, at the same `num_workers`: `python -m bench.facades`.

Importing a framework and building a dataset take longer than a run, so each is done once, and
every run is a fork of that process. Both loaders get the same seed, and so the same batches.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import multiprocessing
import os
import signal
import statistics
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from bench.consumer import Result, consume
from bench.race import rounded, table
from bench.ratios import Ratio
from bench.search import machine
from bench.trial import TIME_LIMIT, _remove_paddle_files
from bench.workloads import WORKLOADS, Tiny, Workload

T = TypeVar("T")

STOCK = {"torch": "torch.utils.data", "paddle": "paddle.io"}


def tensors() -> Any:
    """The samples of tiny, in torch's `TensorDataset`."""
    import torch

    rows = Tiny().rows  # Made by NumPy: a fork hangs in torch's thread pool once that has run.
    return torch.utils.data.TensorDataset(*map(torch.from_numpy, (rows, np.arange(len(rows)))))


# With a fixed count the drop-ins use no threads, so remote-threads would only repeat remote.
CASES = {name: case for name, case in WORKLOADS.items() if name != "remote-threads"}
CASES["TensorDataset"] = Workload(tensors, 64)


def in_a_fork(function: Callable[..., T], *arguments: Any) -> T:
    """Call the function in a child, and leave none of that child's workers behind."""

    def call() -> None:
        os.setpgid(0, 0)
        sender.send(function(*arguments))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=call)
    child.start()
    try:
        while not receiver.poll(0.5):
            if not child.is_alive():
                raise RuntimeError(f"{function.__name__} failed")
        result: T = receiver.recv()
        return result
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid or 0, signal.SIGKILL)
        child.join()


def run(module: Any, dataset: Any, case: Workload, workers: int, seed: int) -> Result:
    signal.alarm(TIME_LIMIT)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    loader = module.DataLoader(
        dataset, batch_size=case.batch_size, shuffle=True, num_workers=workers
    )
    return consume(loader, dataset, case, workers)


def compare(framework: str, args: argparse.Namespace) -> list[list[str]]:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    modules = [importlib.import_module(m) for m in (STOCK[framework], f"feedline.{framework}")]
    rows = []
    for name in args.workloads:
        if name == "TensorDataset" and framework != "torch":
            continue
        case = CASES[name]
        window = args.seconds * case.seconds / 2
        case, dataset = dataclasses.replace(case, warmup=window / 2, seconds=window), case.dataset()
        for workers in args.num_workers or ([0, 2] if case.cpu_bound else [16]):
            rates: list[list[float]] = [[], []]
            for seed in range(args.runs):
                for turn in (seed % 2, 1 - seed % 2):
                    result = in_a_fork(run, modules[turn], dataset, case, workers, seed)
                    _remove_paddle_files(result.pids)
                    rates[turn].append(result.rate)
            figures = [rounded(statistics.median(each)) for each in rates]
            figures += Ratio.of(rates[1], rates[0]).at_least(1)
            rows.append([framework, name, str(workers), *figures])
            print(*rows[-1], file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the drop-ins against the stock loaders.")
    parser.add_argument("-w", "--workloads", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("-f", "--frameworks", nargs="+", choices=STOCK, default=STOCK)
    counts = "default: 0 and 2, or 16 where samples wait"
    parser.add_argument("-n", "--num-workers", nargs="+", type=int, help=counts)
    parser.add_argument("--runs", type=int, default=3, help="of each loader (default: 3)")
    window = "the timed window, longer where samples wait (default: 1.5)"
    parser.add_argument("--seconds", type=float, default=1.5, help=window)
    args = parser.parse_args()
    if args.runs < 1 or args.seconds <= 0:
        parser.error("--runs and --seconds must be positive")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the forks are ended too.
    rows = [row for name in args.frameworks for row in in_a_fork(compare, name, args)]
    header = ["Framework", "Workload", "Workers", "Stock", "Drop-in", "Ratio", "Target"]
    print(f"Samples a second, median of {args.runs}; {machine()}.\n")
    print(table(header, rows))


if __name__ == "__main__":
    main()
