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
from feedline._system.units import count
from feedline.datasets._storage import File, find
from feedline.datasets._storage.descriptors import is_shortage
from feedline.datasets._storage.index_cache import write_whole
from feedline.datasets._tar import catalogue, dali, index


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "index",
        help="Write an index file for each tar shard.",
        description="Write an index file for each tar shard. If you pass these files to TarDataset "
        "as index=, it needn't scan the shards. NVIDIA's DALI can read them too.",
        epilog='Example: feedline index "train-{000..127}.tar" --out indexes',
    )
    add = parser.add_argument
    add(
        "shards",
        nargs="+",
        metavar="SHARDS",
        help="Name the shards as files, folders, globs, brace ranges or URLs.",
    )
    add(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="Write the index files into this folder. By default, each goes beside its shard.",
    )
    add(
        "--jobs",
        type=int,
        metavar="N",
        help="Scan this many shards at once. The default is one for each core.",
    )
    add(
        "--storage-options",
        metavar="JSON",
        help="""Pass these options to fsspec when it opens a URL, as in '{"anon": true}'.""",
    )
    return parser


def run(options: argparse.Namespace) -> None:
    if options.jobs is not None and options.jobs < 1:
        raise CommandError(f"--jobs must be at least 1, but it is {options.jobs}.")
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
    print(f"Indexed {count(samples, 'sample')} in {count(len(targets) - len(failures), 'shard')}.")
    if hidden:
        print(f"Left out {count(hidden, 'file')} that the shards hold in hidden folders.")
    if failures:
        heading = f"{len(failures)} of {count(len(targets), 'shard')} could not be indexed:"
        raise CommandError("\n  ".join([heading, *sorted(failures)]))


def _targets(options: argparse.Namespace) -> dict[Path, File]:
    """Each index file to write, and its shard."""
    try:
        storage_options = json.loads(options.storage_options or "null")
    except ValueError as error:
        raise CommandError(f"--storage-options is not valid JSON: {error}") from None
    try:
        shards = find(options.shards, catalogue.SUFFIXES, storage_options, "SHARDS")
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise CommandError(str(error)) from None
    targets: dict[Path, File] = {}
    for shard in shards:
        if shard.remote and (options.out is None or ".." in Path(shard.relative).parts):
            raise CommandError(
                f"{shard.name} is not on a local disk. Name a folder for its index with --out."
            )
        place = shard.name if options.out is None else str(options.out / shard.relative.lstrip("/"))
        path = Path(dali.stem(place) + ".idx")
        if path == Path(shard.name):
            raise CommandError(
                f"{shard.name} is named like an index file, so its own index would overwrite it."
            )
        if targets.setdefault(path, shard).name != shard.name:
            raise CommandError(
                f"{targets[path].name} and {shard.name} would both have their index at {path}. "
                "Index them separately, with a different --out for each."
            )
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
        raise OSError(
            f"Cannot write {path} ({error.strerror}). Name another folder with --out."
        ) from None
    return len(found.samples.counts), found.hidden
