"""``feedline index``: write the index files of tar shards, in DALI's format."""

from __future__ import annotations

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from tqdm import tqdm

from feedline._cli.errors import CommandError
from feedline._system.machine import cpu_budget
from feedline.datasets._storage import File, find
from feedline.datasets._storage.descriptors import is_shortage
from feedline.datasets._storage.index_cache import write_whole
from feedline.datasets._tar import catalogue, dali, index


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    summary = "write an index, which DALI also reads, for each tar shard"
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "index", help=summary, description=f"W{summary[1:]}."
    )
    add = parser.add_argument
    add("shards", nargs="+", metavar="SHARDS", help="files, folders, globs, brace ranges or URLs")
    add("--out", type=Path, metavar="FOLDER", help="where to write (default: beside each shard)")
    add("--jobs", type=int, metavar="N", help="shards to scan at once (default: one per core)")
    add("--storage-options", metavar="JSON", help="for the file system that serves the URLs")
    return parser


def run(options: argparse.Namespace) -> None:
    if options.jobs is not None and options.jobs < 1:
        raise CommandError(f"--jobs must be at least 1, got {options.jobs}")
    targets = _targets(options)
    jobs = min(options.jobs or max(1, int(cpu_budget())), len(targets))
    samples, hidden, failures = 0, 0, []
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        tasks = [pool.submit(_write, shard, path) for path, shard in targets.items()]
        for task in tqdm(as_completed(tasks), total=len(tasks), unit="shard", disable=None):
            try:
                listed, left_out = task.result()
                samples, hidden = samples + listed, hidden + left_out
            except (OSError, ImportError) as error:
                failures.append(str(error))
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"Indexed {samples:,} samples in {len(targets) - len(failures):,} shards.")
    if hidden:
        print(f"Left out {hidden:,} members in hidden folders.")
    if failures:
        heading = f"{len(failures)} of {len(targets)} shards got no index:"
        raise CommandError("\n  ".join([heading, *sorted(failures)]))


def _targets(options: argparse.Namespace) -> dict[Path, File]:
    """Each index file to write, and its shard."""
    try:
        storage_options = json.loads(options.storage_options or "null")
    except ValueError as error:
        raise CommandError(f"--storage-options is not JSON: {error}") from None
    try:
        shards = find(options.shards, catalogue.SUFFIXES, storage_options, "SHARDS")
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise CommandError(str(error)) from None
    targets: dict[Path, File] = {}
    for shard in shards:
        if shard.remote and (options.out is None or ".." in Path(shard.relative).parts):
            raise CommandError(f"{shard.name} is not on a disk, so give a folder with --out")
        place = shard.name if options.out is None else str(options.out / shard.relative.lstrip("/"))
        path = Path(dali.stem(place) + ".idx")
        if path == Path(shard.name):
            raise CommandError(f"{shard.name} is named like an index, not like a shard")
        if targets.setdefault(path, shard).name != shard.name:
            raise CommandError(f"{targets[path].name} and {shard.name} would both write {path}")
    return targets


def _write(shard: File, path: Path) -> tuple[int, int]:
    """The numbers of samples listed, and of members left out for being in hidden folders."""
    found = index.visible(index.scan(shard))
    data = dali.dumps(found.samples, shard.name)
    try:
        write_whole(path, data)
    except OSError as error:
        if is_shortage(error):
            raise
        raise OSError(f"can't write {path} ({error.strerror}); try --out") from None
    return len(found.samples.counts), found.hidden
