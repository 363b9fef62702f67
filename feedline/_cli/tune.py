"""``feedline tune``: time worker counts from the shell."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from feedline._api.tune import DEFAULT_BUDGET, NothingToTime, tune
from feedline._cli import files, plot, target
from feedline._cli.errors import CommandError
from feedline._tune.config import DEFAULT_STEPS
from feedline.datasets._base import is_stream


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "tune",
        help="Choose a number of workers for a dataset.",
        description="Time several numbers of workers on a part of a dataset, and choose one. "
        "No model is needed. Give --step-time to find the fewest workers that keep up with your "
        "training step.",
        epilog="Example: feedline tune train.py:dataset --batch-size 64 --step-time 0.08",
    )
    whole, seconds = _at_least(int, 1), _at_least(float, 0)

    def option(name: str, kind: Any, default: Any, metavar: str, text: str) -> None:
        shown = "" if default is None else f" The default is {default:g}."
        parser.add_argument(name, type=kind, default=default, metavar=metavar, help=text + shown)

    parser.add_argument(
        "dataset",
        nargs="+",
        metavar="DATASET",
        help="Name a dataset in your code as FILE.py:NAME or module:NAME. NAME may also be a "
        f"function or class that makes a dataset. You can instead name {files.KINDS}, as files, "
        "folders, globs, brace ranges or URLs.",
    )
    budget = _at_least(float, 0.1)
    option("--batch-size", whole, 32, "N", "Put this many samples in a batch.")
    option("--step-time", seconds, 0, "SECONDS", "Assume that a training step takes this long.")
    option("--tuning-steps", whole, DEFAULT_STEPS, "N", "Load at most N batches in each timing.")
    option("--time-budget", budget, DEFAULT_BUDGET, "SECONDS", "Spend about this long in all.")
    option("--max-workers", whole, None, "N", "Try at most this many workers.")
    option("--lanes", whole, None, "N", "Read N copies of an iterable dataset that divides itself.")
    option("--collate", str, None, "FILE.py:NAME", "Use this function as the collate_fn.")
    option("--image-size", whole, 224, "PIXELS", "Crop and scale image files to this square size.")
    option("--seq-len", whole, 1024, "N", "Cut token files into samples of this many tokens.")
    option("--dtype", str, None, "TYPE", "Read the files as tokens of this type, such as uint16.")
    option("--plot", Path, None, "OUT.png", "Plot the speed and the memory use in this file.")
    parser.add_argument(
        "--worker-mode",
        choices=("auto", "process", "thread"),
        default="auto",
        help="Use processes or threads as workers. By default, feedline chooses.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON instead of the table.")
    return parser


def run(options: argparse.Namespace) -> None:
    if options.plot:
        plot.check(options.plot)
    is_data = len(options.dataset) > 1 or target.names_data(options.dataset[0])
    # A bad data file gets one line, whereas an error in the user's code needs its traceback.
    mistakes = (OSError, ValueError) if is_data and not options.collate else (NothingToTime,)
    with _stdout_to_stderr():
        if is_data:
            dataset, collate = files.dataset(options.dataset, options)
        else:
            dataset, collate = target.dataset(options.dataset[0]), None
        if options.lanes and not is_stream(dataset):
            raise CommandError("--lanes is only for iterable datasets. This one is read by index.")
        if is_data:  # The user should see what the files were taken for.
            print(f"Timing {type(dataset).__name__}, of length {len(dataset):,}.")
        try:
            tuning = tune(
                dataset,
                options.batch_size,
                step_time=options.step_time,
                tuning_steps=options.tuning_steps,
                time_budget=options.time_budget,
                progress=sys.stderr.isatty(),
                max_workers=options.max_workers,
                lanes=options.lanes,
                collate_fn=target.function(options.collate) if options.collate else collate,
                worker_mode=options.worker_mode,
            )
        except mistakes as error:
            raise CommandError(str(error)) from None
    print(json.dumps(tuning.to_dict(), indent=2) if options.json else tuning)
    if options.plot:
        plot.save(tuning, options.plot)


def _at_least(kind: type[float], least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least:g} and finite, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names it when `kind` refuses the text
    return parse


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints, in workers too, out of the result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
