"""Measure CachedDataset on the ImageNet recipe of `bench.images`: `python -m bench.cache`.

The decoded images are cached, and each epoch crops them anew. The rate is that of the epochs after
the first, against peers that decode every time. The memory is what the cache adds on 8 workers.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import feedline
from bench import corpus
from bench.consumer import memory
from bench.images import BATCH, CROP, SMALL, Batches, Case, Photos, race
from bench.race import rounded, table
from bench.ratios import Ratio, verdict
from bench.search import machine
from feedline.datasets import CachedDataset, ImageFolder, MappedDataset

TIMES_THE_BEST_PEER = 5
WORKERS, MOST_COPIES = 8, 1.05


def _crop(sample: tuple[Any, int]) -> tuple[Any, int]:
    return CROP(sample[0]), sample[1]


def _loader(decoded: Any, **options: Any) -> feedline.DataLoader:
    dataset = MappedDataset(decoded, _crop)
    return feedline.DataLoader(dataset, BATCH, shuffle=True, **options)


def _run_epoch(loader: feedline.DataLoader) -> None:
    for _ in loader:
        pass


@contextmanager
def from_cache(decoded: CachedDataset, _: Photos) -> Iterator[Batches]:
    with _loader(decoded) as loader:
        yield (images for _ in itertools.count() for images, _ in loader)
        if loader.report().to_dict()["caches"][0]["misses"] > len(decoded):
            raise RuntimeError("The images didn't all fit in the cache")


def rates(on_disk: bool, rounds: int, seconds: float) -> str:
    images = ImageFolder(SMALL.root / "files")
    with tempfile.TemporaryDirectory(dir=corpus.DATA) as folder:
        decoded = CachedDataset(images, path=folder if on_disk else None)
        with _loader(decoded) as loader:
            _run_epoch(loader)
        if on_disk:
            os.sync()  # Otherwise the disk would be written while the loaders are timed.
        peers = dict.fromkeys(["DALI", "TurboLoader"], TIMES_THE_BEST_PEER)
        best = race(Case(SMALL, partial(from_cache, decoded), peers), rounds, seconds)
    rows = []
    for name, (runs, setting) in best.items():
        judged = Ratio.of(best["feedline"][0], runs).at_least(TIMES_THE_BEST_PEER)
        if name == "feedline":
            setting, judged = f"cached {'on disk' if on_disk else 'in memory'}", ["", ""]
        rows.append([f"{name}, {setting}", rounded(statistics.median(runs)), *judged])
    return table(["Loader", "Images/s", "feedline's ratio", "Target"], rows)


def _memory_after_two_epochs(decoded: Any) -> int:
    """The processes' PSS, which leaves out memory files that aren't mapped, plus the caches'."""
    options = {"num_workers": WORKERS, "worker_mode": "process", "prefetch_factor": 2}
    with _loader(decoded, persistent_workers=True, **options) as loader:
        _run_epoch(loader)
        _run_epoch(loader)
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        files = {}
        for process in processes:
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    if os.readlink(link).startswith("/memfd:feedline-cache"):
                        files[link.stat().st_ino] = 512 * link.stat().st_blocks
        return memory(processes) + sum(files.values())


def copies() -> str:
    images = ImageFolder(SMALL.root / "files")
    pixels = 3 * SMALL.width * SMALL.height * len(images)
    uncached = _memory_after_two_epochs(images)
    with_cache = _memory_after_two_epochs(CachedDataset(images))
    ratio = (with_cache - uncached) / pixels
    sizes = [rounded(size / 1e6) for size in (pixels, uncached, with_cache)]
    return table(
        ["Decoded images, MB", f"{WORKERS} workers, MB", "With the cache, MB", "Copies", "Target"],
        [[*sizes, f"{ratio:.2f}", f"at most {MOST_COPIES}: {verdict(ratio <= MOST_COPIES)}"]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--measure", nargs="+", choices=["rate", "memory"])
    parser.add_argument("--disk", action="store_true", help="time a cache under path= instead")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the length of each trial")
    options = parser.parse_args()
    wanted = options.measure or ["rate", "memory"]
    # The memory comes first, since the peers leave some of theirs behind.
    if "memory" in wanted:
        print(copies(), end="\n\n")
    if "rate" in wanted:
        print(rates(options.disk, options.rounds, options.seconds), end="\n\n")
    print(f"Rates are the median of {options.rounds} runs; {machine()}.")


if __name__ == "__main__":
    main()
