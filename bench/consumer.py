"""The one training loop that times every loader, and checks what it was given."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil

from bench.workloads import Workload

PAGE = 4096
BIG_BATCH_BYTES = 1 << 20


class WrongBatchesError(Exception):
    """The loader didn't deliver the dataset, so its speed means nothing."""


@dataclass(frozen=True)
class Result:
    """One run's figures. Times are in seconds."""

    rate: float  # samples a second
    first_batch: float = 0.0  # from the first iter()
    trainer_cpu: float = 0.0  # per batch, over all of the training process's threads
    memory: float = 0.0  # PSS of the process and its descendants, in bytes
    memory_before: float = 0.0  # the same before the first iter(): the imports and the dataset
    workers: int = 0  # at the end of the run
    report: dict[str, Any] = field(default_factory=dict)  # from a loader that has report()
    pids: Sequence[int] = ()  # of the process and its descendants


def fields(sample: Any) -> Sequence[Any]:
    """The values of a sample or batch. The last is the label."""
    if isinstance(sample, dict):
        return [sample[key] for key in sorted(sample, key=lambda key: (key == "label", key))]
    return list(sample)


def consume(loader: Iterable[Any], dataset: Any, workload: Workload, workers: int = 0) -> Result:
    """Run epochs of `loader` through a warm-up and a timed window.

    Both last long enough for `workers` workers to turn their prefetch queues over.
    """
    epochs: list[list[bytes]] = []
    arrivals: list[float] = []
    memory_before = memory([psutil.Process()])
    start = time.perf_counter()
    batches = _train(loader, workload.step, epochs, arrivals)

    def run(seconds: float, count: int) -> None:
        until, enough = arrivals[-1] + seconds, len(arrivals) + count
        while arrivals[-1] < until or len(arrivals) < enough:
            next(batches)

    next(batches)
    run(workload.warmup, max(2 * workers, 2))
    warm, cpu = len(arrivals), time.process_time()
    run(workload.seconds, max(4 * workers, 4))
    cpu = time.process_time() - cpu
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    result = Result(
        rate=batch_rate(arrivals, warm) * workload.batch_size,
        first_batch=arrivals[0] - start,
        trainer_cpu=cpu / (len(arrivals) - warm),
        report=(report := _report(loader)),
        workers=report.get("num_workers", workers),
        memory=memory(family),
        memory_before=memory_before,
        pids=[process.pid for process in family],
    )
    check_contents(next(batches), dataset, workload.batch_size)
    check_epochs([np.frombuffer(b"".join(epoch), np.int64) for epoch in epochs], len(dataset))
    return result


def _train(
    loader: Iterable[Any], step: float, epochs: list[list[bytes]], arrivals: list[float]
) -> Iterator[Any]:
    """Use every batch of endless epochs, noting its labels and when it came."""
    big = None
    while True:
        labels: list[bytes] = []
        epochs.append(labels)
        for batch in loader:
            arrivals.append(time.perf_counter())
            label = batch["label"] if isinstance(batch, dict) else batch[-1]
            labels.append((label if isinstance(label, np.ndarray) else label.numpy()).tobytes())
            if big is None:
                big = _view(fields(batch)[0]).nbytes > BIG_BATCH_BYTES
            if big:  # Memory that is mapped but never read hasn't been paid for yet.
                _view(fields(batch)[0]).reshape(-1).view(np.uint8)[::PAGE].max()
            if step:
                time.sleep(step)
            yield batch
        if not labels:
            raise WrongBatchesError(f"epoch {len(epochs) - 1} was empty")


def _view(tensor: Any) -> np.ndarray:
    return tensor if isinstance(tensor, np.ndarray) else np.from_dlpack(tensor)


def batch_rate(arrivals: Sequence[float], warm: int) -> float:
    """Batches a second, from the end of the first `warm` arrivals to the end of them all.

    Workers deliver in bursts, so a window cut by the clock would count a queue that filled before
    it opened. Each edge moves back to the longest wait near it, when the queue was empty.
    """
    times = np.asarray(arrivals)
    waits = np.diff(times, prepend=times[0])
    reach = min(times[warm - 1] - times[0], times[-1] - times[warm - 1]) / 2

    def edge(end: int) -> int:
        near = int(np.searchsorted(times, times[end - 1] - reach))
        return near + int(waits[near:end].argmax())

    first, last = edge(warm), edge(len(times))
    return float((last - first) / (times[last] - times[first]))


def check_contents(batch: Any, dataset: Any, batch_size: int) -> None:
    """The first, middle and last rows must be the samples that their labels name."""
    columns = [_view(column) for column in fields(batch)]
    if any(len(column) != batch_size for column in columns):
        raise WrongBatchesError(f"a batch doesn't hold {batch_size} samples")
    for row in (0, batch_size // 2, batch_size - 1):
        index = int(columns[-1][row])
        for column, expected in zip(columns, fields(dataset[index]), strict=True):
            if not np.array_equal(column[row], expected):
                raise WrongBatchesError(f"row {row} of a batch isn't sample {index}")


def check_epochs(epochs: Sequence[np.ndarray], length: int) -> None:
    """Every epoch must be a new shuffle of the whole dataset. The last may be unfinished."""
    for number, labels in enumerate(epochs):
        if np.bincount(labels).max() > 1:
            raise WrongBatchesError(f"epoch {number} repeats samples")
        if number < len(epochs) - 1 and len(labels) != length:
            raise WrongBatchesError(f"epoch {number} has {len(labels)} of {length} samples")
        if (np.diff(labels) > 0).all():
            raise WrongBatchesError(f"epoch {number} isn't shuffled")
    for earlier, later in itertools.pairwise(epochs):
        if np.array_equal(earlier[: len(later)], later):
            raise WrongBatchesError("two epochs have the same order")


def _report(loader: Any) -> dict[str, Any]:
    if not hasattr(loader, "report"):
        return {}
    report = loader.report()
    return {**report.to_dict(), "num_workers": int(report.num_workers)}


def memory(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total
