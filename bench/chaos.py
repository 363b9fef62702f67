"""A long run under kills, pauses, resizes and restarts: `python -m bench.chaos`.

Its batches must have the checksum of a quiet inline run, and its memory must stay flat. A second
run also changes the batch size and the number of ranks at each restart. Its samples must come in
the same order, although their augmentation follows the batches.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import threading
import time
import warnings
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil

import feedline
from bench.race import table
from bench.search import machine

BATCH_SIZE = 4
EPOCHS = 10
WEIGHINGS = 100
# Bytes by which a peak may rise. The slots follow the tuner's choices, and the count of workers.
ALLOWANCES = {"trainer": 8e6, "largest worker": 8e6, "slots": 32e6}


class Augmented:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return np.random.rand(256).astype(np.float32), random.random(), index


@dataclass
class Outcome:
    checksum: int = 0
    order: int = 0  # the checksum of the samples' indices alone
    batches: int = 0
    events: Counter[str] = field(default_factory=Counter)
    memory: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # bytes
    leftovers: set[tuple[int, int]] = field(default_factory=set)  # descriptors, processes

    def add(self, batch: Any) -> None:
        self.batches += 1
        for column in batch:
            self.checksum = zlib.crc32(column, self.checksum)
        self.add_order(batch[-1])

    def add_order(self, indices: Any) -> None:
        self.order = zlib.crc32(indices, self.order)

    def weigh(self, me: psutil.Process, family: list[psutil.Process]) -> None:
        """Per worker, since their number changes at random."""
        workers = [0]
        for process in family:
            with contextlib.suppress(psutil.Error):
                workers.append(_own_bytes(process))
        self.memory["trainer"].append(_own_bytes(me))
        self.memory["largest worker"].append(max(workers))
        self.memory["slots"].append(_slot_bytes())


def _own_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def _slot_bytes() -> int:
    total = 0
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(entry).startswith("/memfd:feedline "):
                total += entry.stat().st_blocks * 512
    return total


def make_loader(batches: int, seed: int, **options: Any) -> feedline.DataLoader:
    dataset = Augmented(batches // EPOCHS * BATCH_SIZE)
    options = {"batch_size": BATCH_SIZE, **options}
    return feedline.DataLoader(dataset, shuffle=True, seed=seed, **options)


def quiet(batches: int, seed: int) -> Outcome:
    outcome, loader = Outcome(), make_loader(batches, seed, num_workers=0)
    for _ in range(EPOCHS):
        for batch in loader:
            outcome.add(batch)
    return outcome


def chaotic(batches: int, seed: int, events: int) -> Outcome:
    """`events` faults on average, at batches that the seed picks."""
    outcome, dice, me = Outcome(), random.Random(seed), psutil.Process()
    others = set(me.children(recursive=True))
    state = None

    def family() -> list[psutil.Process]:
        return [process for process in me.children(recursive=True) if process not in others]

    while outcome.batches < batches // EPOCHS * EPOCHS:
        workers = dice.choice(["auto", 1, 2, 5])
        persistent = dice.random() < 0.5
        with make_loader(
            batches, seed, num_workers=workers, persistent_workers=persistent
        ) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(state))
            for batch in _passes(loader):
                outcome.add(batch)
                if outcome.batches % (batches // WEIGHINGS) == 0:
                    outcome.weigh(me, family())
                if outcome.batches == batches // EPOCHS * EPOCHS:
                    break
                if dice.random() < events / batches:
                    event = dice.choice(["kill", "kill", "pause", "resize", "restart"])
                    outcome.events[event] += 1
                    if event == "restart":
                        state = json.dumps(loader.state_dict())
                        break
                    _strike(event, loader, family(), dice.random())
        outcome.leftovers.add((me.num_fds(), len(family())))
    return outcome


def reshaped(batches: int, seed: int, events: int) -> Outcome:
    """One process plays all the ranks, each with workers of its own."""
    outcome, dice, me = Outcome(), random.Random(seed), psutil.Process()
    others, state, epoch = set(me.children(recursive=True)), None, 0
    while epoch < EPOCHS:
        size, world = dice.randint(1, 9), dice.randint(1, 3)
        outcome.events["reshape"] += 1
        with contextlib.ExitStack() as stack:
            options = {"batch_size": size, "num_workers": dice.choice(["auto", 1, 2])}
            job = [
                stack.enter_context(make_loader(batches, seed, shard=(rank, world), **options))
                for rank in range(world)
            ]
            for loader in job if state else ():
                loader.load_state_dict(json.loads(state))
            for step in zip(*job, strict=True):
                for loader, (_, _, indices) in zip(job, step, strict=True):
                    outcome.add_order(indices[: len(indices) - loader.padding])
                if dice.random() < events * size * world / (batches * BATCH_SIZE):
                    if dice.random() < 0.5:
                        break
                    family = [p for p in me.children(recursive=True) if p not in others]
                    _strike(dice.choice(["kill", "pause"]), None, family, dice.random())
            state = json.dumps(dice.choice(job).state_dict())
            epoch = json.loads(state)["epoch"]
    return outcome


def _passes(loader: feedline.DataLoader) -> Any:
    while True:
        yield from loader


def _strike(event: str, loader: Any, family: list[psutil.Process], roll: float) -> None:
    if event == "resize":  # What the tuner does, but at random.
        loader._feedline_engine.monitor.fix_workers(1 + int(roll * 6), "chaos")
    elif family:
        victim = family[int(roll * len(family))]  # a worker, or the template that forks them
        _send(victim, signal.SIGKILL if event == "kill" else signal.SIGSTOP)
        if event == "pause":
            threading.Timer(0.05, _send, [victim, signal.SIGCONT]).start()


def _send(process: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(number)


def compare(stormy: Outcome, calm: Outcome) -> list[tuple[str, str, bool]]:
    """Each check's name, what was found, and whether it passes."""
    sums = f"{stormy.checksum:08x}; quiet and inline, {calm.checksum:08x}"
    left = "; ".join(f"{fds} and {processes}" for fds, processes in sorted(stormy.leftovers))
    clean = [processes for _, processes in stormy.leftovers] == [0]
    checks = [
        ("Checksum", sums, stormy.checksum == calm.checksum),
        ("Descriptors and processes after each restart", left, clean),
    ]
    for name, sizes in stormy.memory.items():
        early, late = max(sizes[: WEIGHINGS // 4]), max(sizes[-WEIGHINGS // 4 :])
        found = f"{early / 1e6:.1f} MB in the first quarter, {late / 1e6:.1f} MB in the last"
        checks.append((f"Peak memory, {name}", found, late < early + ALLOWANCES[name]))
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description="Check that faults change no batch.")
    parser.add_argument("--batches", type=int, default=100_000)
    parser.add_argument("--events", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Worker .* replaced")

    start = time.perf_counter()
    stormy = chaotic(args.batches, args.seed, args.events)
    seconds = time.perf_counter() - start
    calm = quiet(args.batches, args.seed)
    checks = compare(stormy, calm)
    changing = reshaped(args.batches, args.seed, args.events // 2)
    name = f"Order of samples through {changing.events['reshape']} reshapes"
    found = f"{changing.order:08x}; quiet and inline, {calm.order:08x}"
    checks.append((name, found, changing.order == calm.order))
    events = ", ".join(f"{count} {event}s" for event, count in sorted(stormy.events.items()))
    print(f"{stormy.batches:,} batches through {events}, in {seconds:.0f} s on {machine()}.\n")
    rows = [(name, found, "met" if met else "missed") for name, found, met in checks]
    print(table(["Check", "Found", "Result"], rows))
    sys.exit(0 if all(met for _, _, met in checks) else 1)


if __name__ == "__main__":
    main()
