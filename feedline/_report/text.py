"""Puts the report into words, for both the terminal and the HTML page."""

from __future__ import annotations

from feedline._autotune.measures import Settings
from feedline._report.caches import describe_cache
from feedline._report.diagnosis import diagnose, notes
from feedline._report.history import Run, ratio
from feedline._system.units import count, duration, number, percent, size

WIDTH = 100
SHOWN = 5  # The terminal shows this many rows of each list. The page and to_dict() have all.


def describe(settings: Settings) -> str:
    """Return a phrase such as ``3 worker processes, 12 batches ahead in tasks of 2``."""
    if settings.kind == "inline":
        return "no workers"
    noun = "remote worker" if settings.kind == "remote" else f"worker {settings.kind}"
    workers = count(settings.workers, noun)
    ahead = count(settings.depth * settings.group, "batch")
    return f"{workers}, {ahead} ahead" + f" in tasks of {settings.group}" * (settings.group > 1)


def figures(run: Run) -> list[tuple[str, str]]:
    """Return the main measurements, each with its label."""
    totals = run.totals
    rows = [("Settings", describe(run.settings))] if run.settings else []
    if run.transport not in (None, "shared memory"):
        rows.append(("Transport", str(run.transport)))
    if not totals.batches:
        return rows

    def per_batch(batches: int, parts: dict[str, float]) -> str:
        times = (f"{name} {duration(time / batches)}" for name, time in parts.items() if time)
        return "per batch: " + ", ".join(times)

    loop = {
        "step": totals.step,
        "of which in next() while the device was busy": totals.overlapped,
        "wait": totals.wait,
        "of which unpacking": totals.handover,
        "device copy": totals.device,
    }
    rows += [
        (
            "Throughput",
            f"{number(totals.throughput)} samples/s: {count(totals.batches, 'batch')} in"
            f" {duration(totals.seconds)}, over {count(run.epoch_count, 'epoch')}",
        ),
        (
            "Waiting",
            f"{percent(totals.wait_fraction)} of the loop: {duration(totals.wait)}, with"
            f" {duration(totals.startup)} of it at the start of epochs",
        ),
        ("Loop", per_batch(totals.batches, loop)),
    ]
    if totals.loaded:
        stages = {"reading": totals.read, "collating": totals.collate, "writing out": totals.pack}
        stages["other"] = max(0.0, totals.wall - sum(stages.values()))  # This is mostly seeding.
        states = {
            "on the CPU": totals.cpu,
            "waiting on storage or locks": totals.asleep,
            "waiting for a core": totals.runnable,
        }
        whole = sum(states.values())
        shares = (f"{percent(ratio(time, whole))} {name}" for name, time in states.items())
        rows += [("Loading", per_batch(totals.loaded, stages)), ("Loading time", ", ".join(shares))]
    sizes = []
    if run.worker_bytes:
        sizes.append(f"{size(run.worker_bytes)} per worker (peak {size(run.peak_worker_bytes)})")
    if run.peak_slot_bytes:
        sizes.append(f"{size(run.slot_bytes)} shared (peak {size(run.peak_slot_bytes)})")
    if totals.nbytes:
        sizes.append(f"{size(ratio(totals.nbytes, totals.loaded))} per batch")
    if sizes:
        rows.append(("Memory", ", ".join(sizes)))
    return rows + [("Cache", describe_cache(cache)) for cache in run.caches]


def lists(run: Run) -> list[tuple[str, int, list[tuple[str, str]]]]:
    """Return the title, the full length and the rows of each list that isn't empty."""
    slowest = []
    for sample in run.slowest:
        note = " (as its worker warmed up)" if sample["warming_up"] else ""
        slowest.append((f"index {sample['index']!r}", duration(sample["seconds"]) + note))
    decisions = [
        (duration(run.since(time)), f"{describe(settings)}: {reason}")
        for time, settings, reason in reversed(run.decisions)
    ]
    faults = [(duration(run.since(time)), message) for time, message in reversed(run.faults)]
    skipped = [(f"index {index!r}", error) for index, error in run.skipped.items()]
    every = [
        ("Slowest samples", len(slowest), slowest),
        ("Decisions, latest first", run.decision_count, decisions),
        ("Faults, latest first", run.fault_count, faults),
        ("Skipped samples", run.skipped_count, skipped),
    ]
    return [each for each in every if each[1]]


def render(run: Run) -> str:
    """Format the report for a terminal or a log."""
    from textwrap import fill

    def table(rows: list[tuple[str, str]], indent: str = "") -> str:
        width = min(max(len(label) for label, _ in rows), WIDTH // 3) + 2
        hanging = indent + " " * width
        return "\n".join(
            fill(f"{indent}{label + '  ':<{width}}{text}", WIDTH, subsequent_indent=hanging)
            for label, text in rows
        )

    blocks = [fill(sentence, WIDTH) for sentence in (diagnose(run)[1], *notes(run))]
    if rows := figures(run):
        blocks.append(table(rows))
    for title, length, rows in lists(run):
        shown = rows[:SHOWN]
        heading = title if length == len(shown) else f"{title} ({len(shown)} of {length:,})"
        blocks.append(f"{heading}\n{table(shown, '  ')}")
    return "\n\n".join(blocks)
