"""The ``feedline`` command. Each subcommand is a module with `add_parser` and `run`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from feedline._cli import index, tune
from feedline._cli.errors import CommandError

SUBCOMMANDS = (tune, index)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="feedline",
        description="Choose a number of workers for a dataset, or index tar shards.",
        epilog="Run `feedline COMMAND --help` to see a command's options.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for subcommand in SUBCOMMANDS:
        subcommand.add_parser(subparsers).set_defaults(run=subcommand.run)
    if not (arguments := sys.argv[1:] if arguments is None else arguments):
        parser.print_help(sys.stderr)
        return 2
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except CommandError as error:
        print(f"feedline {options.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
