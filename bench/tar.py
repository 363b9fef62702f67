"""Race TarDataset against webdataset and DALI's CPU reader: `python -m bench.tar`.

All three shuffle batches of 64 from the same shards, in the page cache. First their samples, and
DALI's indexes and ours, are compared.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline
from bench.race import rounded, table
from bench.shards import (
    BATCH,
    SAMPLES,
    Batch,
    cache_pages,
    forever,
    rate,
    resized,
    shards,
    webdataset_loader,
)
from feedline._machine import cpu_budget
from feedline.datasets import TarDataset

Contender = Callable[[], AbstractContextManager[Iterator[Batch]]]

TARGETS = [
    ("undecoded", "webdataset", 10),
    ("undecoded", "DALI", 1),
    ("decoded", "webdataset", 1.2),
]


def _resize(sample: dict[str, Any]) -> dict[str, Any]:
    return {**sample, "jpg": resized(sample["jpg"])}


@contextmanager
def ours(**options: Any) -> Iterator[Iterator[Batch]]:
    dataset = TarDataset(shards(), ["jpg", "cls"], **options)
    with feedline.DataLoader(dataset, BATCH, shuffle=True, persistent_workers=True) as loader:
        yield forever(lambda: ((batch["jpg"], batch["cls"]) for batch in loader))


@contextmanager
def webdataset(workers: int, decode: bool = False) -> Iterator[Iterator[Batch]]:
    loader = webdataset_loader(list(map(str, shards())), workers, decode)
    yield forever(lambda: loader)


@contextmanager
def dali(**options: Any) -> Iterator[Iterator[Batch]]:
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(BATCH, num_threads=int(cpu_budget()), device_id=None)
    with pipeline:
        members = fn.readers.webdataset(
            paths=list(map(str, shards())),
            index_paths=[str(shard.with_suffix(".idx")) for shard in shards()],
            ext=["jpg", "cls"],
            **{"random_shuffle": True, **options},
        )
        pipeline.set_outputs(*members)
    pipeline.build()
    yield iter(pipeline.run, None)


def check_samples() -> None:
    """Every byte of an epoch, from each reader. DALI reads by our indexes, and we by DALI's."""

    def digest(contender: Contender) -> list[tuple[int, int]]:
        with contender() as batches:
            return sorted(
                (int(_view(label).tobytes()), zlib.crc32(_view(image)))
                for _ in range(SAMPLES // BATCH)
                for image, label in zip(*next(batches), strict=True)
            )

    with tempfile.TemporaryDirectory() as folder:
        for shard in shards():
            theirs = Path(folder, shard.stem + ".idx")
            command = [Path(sys.executable).with_name("wds2idx"), shard, theirs]
            subprocess.run(command, check=True, capture_output=True)
            if theirs.read_bytes() != shard.with_suffix(".idx").read_bytes():
                sys.exit(f"DALI's index of {shard} is not the one that `feedline index` wrote")
        expected = digest(partial(webdataset, 0))
        for name, contender in {
            "DALI": partial(dali, random_shuffle=False),
            "feedline": partial(ours, decode=False),
            "feedline with DALI's indexes": partial(ours, decode=False, index=folder),
        }.items():
            if digest(contender) != expected:
                sys.exit(f"{name} gives other samples than webdataset")
    print(f"All three read the same {len(expected):,} samples, and the indexes are identical.")


def _view(member: Any) -> np.ndarray:
    is_bytes = isinstance(member, bytes | memoryview)
    return np.frombuffer(member, np.uint8) if is_bytes else np.asarray(member)


def _read_every_byte(images: Any) -> None:
    for image in images:
        _view(image).max()


def line_up(workload: str) -> dict[tuple[str, str], Contender]:
    """By name and setting."""
    cores, decode = int(cpu_budget()), workload == "decoded"
    counts = sorted({cores, cores + 1} if decode else {0, cores // 2, cores})
    contenders: dict[tuple[str, str], Contender] = {
        ("webdataset", f"{count} workers"): partial(webdataset, count, decode) for count in counts
    }
    if decode:
        contenders["feedline", ""] = partial(ours, decode={"jpg": "pil"}, transform=_resize)
    else:
        contenders["DALI", "mapped"] = dali
        contenders["DALI", "read"] = partial(dali, dont_use_mmap=True)
        contenders["feedline", ""] = partial(ours, decode=False)
    return contenders


# Views cost nothing until they are looked at, so "touched" has the loop read every byte.
WORKLOADS = {"undecoded": (1.5, len), "touched": (1.5, _read_every_byte), "decoded": (6, len)}


def race(workload: str, rounds: int, scale: float) -> dict[str, tuple[float, str]]:
    """Each contender's median rate at its best setting."""
    seconds, use = WORKLOADS[workload]
    rates: dict[tuple[str, str], list[float]] = {}
    for _ in range(rounds):
        for key, contender in line_up(workload).items():
            cache_pages()
            with contender() as batches:
                next(batches)
                rate(batches, seconds * scale / 3, use)
                rates.setdefault(key, []).append(rate(batches, seconds * scale, use))
            del batches  # which ends torch's workers
    best: dict[str, tuple[float, str]] = {}
    for (name, setting), figures in rates.items():
        best[name] = max(best.get(name, (0, "")), (statistics.median(figures), setting))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each trial's length")
    parser.add_argument("--no-check", action="store_true", help="don't compare the samples")
    options = parser.parse_args()
    print(
        f"{sum(shard.stat().st_size for shard in shards()) / 1e9:.2f} GB in {len(shards())} shards"
    )
    if not options.no_check:
        check_samples()
    results = {name: race(name, options.rounds, options.scale) for name in options.workloads}
    rows = [
        [workload, name, setting, rounded(figure)]
        for workload, best in results.items()
        for name, (figure, setting) in best.items()
    ]
    print(table(["Workload", "Reader", "Best setting", "Samples/s"], rows), end="\n\n")
    for workload, peer, target in TARGETS:
        if workload in results:
            ratio = results[workload]["feedline"][0] / results[workload][peer][0]
            verdict = "met" if ratio >= target else "missed"
            print(f"{workload}: {ratio:.2f} times {peer}, against a target of {target}: {verdict}")


if __name__ == "__main__":
    main()
