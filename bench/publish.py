"""Rerun benchmarks and put their tables in the docs: `python -m bench.publish [NAME ...]`.

docs/benchmarks.md asks for one with a line `<!-- bench.NAME ARGUMENTS -->`. What that command
prints replaces all up to the next `<!-- end -->`.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from collections.abc import Callable

from bench import chart
from bench.trial import ROOT

PAGE = ROOT / "docs/benchmarks.md"
SPOT = re.compile(r"^(<!-- (bench\.(\w+).*?) -->\n)(?s:.*?)^(<!-- end -->)", re.MULTILINE)


def fill(page: str, names: set[str], run: Callable[[str], str]) -> str:
    def replace(spot: re.Match[str]) -> str:
        return f"{spot[1]}{run(spot[2]).strip()}\n{spot[4]}" if spot[3] in names else spot[0]

    return SPOT.sub(replace, page)


def output_of(command: str) -> str:
    print(f"python -m {command}", file=sys.stderr)
    arguments = [sys.executable, "-m", *command.split()]
    return subprocess.check_output(arguments, cwd=ROOT, text=True)


def main() -> None:
    known = {spot[3] for spot in SPOT.finditer(PAGE.read_text())}
    parser = argparse.ArgumentParser(description="Rerun benchmarks and update the docs.")
    parser.add_argument("names", nargs="*", help=f"{', '.join(sorted(known))} (default: all)")
    names = set(parser.parse_args().names) or known
    if names - known:
        parser.error(f"the page doesn't show {', '.join(sorted(names - known))}")
    for name in sorted(names):  # Saving after each one keeps it, even if a later one fails.
        PAGE.write_text(fill(PAGE.read_text(), {name}, output_of))
    chart.draw()


if __name__ == "__main__":
    main()
