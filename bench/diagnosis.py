"""Check the report on loops whose bottleneck is known: `python -m bench.diagnosis [NAME ...]`."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator

from bench.ceiling import cores
from bench.loops import LOOPS
from bench.race import table
from bench.ratios import verdict
from bench.search import machine

STRETCH = 2  # The loops' own lengths are the least that the tests need.
HELPS = 1.1  # Following the advice has to make the loop at least this much faster.


@contextlib.contextmanager
def busy_machine() -> Iterator[None]:
    """Keep two other processes computing for each core."""
    command = [sys.executable, "-c", "while True: pass"]
    rivals = [subprocess.Popen(command) for _ in range(2 * cores())]
    try:
        yield
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


def row(name: str) -> list[str]:
    loop = LOOPS[name]
    report = loop.run(stretch=STRETCH)
    with busy_machine():
        when_busy = loop.run(stretch=STRETCH)
    print(name, report.advice, when_busy.advice, sep="\n  ", file=sys.stderr)
    met = report.bottleneck == when_busy.bottleneck == loop.bottleneck
    met, gain = met and loop.advice in report.advice, ""
    if loop.remedy:
        ratio = loop.run(True, STRETCH).samples_per_second / report.samples_per_second
        met, gain = met and ratio >= HELPS, f"{ratio:.1f}"
    named = [f"`{each}`" for each in (loop.bottleneck, report.bottleneck, when_busy.bottleneck)]
    return [name, *named, gain, verdict(met)]


def main() -> None:
    header = ["Loop", "Truth", "Named", "On a busy machine", "Speed-up from the advice", "Verdict"]
    print(f"One run each; {machine()}.\n")
    print(table(header, map(row, sys.argv[1:] or LOOPS)))


if __name__ == "__main__":
    main()
