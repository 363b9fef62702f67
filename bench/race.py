"""Race feedline against each peer at its best setting: `python -m bench.race`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.consumer import Result
from bench.search import PEERS, Settings, enters, machine
from bench.targets import RIVALS, TARGETS, THREADS, Row
from bench.trial import Trial, interleave, medians
from bench.workloads import WORKLOADS

# "feedline" is `DataLoader(dataset, batch_size, shuffle=True)`. Every other setting has a name.
VARIANTS = {
    "feedline-torch": {"framework": "torch"},
    "feedline-persistent": {"persistent_workers": True},
    "feedline-overlap": {"persistent_workers": True, "overlap_epochs": True},
}
NAMES = ["feedline", *VARIANTS, THREADS, *PEERS, "ceiling"]
CLOSE = 0.8  # of the best peer's rate

Standings = Mapping[str, Row]  # by workload


def line_up(workload: str, names: Sequence[str], settings: Settings) -> dict[str, Trial]:
    trials, load = {"feedline": Trial(workload, "feedline")}, WORKLOADS[workload]
    # Only short has several epochs in a run, and only there and on tiny does torch cost much.
    for name in {"short": list(VARIANTS), "tiny": ["feedline-torch"]}.get(workload, []):
        trials[name] = Trial(workload, "feedline", VARIANTS[name])
    if workload == "remote":
        trials[THREADS] = Trial("remote-threads", "feedline")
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
    columns = [medians(row) for row in standings.values()]

    def cell(name: str, result: Result | None) -> str:
        if result is None:
            return ""
        return rounded(result.rate) + ("" if name == "ceiling" else f" ({result.workers})")

    rows = ([name, *(cell(name, column.get(name)) for column in columns)] for name in names)
    return table(["Loader", *standings], rows)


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


def race(
    workload: str, names: Sequence[str], runs: int, final_runs: int, kept: Mapping[str, Any]
) -> dict[str, Any]:
    """Each contender's runs as JSON, going on from those that were `kept`."""
    trials = line_up(workload, names, Settings())
    results = {name: [Result(**run) for run in kept[name]["runs"]] for name in kept}
    results = results or interleave(trials, runs)
    # A shared machine's speed swings from second to second, which a few runs don't average out.
    if WORKLOADS[workload].cpu_bound and max(map(len, results.values())) == runs:
        final = {name: trials[name] for name in finalists(results) if name in trials}
        for name, more in interleave(final, final_runs - runs).items():
            results[name] += more
    for name, each in results.items():
        rates = " ".join(rounded(run.rate) for run in each)
        print(f"{workload} {name}: {rates}", file=sys.stderr)
    return {name: {"runs": list(map(dataclasses.asdict, each))} for name, each in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Race feedline against its peers.")
    parser.add_argument("-w", "--workloads", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("-c", "--contenders", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--runs", type=int, default=2, help="of each contender (default: 2)")
    finals = "in all, of those that decide a verdict on a workload that computes (default: 6)"
    parser.add_argument("--final-runs", type=int, default=6, help=finals)
    parser.add_argument(
        "--json", type=Path, help="keep every run here, and race only what it lacks"
    )
    args = parser.parse_args()
    if not 1 <= args.runs <= args.final_runs:
        parser.error("--runs must be at least 1, and at most --final-runs")

    kept = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    standings = {}
    for workload in args.workloads:
        earlier = kept.get(workload, {})
        kept[workload] = race(workload, args.contenders, args.runs, args.final_runs, earlier)
        if args.json:
            args.json.write_text(json.dumps(kept))
        standings[workload] = {
            name: [Result(**run) for run in each["runs"]] for name, each in kept[workload].items()
        }

    runs = f"median of {args.runs}, or of {args.final_runs} for finalists"
    print(f"Samples a second (workers), {runs}; {machine()}.\n")
    print(rates_table(standings), targets_table(standings), sep="\n\n")


if __name__ == "__main__":
    main()
