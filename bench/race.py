"""Race feedline against each peer at its best setting: `python -m bench.race`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.chart import draw
from bench.consumer import Result
from bench.search import PEERS, Settings, describe, enters, machine
from bench.targets import TARGETS, THREADS
from bench.trial import Trial, interleave, medians
from bench.workloads import WORKLOADS

NAMES = ["feedline", "feedline-default", THREADS, *PEERS, "ceiling"]

Standings = Mapping[str, Mapping[str, Result]]  # by workload, then by contender


def line_up(workload: str, names: Sequence[str], settings: Settings) -> dict[str, Trial]:
    persistent, load = {"persistent_workers": True}, WORKLOADS[workload]
    trials = {"feedline": Trial(workload, "feedline", persistent)}
    if workload == "short":  # Elsewhere an epoch outlasts the run, so persistence changes nothing.
        trials["feedline-default"] = Trial(workload, "feedline")
    if workload == "remote":
        trials[THREADS] = Trial("remote-threads", "feedline", persistent)
    for peer in PEERS:
        if peer in names and enters(peer, workload):
            trials[peer] = Trial(workload, peer, settings.best(workload, peer))
    if load.cpu_bound or load.step:
        trials["ceiling"] = Trial(workload, "ceiling")
    return {name: trial for name, trial in trials.items() if name in names}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table."""
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def rounded(rate: float) -> str:
    """Three significant digits, which is more than a timing has."""
    return f"{float(f'{rate:.3g}'):,.0f}"


def rates_table(standings: Standings) -> str:
    names = [name for name in NAMES if any(name in row for row in standings.values())]

    def cell(name: str, result: Result | None) -> str:
        if result is None:
            return ""
        return rounded(result.rate) + ("" if name == "ceiling" else f" ({result.workers})")

    return table(
        ["Workload", *names],
        ([key, *(cell(name, row.get(name)) for name in names)] for key, row in standings.items()),
    )


def targets_table(standings: Standings) -> str:
    return table(
        ["Workload", "Target", "Measured", "Verdict"],
        (
            [workload, str(target), *target.judge(row)]
            for workload, row in standings.items()
            for target in TARGETS[workload]
        ),
    )


def race(workload: str, names: Sequence[str], runs: int) -> dict[str, Any]:
    """Each contender's options and runs, as JSON."""
    trials = line_up(workload, names, Settings())
    results = interleave(trials, runs)
    for name, each in results.items():
        rates = " ".join(rounded(run.rate) for run in each)
        print(f"{workload} {name} [{describe(trials[name].options)}]: {rates}", file=sys.stderr)
    return {
        name: {"options": trials[name].options, "runs": list(map(dataclasses.asdict, each))}
        for name, each in results.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Race feedline against its peers.")
    parser.add_argument("-w", "--workloads", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("-c", "--contenders", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--runs", type=int, default=5, help="of each contender (default: 5)")
    parser.add_argument(
        "--json", type=Path, help="keep every run here, and race only what it lacks"
    )
    parser.add_argument("--chart", type=Path, help="draw the results in this image file")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    kept = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    standings = {}
    for workload in args.workloads:
        if workload not in kept:
            kept[workload] = race(workload, args.contenders, args.runs)
        if args.json:
            args.json.write_text(json.dumps(kept))
        standings[workload] = medians(
            {name: [Result(**run) for run in each["runs"]] for name, each in kept[workload].items()}
        )

    print(f"Samples a second (workers), median of {args.runs}; {machine()}.\n")
    print(rates_table(standings), targets_table(standings), sep="\n\n")
    if args.chart:
        draw(standings, args.chart)


if __name__ == "__main__":
    main()
