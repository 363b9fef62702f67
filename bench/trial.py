"""One contender on one workload in a fresh process, and interleaved repeats of that.

    medians(interleave({
        "auto": Trial("text", "feedline"),
        "torch, 2": Trial("text", "torch", {"num_workers": 2}),
    }))

From the shell, for a profiler: `python -m bench.trial text torch num_workers=2`.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import pkgutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bench.ceiling import ceiling, cores
from bench.consumer import Result, consume
from bench.contenders import CONTENDERS
from bench.workloads import WORKLOADS, Workload

ROOT = Path(__file__).parent.parent
TIME_LIMIT = 120


class TrialError(Exception):
    """A run crashed, took too long or delivered the wrong batches."""


class TooSlowError(TrialError):
    """A run had no result after TIME_LIMIT seconds."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """What to time.

    `workload` and `contender` are keys of WORKLOADS and CONTENDERS, "ceiling", or the
    "module:name" of your own. `options` go to the contender as JSON values. `overrides` replace
    the workload's `step`, `warmup` or `seconds`.
    """

    workload: str
    contender: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    overrides: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def run(self) -> Result:
        """Time it in a fresh process, and leave none of that process's workers behind."""
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
            out = Path(folder, "result")
            command = [sys.executable, "-m", "bench.trial", self.workload, self.contender]
            command += [f"{name}={json.dumps(value)}" for name, value in self.options.items()]
            command += [f"--{name}={value}" for name, value in self.overrides.items()]
            child = subprocess.Popen(
                [*command, f"--out={out}"], cwd=ROOT, stdout=log, stderr=log, start_new_session=True
            )
            try:
                child.wait(TIME_LIMIT)
            except subprocess.TimeoutExpired:
                if not out.exists():
                    raise TooSlowError(f"{self} had no result after {TIME_LIMIT} s") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            if not out.exists():
                log.seek(0)
                raise TrialError(f"{self} failed:\n{log.read()[-4000:]}")
            result = Result(**json.loads(out.read_text()))
        _remove_paddle_files(result.pids)
        return result

    def run_here(self) -> Result:
        """Time it in this process."""
        changes: dict[str, Any] = dict(self.overrides)
        workload: Workload = dataclasses.replace(_find(self.workload, WORKLOADS), **changes)
        if self.contender == "ceiling":
            return Result(ceiling(workload), workers=cores())
        dataset = workload.dataset()
        loader = _find(self.contender, CONTENDERS)(dataset, workload.batch_size, **self.options)
        workers = self.options.get("num_workers")
        try:
            return consume(loader, dataset, workload, workers if isinstance(workers, int) else 0)
        finally:
            if hasattr(loader, "close"):
                loader.close()


def _remove_paddle_files(pids: Sequence[int]) -> None:
    """Left in mid-epoch, Paddle's workers abandon their undelivered batches in /dev/shm."""
    for pid in pids:
        for path in Path("/dev/shm").glob(f"paddle_{pid}_*"):
            path.unlink(missing_ok=True)


def _find(name: str, known: Mapping[str, Any]) -> Any:
    if ":" in name:
        return pkgutil.resolve_name(name)
    if name not in known:
        raise ValueError(f"{name!r} is neither 'module:name' nor one of {', '.join(known)}")
    return known[name]


def interleave(trials: Mapping[str, Trial], runs: int = 5) -> dict[str, list[Result]]:
    """Run each trial `runs` times in turns, so that a machine's drift falls on all alike."""
    names = list(trials)
    results: dict[str, list[Result]] = {name: [] for name in names}
    turns = [names[(run + i) % len(names)] for run in range(runs) for i in range(len(names))]
    for name in (bar := tqdm(turns, unit="run", leave=False, disable=None)):
        bar.set_description(f"{trials[name].workload}: {name}")
        results[name].append(trials[name].run())
    return results


def medians(results: Mapping[str, Sequence[Result]]) -> dict[str, Result]:
    """The median of each figure on its own, with the report of the run of median rate."""

    def median(runs: Sequence[Result]) -> Result:
        return Result(
            rate=statistics.median(run.rate for run in runs),
            first_batch=statistics.median(run.first_batch for run in runs),
            trainer_cpu=statistics.median(run.trainer_cpu for run in runs),
            memory=statistics.median(run.memory for run in runs),
            memory_before=statistics.median(run.memory_before for run in runs),
            workers=statistics.median_high(run.workers for run in runs),
            report=sorted(runs, key=lambda run: run.rate)[len(runs) // 2].report,
        )

    return {name: median(runs) for name, runs in results.items()}


def _option(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, {"True": True, "False": False, "None": None}.get(value, value)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time one contender once, in this process.")
    parser.add_argument("workload", help=", ".join(WORKLOADS))
    parser.add_argument("contender", help=", ".join([*CONTENDERS, "ceiling"]))
    parser.add_argument("options", nargs="*", type=_option, metavar="NAME=VALUE")
    times = ("step", "warmup", "seconds")
    for name in times:
        parser.add_argument(f"--{name}", type=float, help="seconds, in place of the workload's")
    parser.add_argument("--out", type=Path, help="write the result here as JSON")
    args = parser.parse_args()

    overrides = {name: value for name in times if (value := getattr(args, name)) is not None}
    result = Trial(args.workload, args.contender, dict(args.options), overrides).run_here()
    if args.out:
        args.out.write_text(json.dumps(dataclasses.asdict(result)))
    print(
        f"{result.rate:,.0f} samples/s on {result.workers} workers; "
        f"first batch {result.first_batch * 1e3:,.0f} ms; "
        f"trainer CPU {result.trainer_cpu * 1e6:,.0f} µs a batch; {result.memory / 1e6:,.0f} MB"
    )


if __name__ == "__main__":
    main()
