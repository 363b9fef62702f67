"""Find each peer's best setting: `python -m bench.search`.

Every timing is stored in settings.json, so a search carries on where it stopped and a finished
one costs nothing. Timings from a machine with another number of cores are discarded.
"""

from __future__ import annotations

import argparse
import json
import math
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.ceiling import cores
from bench.trial import TooSlowError, Trial
from bench.workloads import WORKLOADS

Options = dict[str, Any]
# The rate of a setting, as the mean of at least the given number of runs.
Timer = Callable[[Options, int], float]

SETTINGS = Path(__file__).parent / "settings.json"
MOST_PROCESSES, MOST_THREADS = 128, 256  # as many as feedline's tuner may use


@dataclass(frozen=True)
class Space:
    """A peer's settings. Each of `pools` is a kind of worker, tried at every count."""

    pools: Sequence[Options] = ({},)
    inline: Sequence[Options] = ({},)
    tweaks: Sequence[Options] = ({"prefetch_factor": 8}, {"persistent_workers": False})


PEERS = {
    "torch": Space(),
    "paddle": Space(
        inline=({}, {"use_buffer_reader": False}),
        tweaks=(*Space.tweaks, {"use_buffer_reader": False}),
    ),
    "grain": Space(pools=({}, {"threads": True})),
    "spdl": Space(
        pools=({}, {"threads": True}), inline=(), tweaks=(*Space.tweaks, {"thread_queue": True})
    ),
    "torch-numpy": Space(),
}


def enters(peer: str, workload: str) -> bool:
    """A hand-written collate is shown only where collating is most of the work."""
    return peer != "torch-numpy" or workload == "tiny"


def climb(
    rate: Callable[[int], float], most: int = MOST_PROCESSES, patience: int = 2, start: int = 2
) -> int:
    """The best worker count: double until past the peak, then try either side of it.

    Past the peak means a clear drop, or `patience` doublings in a row that gain nothing.
    """
    rates = {min(start, most): rate(min(start, most))}
    flat = 0
    while flat < patience and max(rates) < most:
        best, count = max(rates.values()), min(2 * max(rates), most)
        rates[count] = rate(count)
        if rates[count] < 0.85 * best:
            break
        flat = 0 if rates[count] > 1.05 * best else flat + 1
    while (peak := max(rates, key=rates.__getitem__)) == min(rates) > 2:
        rates[peak // 2] = rate(peak // 2)
    for count in (peak * 3 // 4, peak * 3 // 2):
        if 1 <= count <= most and count not in rates:
            rates[count] = rate(count)
    return max(rates, key=rates.__getitem__)


def search(space: Space, timer: Timer, patience: int = 2, start: int = 2) -> Options:
    """The best setting in `space`."""
    tried: list[Options] = []

    def rate(options: Options) -> float:
        if options not in tried:
            tried.append(options)
        return timer(options, 1)

    def best_count(pool: Options) -> Options:
        pool = {**pool, "persistent_workers": True}
        most = MOST_THREADS if pool.get("threads") else MOST_PROCESSES
        peak = climb(lambda count: rate({"num_workers": count, **pool}), most, patience, start)
        return {"num_workers": peak, **pool}

    for options in space.inline:
        rate({"num_workers": 0, **options})
    best = max(map(best_count, space.pools), key=rate)
    for tweak in space.tweaks:
        best = max(best, {**best, **tweak}, key=rate)

    # Short runs vary by a quarter, so the closest contenders are timed again.
    ranked = sorted(tried, key=rate, reverse=True)
    finalists = [options for options in ranked[:3] if rate(options) >= 0.75 * rate(ranked[0])]
    return max(finalists, key=lambda options: timer(options, min(len(finalists), 2)))


def describe(options: Mapping[str, Any]) -> str:
    """The options as `python -m bench.trial` takes them."""
    return " ".join(f"{name}={value}" for name, value in sorted(options.items()))


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {cores()} cores"


class OutOfTimeError(Exception):
    """The search has used its budget. What it timed is stored."""


class Settings:
    """The stored search, which times whatever it still lacks."""

    def __init__(self, path: Path = SETTINGS, budget: float = math.inf) -> None:
        self._path = path
        self._deadline = time.monotonic() + budget
        stored = json.loads(path.read_text()) if path.exists() else {}
        self._rates: dict[str, list[int]] = (
            stored["rates"] if stored.get("cores") == cores() else {}
        )

    def best(self, workload: str, peer: str) -> Options:
        def timer(options: Options, runs: int) -> float:
            key = f"{workload} {peer} {describe(options)}"
            while len(self._rates.get(key, ())) < runs:
                self._time(key, Trial(workload, peer, options, _brief(workload)))
            return statistics.mean(self._rates[key][:runs])

        # Peers don't read `thread_safe`, so to them the two are one workload.
        workload = "remote" if workload == "remote-threads" else workload
        if WORKLOADS[workload].cpu_bound:
            return search(PEERS[peer], timer, patience=1)
        return search(PEERS[peer], timer, start=32)

    def forget(self, workload: str, peer: str) -> None:
        prefix = f"{workload} {peer} "
        self._rates = {key: runs for key, runs in self._rates.items() if not key.startswith(prefix)}

    def _time(self, key: str, trial: Trial) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTimeError
        try:
            rate = round(trial.run().rate)
        except TooSlowError as error:
            print(error, file=sys.stderr)
            rate = 0
        print(f"{key}: {rate:,}", file=sys.stderr)
        self._rates.setdefault(key, []).append(rate)
        lines = ",\n".join(f"  {json.dumps(k)}: {v}" for k, v in sorted(self._rates.items()))
        self._path.write_text(f'{{"cores": {cores()}, "rates": {{\n{lines}\n}}}}\n')


def _brief(workload: str) -> dict[str, float]:
    """Peers don't tune themselves, so a search needs little warm-up."""
    return {"warmup": 0.4, "seconds": WORKLOADS[workload].seconds / 2}


def main() -> None:
    parser = argparse.ArgumentParser(description="Find each peer's best setting.")
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("-c", "--contenders", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--again", action="store_true", help="discard their stored timings first")
    parser.add_argument("--budget", type=float, default=math.inf, help="stop after these seconds")
    args = parser.parse_args()

    settings = Settings(budget=args.budget)
    pairs = [(w, peer) for w in args.workloads for peer in args.contenders if enters(peer, w)]
    for pair in pairs if args.again else ():
        settings.forget(*pair)
    try:
        for workload, peer in pairs:
            print(f"best: {workload} {peer} {describe(settings.best(workload, peer))}")
    except OutOfTimeError:
        parser.exit(3, "Out of time. Run it again to carry on.\n")


if __name__ == "__main__":
    main()
