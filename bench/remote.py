"""Remote workers against Ray Data, on one local Ray cluster: `python -m bench.remote`.

Both get a worker per core, the same dataset object through the object store, a new shuffle each
epoch and the same consuming loop, which checks what it is given. Ray Data is run as tasks and as
actors, with small blocks and larger ones, and its best is raced again. The second table is what a
task costs the trainer on Ray, with as many in flight as 256 workers would have.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import logging
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

import numpy as np

import feedline
from bench import loopback
from bench.consumer import Result, consume
from bench.race import rounded, table
from bench.ratios import Ratio, verdict
from bench.ray_cluster import local_cluster
from bench.search import machine
from bench.workloads import WORKLOADS, Tiny, Workload
from feedline.remote import RayExecutor

TARGET = 1.5
CORES = len(os.sched_getaffinity(0))
CPUS = CORES + 1  # Ray Data's actors need one left over, for the tasks that make their input.
SETUPS = ("tasks:1", "tasks:4", "actors:1", "actors:4")  # how it computes : batches in a block
IN_FLIGHT = 512


class RayData:
    """Each pass maps a shuffled range to batches, and reads them with `iter_batches`."""

    def __init__(self, dataset: Any, batch_size: int, setup: str) -> None:
        import ray

        self._dataset, self._length, self._batch_size = ray.put(dataset), len(dataset), batch_size
        self._compute, self._per_block = setup.split(":")
        self._rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        import ray

        shared = [self._dataset, ray.put(self._rng.permutation(self._length))]

        class Load:
            def __init__(self) -> None:
                self.dataset, self.order = ray.get(shared)

            def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
                samples = [self.dataset[index] for index in self.order[batch["id"]].tolist()]
                images, labels = zip(*samples, strict=True)
                return {"image": np.stack(images), "label": np.array(labels)}

        function: Any
        if self._compute == "actors":
            function, compute = Load, ray.data.ActorPoolStrategy(size=CORES)
        else:
            function, compute = lambda batch: Load()(batch), ray.data.TaskPoolStrategy(size=CORES)
        size = self._batch_size
        blocks = self._length // (size * int(self._per_block))
        rows = ray.data.range(self._length, override_num_blocks=blocks)
        rows = rows.map_batches(function, batch_size=size, compute=compute, zero_copy_batch=True)
        for batch in rows.iter_batches(batch_size=size, prefetch_batches=2):
            yield batch["image"], batch["label"]


def run_feedline(dataset: Any, workload: Workload, **options: Any) -> Result:
    options |= {"shuffle": True, "num_workers": CORES, "executor": RayExecutor()}
    with feedline.DataLoader(dataset, workload.batch_size, **options) as loader:
        return consume(loader, dataset, workload, CORES)


def settle() -> None:
    """Wait until the last contender has left the cluster."""
    import ray

    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.3)
        if ray.available_resources().get("CPU") == CPUS:
            return
    raise RuntimeError("the last contender still holds CPUs")


def race(name: str, setups: list[str], rounds: int, seconds: float) -> list[str]:
    """A row of the table: medians of alternating runs."""
    workload = dataclasses.replace(WORKLOADS[name], warmup=1.5, seconds=seconds)
    dataset = workload.dataset()

    def rate(setup: str | None) -> float:
        if setup is None:
            result = run_feedline(dataset, workload)
        else:
            result = consume(RayData(dataset, workload.batch_size, setup), dataset, workload, CORES)
        print(f"{name} {setup or 'feedline'}: {result.rate:,.0f} samples/s", file=sys.stderr)
        settle()
        return result.rate

    tried = {setup: rate(setup) for setup in setups}
    best = max(tried, key=tried.__getitem__)
    our_rates, their_rates = [rate(None)], [tried[best]]
    for _ in range(rounds - 1):
        their_rates.append(rate(best))
        our_rates.append(rate(None))
    ours, theirs = statistics.median(our_rates), statistics.median(their_rates)
    rates = rounded(ours), f"{rounded(theirs)} ({best})"
    ratio = Ratio.of(our_rates, their_rates)
    return [name, *rates, str(ratio), verdict(ratio.value >= TARGET)]


def task_cost(in_flight: int) -> list[str]:
    workload = Workload(Tiny, 64)
    cost = run_feedline(Tiny(), workload, prefetch_factor=in_flight // CORES).trainer_cpu
    settle()
    return [str(in_flight), f"{cost * 1e6:,.0f} µs", rounded(1 / cost)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["jpeg", "large", "cost"]
    parser.add_argument("-w", "--workloads", nargs="+", choices=parts, default=parts)
    parser.add_argument("--setups", nargs="+", default=SETUPS, help="those of Ray Data to try")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.5, help="of each timed window")
    arguments = parser.parse_args()
    loopback.enter("bench.remote")

    cluster = local_cluster(num_cpus=CPUS, object_store_memory=3 << 30, log_to_driver=False)
    with redirect_stdout(sys.stderr), cluster:  # Ray prints its own warnings.
        import ray.data

        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        races = [
            race(name, arguments.setups, arguments.rounds, arguments.seconds)
            for name in arguments.workloads
            if name != "cost"
        ]
        costs = list(map(task_cost, [2 * CORES, IN_FLIGHT] * ("cost" in arguments.workloads)))
    header = ["Samples/s", "feedline", "Ray Data's best", "Ratio", f"Target of {TARGET}"]
    print(table(header, races), end="\n\n")
    print(
        table(
            ["Tasks in flight", "Training process's CPU per task", "Saturates at, tasks/s"], costs
        )
    )
    print(f"\n{machine()}, Ray {ray.__version__}")


if __name__ == "__main__":
    main()
