"""Race feedline against each peer at its best setting: `python -m bench.race`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bench.consumer import Result
from bench.search import PEERS, Settings, describe, machine
from bench.targets import TARGETS
from bench.trial import Trial, interleave, medians
from bench.workloads import WORKLOADS

OURS = {"feedline": {"persistent_workers": True}, "feedline-default": {}}
NAMES = [*OURS, *PEERS, "ceiling"]

Standings = Mapping[str, Mapping[str, Result]]  # by workload, then by contender


def line_up(workload: str, names: Sequence[str], settings: Settings) -> dict[str, Trial]:
    trials = {}
    for name in names:
        if name in OURS:
            trials[name] = Trial(workload, "feedline", OURS[name])
        elif name in PEERS:
            trials[name] = Trial(workload, name, settings.best(workload, name))
        elif WORKLOADS[workload].cpu_bound or WORKLOADS[workload].step:
            trials[name] = Trial(workload, "ceiling")
    return trials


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


def main() -> None:
    parser = argparse.ArgumentParser(description="Race feedline against its peers.")
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("-c", "--contenders", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--runs", type=int, default=5, help="of each contender (default: 5)")
    parser.add_argument("--json", type=Path, help="also write every run's figures here")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    settings = Settings()
    standings, everything = {}, {}
    for workload in args.workloads:
        trials = line_up(workload, args.contenders, settings)
        results = interleave(trials, args.runs)
        standings[workload] = medians(results)
        for name, runs in results.items():
            rates = " ".join(rounded(run.rate) for run in runs)
            print(f"{workload} {name} [{describe(trials[name].options)}]: {rates}", flush=True)
        everything[workload] = {
            name: {"options": trials[name].options, "runs": list(map(dataclasses.asdict, runs))}
            for name, runs in results.items()
        }
        if args.json:
            args.json.write_text(json.dumps({"machine": machine(), "workloads": everything}))

    print(f"\nSamples a second (workers), median of {args.runs}; {machine()}.\n")
    print(rates_table(standings), targets_table(standings), sep="\n\n")


if __name__ == "__main__":
    main()
