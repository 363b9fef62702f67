"""Rerun benchmarks and put their tables in the docs: `python -m bench.publish [NAME ...]`.

A page asks for one with a line `<!-- bench.NAME ARGUMENTS -->`. What that command prints replaces
all up to the next `<!-- end -->`.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from collections.abc import Callable

from bench.trial import ROOT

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
    pages = sorted((ROOT / "docs").glob("*.md"))
    known = {spot[3] for page in pages for spot in SPOT.finditer(page.read_text())}
    parser = argparse.ArgumentParser(description="Rerun benchmarks and update the docs.")
    parser.add_argument("names", nargs="*", help=f"{', '.join(sorted(known))} (default: all)")
    names = set(parser.parse_args().names) or known
    if names - known:
        parser.error(f"no page shows {', '.join(sorted(names - known))}")
    for page in pages:
        page.write_text(fill(page.read_text(), names, output_of))


if __name__ == "__main__":
    main()
