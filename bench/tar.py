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
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.race import rounded, table
from bench.ratios import Ratio
from bench.search import cores, machine
from bench.shards import BATCH, SAMPLES, Batch, Contender, ours, race, resized, shards, webdataset

TARGETS = {
    ("undecoded", "webdataset"): 10,
    ("undecoded", "DALI"): 1,
    ("decoded", "webdataset"): 1.2,
}


def _resize(sample: dict[str, Any]) -> dict[str, Any]:
    return {**sample, "jpg": resized(sample["jpg"])}


@contextmanager
def dali(**options: Any) -> Iterator[Iterator[Batch]]:
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(BATCH, num_threads=cores(), device_id=None)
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
        expected = digest(partial(webdataset, shards(), 0))
        for name, contender in {
            "DALI": partial(dali, random_shuffle=False),
            "feedline": partial(ours, shards(), decode=False),
            "feedline with DALI's indexes": partial(ours, shards(), decode=False, index=folder),
        }.items():
            if digest(contender) != expected:
                sys.exit(f"{name} gives other samples than webdataset")
    print(f"All read the same {len(expected):,} samples, and the indexes match.", file=sys.stderr)


def _view(member: Any) -> np.ndarray:
    is_bytes = isinstance(member, bytes | memoryview)
    return np.frombuffer(member, np.uint8) if is_bytes else np.asarray(member)


def _read_every_byte(images: Any) -> None:
    for image in images:
        _view(image).max()


def line_up(workload: str) -> dict[tuple[str, str], Contender]:
    """By name and setting."""
    decode = workload == "decoded"
    counts = sorted({cores(), cores() + 1} if decode else {0, cores(), cores() + 1})
    contenders: dict[tuple[str, str], Contender] = {
        ("webdataset", f"{count} workers"): partial(webdataset, shards(), count, decode)
        for count in counts
    }
    if decode:
        contenders["feedline", "auto"] = partial(
            ours, shards(), decode={"jpg": "pil"}, transform=_resize
        )
    else:
        contenders["DALI", "mapped"] = dali
        contenders["DALI", "read"] = partial(dali, dont_use_mmap=True)
        contenders["feedline", "auto"] = partial(ours, shards(), decode=False)
    return contenders


# Views cost nothing until they are looked at, so "touched" has the loop read every byte.
WORKLOADS = {"undecoded": (1.2, len), "touched": (0.9, _read_every_byte), "decoded": (4.5, len)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each trial's length")
    parser.add_argument("--no-check", action="store_true", help="don't compare the samples")
    options = parser.parse_args()
    if not options.no_check:
        check_samples()
    results = {}
    for workload in options.workloads:
        seconds, use = WORKLOADS[workload]
        results[workload] = race(line_up(workload), options.rounds, seconds * options.scale, use)
    rows = []
    for workload, best in results.items():
        for name, (rates, setting) in best.items():
            ratio, target = Ratio.of(best["feedline"][0], rates), TARGETS.get((workload, name))
            judged = ratio.at_least(target) if target else [str(ratio) * (name != "feedline"), ""]
            rows.append(
                [workload, f"{name}, {setting}", rounded(statistics.median(rates)), *judged]
            )
    print(table(["Workload", "Reader", "Samples/s", "feedline's ratio", "Target"], rows))
    size = sum(shard.stat().st_size for shard in shards())
    print(f"\n{machine()}; {size / 1e9:.2f} GB in {len(shards())} shards.")


if __name__ == "__main__":
    main()
