"""Whole training runs on the CPU, against torch's loader: `python -m bench.training`."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from typing import Any, NamedTuple

import psutil

from bench.consumer import memory
from bench.contenders import CONTENDERS
from bench.race import table
from bench.ratios import Ratio, verdict
from bench.search import machine
from bench.trial import ROOT
from bench.workloads import Jpeg, Text

RUNS, MOST_GROWTH = 3, 1.1
SAMPLES = {"jpeg": 1024, "text": 12_800}
OURS: dict[str, Any] = {"framework": "torch"}


class Run(NamedTuple):
    seconds: float  # for the epoch, from building the loader
    memory: int  # PSS with the workers, half way through


def model_for(task: str) -> Any:
    from torch import nn

    if task == "text":
        return nn.Sequential(nn.EmbeddingBag(30_001, 32, sparse=True), nn.ReLU(), nn.Linear(32, 10))
    convolutions = nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()
    return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def train(task: str, samples: int, contender: str, options: dict[str, Any]) -> Run:
    import torch

    dataset, model = (Text if task == "text" else Jpeg)(samples), model_for(task)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    start, seen, used = time.perf_counter(), 0, 0
    for batch in CONTENDERS[contender](dataset, 32, **options):
        inputs, labels = (batch["input_ids"], batch["label"]) if task == "text" else batch
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels % 10).backward()
        optimiser.step()
        if (seen := seen + len(labels)) == samples // 2:
            used = memory([psutil.Process(), *psutil.Process().children(recursive=True)])
    assert seen == samples
    return Run(time.perf_counter() - start, used)


def run(task: str, samples: int, contender: str, **options: Any) -> Run:
    """`train`, in a fresh process."""
    command = [
        sys.executable,
        "-m",
        "bench.training",
        json.dumps([task, samples, contender, options]),
    ]
    return Run(*json.loads(subprocess.check_output(command, cwd=ROOT)))


def compare(task: str) -> tuple[list[str], list[str]]:
    """A row for each of the two tables."""
    samples = SAMPLES[task]
    best = min((1, 2, 4), key=lambda count: run(task, samples, "torch", num_workers=count).seconds)
    line_up = [("torch", {}), ("torch", {"num_workers": best}), ("feedline", OURS)]
    rounds = [
        [run(task, samples, name, **options) for name, options in line_up] for _ in range(RUNS)
    ]
    default, tuned, ours = (
        Run(*map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)
    )
    longer = run(task, 10 * samples, "feedline", **OURS)
    torch_best = int(tuned.seconds < default.seconds)
    speed_up = Ratio.of(*([runs[column].seconds for runs in rounds] for column in (torch_best, 2)))
    times = [f"{default.seconds:.2f}", f"{tuned.seconds:.2f} ({best})", f"{ours.seconds:.2f}"]
    each = f"{ours.seconds / samples * 1e3:.3f}, {longer.seconds / samples * 1e2:.3f}"
    flat = max(longer.seconds / (10 * ours.seconds), longer.memory / ours.memory) <= MOST_GROWTH
    return (
        [task, f"{samples:,}", *times, str(speed_up)],
        [task, each, f"{ours.memory / 1e6:.0f}, {longer.memory / 1e6:.0f}", verdict(flat)],
    )


def main() -> None:
    times, growth = zip(*map(compare, SAMPLES), strict=True)
    print(f"Seconds for an epoch, median of {RUNS}; {machine()}.\n")
    header = ["torch's default", "torch's best with workers", "feedline", "feedline's ratio"]
    print(table(["Task", "Samples", *header], times))
    print("\nfeedline on that dataset, and once on ten times as many samples:\n")
    print(table(["Task", "ms a sample", "Memory (PSS), MB", "Grows by under a tenth"], growth))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(train(*json.loads(sys.argv[1]))))
    else:
        main()
