"""The large workload, delivered to a CUDA device: `python -m bench.gpu`.

Compares feedline's `device=` with a bare copy of one pinned batch, and with torch's loader on
`pin_memory=True` at its best worker count. `--device cpu` only checks that the script runs.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

import feedline
from bench.workloads import Large

BATCH = 64
WARM_UP = 3.0  # Seconds, for the tuner, the pinning and the allocators.


def bare_copy(dataset: Large, device: torch.device) -> Iterator[Any]:
    host = torch.from_numpy(dataset.images[:BATCH])
    host = host.pin_memory() if device.type == "cuda" else host
    target, labels = torch.empty_like(host, device=device), torch.arange(BATCH)
    for number in itertools.count():
        yield target.copy_(host, non_blocking=True), labels
        if number % 16 == 0:  # Or the host would queue minutes of copies.
            synchronize(device)


def ours(dataset: Large, device: torch.device) -> Iterator[Any]:
    options: dict[str, Any] = {"framework": "torch", "device": device, "persistent_workers": True}
    with feedline.DataLoader(dataset, BATCH, shuffle=True, **options) as loader:
        while True:
            yield from loader


def stock(dataset: Any, device: torch.device, workers: int) -> Iterator[Any]:
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = torch.utils.data.DataLoader(dataset, BATCH, True, pin_memory=True, **options)
    while True:
        for images, labels in loader:
            yield images.to(device, non_blocking=True), labels.to(device, non_blocking=True)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def bandwidth(batches: Any, dataset: Large, device: torch.device, seconds: float) -> float:
    """GB/s that arrived on the device."""
    for duration in (min(WARM_UP, seconds), seconds):
        start, nbytes = time.perf_counter(), 0
        while time.perf_counter() < start + duration:
            images, labels = next(batches)
            nbytes += images.nbytes
        synchronize(device)
        elapsed = time.perf_counter() - start
    expected = dataset.images[labels.cpu().numpy() % len(dataset.images)]
    if not torch.equal(images.cpu(), torch.from_numpy(expected)):
        raise RuntimeError("The last batch on the device differs from the dataset")
    batches.close()
    return nbytes / elapsed / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    dataset, device = Large(), arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")

    def measure(batches: Iterator[Any]) -> float:
        return bandwidth(batches, dataset, device, arguments.seconds)

    def try_stock(workers: int) -> float:
        return bandwidth(stock(dataset, device, workers), dataset, device, arguments.seconds / 2)

    counts = [n for n in (0, 2, 4, 8, 16, 32) if n <= len(os.sched_getaffinity(0))]
    best = max(counts, key=try_stock)
    runs = [
        [
            measure(bare_copy(dataset, device)),
            measure(stock(dataset, device, best)),
            measure(ours(dataset, device)),
        ]
        for _ in range(arguments.runs)
    ]
    copy, peer, own = map(statistics.median, zip(*runs, strict=True))
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU: a dry run")
    print(f"GB/s: bare copy {copy:.2f}, torch ({best} workers) {peer:.2f}, feedline {own:.2f}")
    print(f"{own / copy:.0%} of the bare copy (target 90%), {own / peer:.2f} x torch (target 2)")


if __name__ == "__main__":
    main()
