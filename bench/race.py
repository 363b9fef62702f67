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
from bench.search import PEERS, Settings, enters, machine
from bench.targets import RIVALS, TARGETS, THREADS
from bench.trial import Trial, interleave, medians
from bench.workloads import WORKLOADS

NAMES = ["feedline", "feedline-default", "feedline-overlap", THREADS, *PEERS, "ceiling"]
CLOSE = 0.8  # of the best peer's rate
FINAL = 3  # times as many runs, for the finalists on a workload that computes

Standings = Mapping[str, Mapping[str, Result]]  # by workload, then by contender


def line_up(workload: str, names: Sequence[str], settings: Settings) -> dict[str, Trial]:
    persistent, load = {"persistent_workers": True}, WORKLOADS[workload]
    trials = {"feedline": Trial(workload, "feedline", persistent)}
    if workload == "short":  # Elsewhere an epoch outlasts the run, so persistence changes nothing.
        trials["feedline-default"] = Trial(workload, "feedline")
        overlap = {**persistent, "overlap_epochs": True}
        trials["feedline-overlap"] = Trial(workload, "feedline", overlap)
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


def finalists(results: Mapping[str, Sequence[Result]]) -> list[str]:
    """Those that decide a verdict: feedline, the ceiling, and any peer that may be the best."""
    rates = {name: result.rate for name, result in medians(results).items()}
    best = max((rates[name] for name in RIVALS if name in rates), default=0)
    close = [name for name in RIVALS if rates.get(name, 0) > CLOSE * best]
    return [name for name in rates if name in ("feedline", "ceiling", *close)]


def race(workload: str, names: Sequence[str], runs: int, kept: Mapping[str, Any]) -> dict[str, Any]:
    """Each contender's runs as JSON, going on from those that were `kept`."""
    trials = line_up(workload, names, Settings())
    results = {name: [Result(**run) for run in kept[name]["runs"]] for name in kept}
    results = results or interleave(trials, runs)
    # A shared machine's speed swings from second to second, which a few runs don't average out.
    if WORKLOADS[workload].cpu_bound and max(map(len, results.values())) == runs:
        final = {name: trials[name] for name in finalists(results) if name in trials}
        for name, more in interleave(final, (FINAL - 1) * runs).items():
            results[name] += more
    for name, each in results.items():
        rates = " ".join(rounded(run.rate) for run in each)
        print(f"{workload} {name}: {rates}", file=sys.stderr)
    return {name: {"runs": list(map(dataclasses.asdict, each))} for name, each in results.items()}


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
        kept[workload] = race(workload, args.contenders, args.runs, kept.get(workload, {}))
        if args.json:
            args.json.write_text(json.dumps(kept))
        standings[workload] = medians(
            {name: [Result(**run) for run in each["runs"]] for name, each in kept[workload].items()}
        )

    runs = f"median of {args.runs}, or of {FINAL * args.runs} for finalists"
    print(f"Samples a second (workers), {runs}; {machine()}.\n")
    print(rates_table(standings), targets_table(standings), sep="\n\n")
    if args.chart:
        draw(standings, args.chart)


if __name__ == "__main__":
    main()
