"""Shuffled Parquet against a bare scan and Hugging Face datasets: `python -m bench.tables`.

Every run is a fresh process. Memory has runs of its own, since watching it takes time.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

import feedline
from bench.corpus import cached
from bench.race import rounded, table
from bench.ratios import Ratio, verdict
from bench.search import machine
from feedline.datasets import ParquetDataset

FILES, FILE_ROWS, GROUP_ROWS, BATCH = 10, 1_000_000, 100_000, 1024
SCAN_SHARE, TIMES_HUGGING_FACE, MEMORY_GROWTH = 0.5, 100, 1.1
HUGGING_FACE_SECONDS = 4.0


def corpus() -> Path:
    """13 scalar columns and a list of 16 integers, written with pyarrow's default encodings."""

    def write(folder: Path) -> None:
        rng, rows = np.random.default_rng(0), FILE_ROWS
        for part in range(FILES):
            items = rng.integers(0, 50_000, rows * 16, np.int32)
            columns = {
                "id": np.arange(part * rows, (part + 1) * rows),
                **{f"f{n}": rng.standard_normal(rows, np.float32) for n in range(8)},
                **{f"c{n}": rng.integers(0, 10 ** (n + 1), rows) for n in range(4)},
                "items": pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * 16, items),
            }
            pq.write_table(pa.table(columns), folder / f"{part}.parquet", GROUP_ROWS)

    return cached("parquet", write)


def tenfold() -> Path:
    """Each file under ten names, which takes no more disk."""

    def link(folder: Path) -> None:
        for file in corpus().iterdir():
            for copy in range(10):
                os.link(file, folder / f"{copy}-{file.name}")

    return cached("parquet-tenfold", link)


def scan(folder: Path) -> float:
    """On all cores, in file order, converting nothing."""
    dataset = ds.dataset(folder)
    dataset.head(1)
    start = time.perf_counter()
    rows = sum(len(batch) for batch in dataset.to_batches())
    return rows / (time.perf_counter() - start)


def ours(folder: Path, **options: Any) -> float:
    """A whole first epoch, starting the workers included."""
    dataset, ids = ParquetDataset(folder), 0
    with feedline.DataLoader(dataset, BATCH, shuffle=True, **options) as loader:
        start = time.perf_counter()
        for batch in loader:
            ids += int(batch["id"].sum())
        seconds = time.perf_counter() - start
    distinct = FILES * FILE_ROWS
    if ids != len(dataset) * (distinct - 1) // 2:
        raise AssertionError("rows were lost or repeated")
    return len(dataset) / seconds


def hugging_face(folder: Path, streaming: bool) -> float:
    """Shuffled NumPy batches, from a torch worker on each core. Building its cache isn't timed."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import datasets
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    datasets.disable_progress_bars()
    files = sorted(map(str, folder.iterdir()))
    options = {"batch_size": None, "num_workers": len(os.sched_getaffinity(0))}
    if streaming:
        stream = datasets.IterableDataset.from_parquet(files).shuffle(seed=0, buffer_size=10_000)
        loader = DataLoader(stream.with_format("numpy").batch(BATCH), **options)
    else:
        cache = str(folder.with_name("hugging-face"))
        rows = datasets.Dataset.from_parquet(files, cache_dir=cache).with_format("numpy")
        loader = DataLoader(rows, sampler=BatchSampler(RandomSampler(rows), BATCH, True), **options)
    batches, count = iter(loader), 0
    for _ in range(8):
        next(batches)
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < HUGGING_FACE_SECONDS:
        count += len(next(batches)["id"])
    return count / seconds


RUNS: dict[str, Callable[[], float]] = {
    "pyarrow": lambda: scan(corpus()),
    "feedline": lambda: ours(corpus()),
    "feedline-2": lambda: ours(corpus(), num_workers=2),
    "feedline-2-tenfold": lambda: ours(tenfold(), num_workers=2),
    "datasets": lambda: hugging_face(corpus(), streaming=False),
    "datasets-streaming": lambda: hugging_face(corpus(), streaming=True),
}


def command(name: str) -> list[str]:
    return [sys.executable, "-m", "bench.tables", "--one", name]


def rate(name: str) -> float:
    return float(subprocess.run(command(name), check=True, stdout=subprocess.PIPE).stdout)


def peak_megabytes(name: str) -> float:
    """Of the trainer and its workers together, counting shared pages once."""
    run, peak = psutil.Popen(command(name), stdout=subprocess.DEVNULL), 0
    while run.poll() is None:
        with suppress(psutil.Error):
            family = [run, *run.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in family))
        time.sleep(0.05)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, command(name))
    return peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description="Shuffled Parquet against its peers.")
    parser.add_argument("--runs", type=int, default=5, help="of pyarrow and feedline, in turns")
    parser.add_argument("--one", choices=RUNS, help="one run in this process, for a profiler")
    options = parser.parse_args()
    if options.one:
        print(RUNS[options.one]())
        return

    tenfold()
    quick = ("pyarrow", "feedline", "feedline-2")
    turns = [{name: rate(name) for name in quick} for _ in range(options.runs)]
    rates = {name: statistics.median(turn[name] for turn in turns) for name in quick}
    peers = {name: rate(name) for name in ("datasets", "datasets-streaming")}  # They are slow.
    small, large = peak_megabytes("feedline-2"), peak_megabytes("feedline-2-tenfold")
    print(table(["Reader", "Rows a second"], ([k, rounded(v)] for k, v in (rates | peers).items())))
    print(f"\nPeak memory: {small:,.0f} MB, and {large:,.0f} MB at ten times the rows.\n")

    ours, scans = ([turn[name] for turn in turns] for name in ("feedline", "pyarrow"))
    rows = [
        ["Share of the scan", *Ratio.of(ours, scans).at_least(SCAN_SHARE)],
        [
            "Times datasets",
            *Ratio.of(ours, [max(peers.values())] * len(ours)).at_least(TIMES_HUGGING_FACE),
        ],
        [
            "Growth of memory",
            f"{large / small:.2f}",
            f"at most {MEMORY_GROWTH}: {verdict(large <= MEMORY_GROWTH * small)}",
        ],
    ]
    print(table(["Ratio", "Measured", "Target"], rows))
    print(f"\n{machine()}.")


if __name__ == "__main__":
    main()
