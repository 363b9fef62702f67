"""The rate that no loader should beat: the work alone, with nothing delivered."""

from __future__ import annotations

import multiprocessing
import os
import time
from typing import Any

import numpy as np

from bench.consumer import fields
from bench.workloads import Workload

ROW_BY_ROW_BYTES = 32_768  # Bigger samples are copied at once, while they are still in cache.


def cores() -> int:
    return len(os.sched_getaffinity(0))


def ceiling(workload: Workload) -> float:
    """Samples a second: the step's own rate, or every core stacking into a reused buffer."""
    if workload.step:
        steps = round(workload.seconds / workload.step)
        start = time.perf_counter()
        for _ in range(steps):
            time.sleep(workload.step)
        return steps * workload.batch_size / (time.perf_counter() - start)
    with multiprocessing.get_context("fork").Pool(
        cores(), _inherit, (workload, workload.dataset())
    ) as pool:
        return sum(pool.map(_one_core, range(cores()), chunksize=1))


_job: tuple[Workload, Any]


def _inherit(workload: Workload, dataset: Any) -> None:
    global _job
    _job = workload, dataset


def _one_core(seed: int) -> float:
    workload, dataset = _job
    # Once glibc has freed a big block, it stops handing each image's memory back to the kernel.
    np.empty(30 << 20, np.uint8)
    size = workload.batch_size
    first = [np.asarray(field) for field in fields(dataset[0])]
    buffers = [np.empty((size, *field.shape), field.dtype) for field in first]
    order = np.random.default_rng(seed).permutation(len(dataset)).reshape(-1, size)
    keyed = isinstance(dataset[0], dict)

    def row_by_row(indices: list[int]) -> None:
        for row, index in enumerate(indices):
            for buffer, field in zip(buffers, fields(dataset[index]), strict=True):
                buffer[row] = field

    def by_column(indices: list[int]) -> None:
        samples = [dataset[index] for index in indices]
        columns = zip(*(map(dict.values, samples) if keyed else samples), strict=True)
        for buffer, column in zip(buffers, columns, strict=True):
            buffer[:] = column

    fill = row_by_row if first[0].nbytes > ROW_BY_ROW_BYTES else by_column
    done = 0

    def rate(seconds: float) -> float:
        nonlocal done
        before, start = done, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            fill(order[done % len(order)].tolist())
            done += 1
        return (done - before) * size / elapsed

    rate(workload.warmup)
    return rate(workload.seconds)
