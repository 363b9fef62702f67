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
    summary = "time worker counts on a subset of a dataset, and choose one"
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "tune", help=summary, description=f"{summary.capitalize()}."
    )
    whole, seconds = _at_least(int, 1), _at_least(float, 0)

    def option(name: str, kind: Any, default: Any, metavar: str, text: str) -> None:
        shown = "" if default is None else f" (default: {default:g})"
        parser.add_argument(name, type=kind, default=default, metavar=metavar, help=text + shown)

    parser.add_argument(
        "dataset",
        nargs="+",
        help=f"{target.FORMS}. NAME is a dataset, or a function or class that makes one. Data may "
        "also be given as files, globs, brace ranges or URLs",
    )
    option("--batch-size", whole, 32, "N", "samples in a batch")
    option("--step-time", seconds, 0, "SECONDS", "the training step's time per batch")
    option("--tuning-steps", whole, DEFAULT_STEPS, "N", "the most batches in one timing")
    option("--time-budget", _at_least(float, 0.1), DEFAULT_BUDGET, "SECONDS", "for all the timings")
    option("--max-workers", whole, None, "N", "the most workers to try")
    option("--lanes", whole, None, "N", "the lanes that a stream splits itself into")
    option("--collate", str, None, "FILE.py:NAME", "the collate_fn to use")
    option("--image-size", whole, 224, "PIXELS", "the square that images are cut to")
    option("--seq-len", whole, 1024, "N", "the tokens in a window of token files")
    option("--dtype", str, None, "TYPE", "the type of the tokens in bare files, such as uint16")
    option("--plot", Path, None, "OUT.png", "draw throughput and memory against workers")
    parser.add_argument("--worker-mode", choices=("auto", "process", "thread"), default="auto")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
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
            raise CommandError("--lanes is for streams, and this dataset is read by index")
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
