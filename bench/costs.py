"""What feedline costs beside torch's loader, apart from the race: `python -m bench.costs`."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bench.consumer import Result
from bench.race import rounded, table
from bench.ratios import Ratio, verdict
from bench.search import machine
from bench.targets import rates
from bench.trial import ROOT, Trial, interleave
from bench.workloads import Tiny, Workload

RUNS = 3
BRIEF = {"warmup": 0.5, "seconds": 1.0}


def columns() -> tuple[np.ndarray, np.ndarray]:
    rows = Tiny().rows
    return rows, np.arange(len(rows))


def array_dataset() -> Any:
    from feedline.datasets import ArrayDataset

    return ArrayDataset(*columns())


def tensor_dataset() -> Any:
    import torch

    return torch.utils.data.TensorDataset(*map(torch.from_numpy, columns()))


def facade(dataset: Any, batch_size: int) -> Any:
    from feedline.torch import DataLoader

    return DataLoader(dataset, batch_size, shuffle=True)


ARRAYS, TENSORS = Workload(array_dataset, 64), Workload(tensor_dataset, 64)


def in_memory() -> Iterator[list[str]]:
    tensors = "bench.costs:TENSORS"
    trials = {
        "torch": Trial(tensors, "torch", {}, BRIEF),  # Workers only slow it down here.
        "`ArrayDataset`": Trial("bench.costs:ARRAYS", "feedline", {"framework": "torch"}, BRIEF),
        "`TensorDataset` through the drop-in": Trial(tensors, "bench.costs:facade", {}, BRIEF),
    }
    results = interleave(trials, 3 * RUNS)
    theirs = rates(results.pop("torch"))
    for name, runs in results.items():
        figures = (rounded(statistics.median(each)) for each in (rates(runs), theirs))
        ratio = Ratio.of(rates(runs), theirs)
        yield [
            f"{name}, samples a second",
            *figures,
            str(ratio),
            "20 or more",
            verdict(ratio.value >= 20),
        ]


def at_most(name: str, ours: Sequence[float], theirs: Sequence[float], share: float) -> list[str]:
    figures, ratio = (
        (f"{statistics.median(each):,.1f}" for each in (ours, theirs)),
        Ratio.of(ours, theirs),
    )
    return [name, *figures, str(ratio), f"{share:.2g} or less", verdict(ratio.value <= share)]


def against_torch(workload: str, ours: int | str, theirs: int) -> list[list[Result]]:
    """Both give torch's tensors, so that both processes have imported it."""
    trials = {
        "feedline": Trial(workload, "feedline", {"num_workers": ours, "framework": "torch"}, BRIEF),
        "torch": Trial(workload, "torch", {"num_workers": theirs}, BRIEF),
    }
    return list(interleave(trials, RUNS).values())


def with_workers() -> Iterator[list[str]]:
    cpu = [[run.trainer_cpu * 1e3 for run in runs] for runs in against_torch("large", "auto", 2)]
    yield at_most("Training process's CPU on large (torch: 2 workers), ms a batch", *cpu, 0.2)
    for workload in ("jpeg", "text"):
        first = [[run.first_batch * 1e3 for run in runs] for runs in against_torch(workload, 2, 2)]
        yield at_most(f"First batch of {workload} with 2 workers, ms", *first, 1)
        memory = [[run.memory / 1e6 for run in runs] for runs in against_torch(workload, 8, 8)]
        yield at_most(f"Memory (PSS) on {workload} with 8 workers, MB", *memory, 1)


def import_time(statement: str) -> list[str]:
    program = (
        "from time import perf_counter as now; start = now(); import numpy; middle = now(); "
        f"{statement}; print(now() - middle, middle - start)"
    )
    command = [sys.executable, "-c", program]
    runs = [subprocess.check_output(command, cwd=ROOT).split() for _ in range(9)]
    ours, numpys = ([float(each) * 1e3 for each in run] for run in zip(*runs, strict=True))
    return at_most(f"`{statement}` after NumPy, against NumPy's own, ms", ours, numpys, 1 / 3)


def main() -> None:
    rows = [*in_memory(), *with_workers(), import_time("from feedline import DataLoader")]
    print(f"Median of {RUNS}, or of {3 * RUNS} for rates; {machine()}.\n")
    print(table(["Measure", "feedline", "Peer", "Ratio", "Target", "Verdict"], rows))


if __name__ == "__main__":
    main()
