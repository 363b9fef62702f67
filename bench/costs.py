"""What feedline costs beside torch's loader, apart from the race: `python -m bench.costs`."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from bench.race import rounded, table
from bench.search import machine
from bench.targets import EQUAL, verdict
from bench.trial import ROOT, Trial, interleave, medians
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
        "`ArrayDataset`": Trial("bench.costs:ARRAYS", "feedline", {}, BRIEF),
        "`TensorDataset` through the facade": Trial(tensors, "bench.costs:facade", {}, BRIEF),
    }
    results = medians(interleave(trials, 3 * RUNS))
    theirs = results.pop("torch").rate
    for name, result in results.items():
        ratio, figures = result.rate / theirs, map(rounded, (result.rate, theirs))
        met = verdict(ratio >= 20 * (1 - EQUAL))
        yield [f"{name}, samples a second", *figures, f"{ratio:.1f}", "20 or more", met]


def at_most(name: str, ours: float, theirs: float, share: float) -> list[str]:
    met = verdict(ours <= share * theirs * (1 + EQUAL))
    return [
        name,
        f"{ours:,.1f}",
        f"{theirs:,.1f}",
        f"{ours / theirs:.2f}",
        f"{share:.2g} or less",
        met,
    ]


def against_torch(workload: str, ours: int | str, theirs: int) -> list[Any]:
    trials = {
        name: Trial(workload, name, {"num_workers": workers, "persistent_workers": True}, BRIEF)
        for name, workers in (("feedline", ours), ("torch", theirs))
    }
    return list(medians(interleave(trials, RUNS)).values())


def with_workers() -> Iterator[list[str]]:
    cpu = [result.trainer_cpu * 1e3 for result in against_torch("large", "auto", 2)]
    yield at_most("Trainer's CPU on large (torch: 2 workers), ms a batch", *cpu, 0.2)
    for workload in ("jpeg", "text"):
        first = [result.first_batch * 1e3 for result in against_torch(workload, 2, 2)]
        yield at_most(f"First batch of {workload} with 2 workers, ms", *first, 1)
        memory = [result.memory / 1e6 for result in against_torch(workload, 8, 8)]
        yield at_most(f"Memory (PSS) on {workload} with 8 workers, MB", *memory, 1)


def import_time(statement: str) -> list[str]:
    program = (
        "from time import perf_counter as now; start = now(); import numpy; middle = now(); "
        f"{statement}; print(now() - middle, middle - start)"
    )
    command = [sys.executable, "-c", program]
    runs = [subprocess.check_output(command, cwd=ROOT).split() for _ in range(9)]
    ours, numpys = (statistics.median(map(float, run)) * 1e3 for run in zip(*runs, strict=True))
    return at_most(f"`{statement}` after NumPy, against NumPy's own, ms", ours, numpys, 1 / 3)


def main() -> None:
    rows = [*in_memory(), *with_workers(), import_time("import feedline")]
    # The package loads its parts on first use, so show that cost too.
    rows.append([*import_time("from feedline import DataLoader")[:-2], "none", ""])
    print(f"Median of {RUNS}, or of {3 * RUNS} for rates; {machine()}.\n")
    print(table(["Measure", "feedline", "Peer", "Ratio", "Target", "Verdict"], rows))


if __name__ == "__main__":
    main()
