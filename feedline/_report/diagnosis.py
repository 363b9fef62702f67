"""Says why the loop waits, and what would help."""

from __future__ import annotations

import math

from feedline._report import remedies
from feedline._report.caches import cache_notes
from feedline._report.history import Period, Run, ratio
from feedline._report.schema import Bottleneck
from feedline._system.units import count, duration, percent, size

Diagnosis = tuple[Bottleneck, str, str]  # the bottleneck, its cause and its remedy

FED = 0.05  # A loop that waits for less than this share of its time has little to gain.
BUSY = 0.6  # If workers are busy for less than this share, there are enough of them.
CROWDED = 0.2  # Workers that wait for a core for this share have run out of cores.
FULL = 0.85  # Workers that compute for this share of the cores' time have run out of them too.
GROWTH = 32 << 20


def diagnose(run: Run) -> tuple[Bottleneck, str]:
    """Return the bottleneck and the advice about it, judged on the later half of the run."""
    totals = run.later_half
    if not totals.batches:
        return "unknown", "No batch has been delivered yet, so there is nothing to judge."
    changed = abs(totals.wait_fraction - run.totals.wait_fraction) > 0.01
    waits = f"The loop {'now ' * changed}waits for data {percent(totals.wait_fraction)} of the time"
    if totals.wait_fraction < FED:
        pace = "the device" if ratio(totals.overlapped, totals.seconds) > FED else "the step"
        return "step", f"{waits}, so {pace} sets the pace and loading needs no change."
    gil = _gil(run, totals)
    if not gil and _wait_on_a_quiet_machine(run, totals) < FED * totals.seconds:
        cause = "mostly because the machine is so busy that the training process waits for a core"
        return "step", f"{waits}, {cause}. Loading itself keeps up."
    found = gil or _in_trainer(run, totals) or _idle(run, totals) or _busy(run, totals)
    name, cause, remedy = found
    if device := run.context.unreadable_device:
        return "unknown", (
            f"{waits}, {cause}. But feedline can't tell whether {device} sat idle meanwhile,"
            " so time the same loop on one repeated batch to see what loading costs."
        )
    return name, f"{waits}, {cause}. {remedy[0].upper()}{remedy[1:]}."


def notes(run: Run) -> list[str]:
    """List what deserves attention whether or not the loop waits."""
    found = []
    if run.transport == "sockets":
        found.append(
            "Batches come from the workers through sockets, which is slower than shared memory,"
            f" because {run.context.no_shared_memory}."
        )
    lanes, asked = run.choices.lanes, run.choices.workers
    if lanes and asked and asked > lanes:
        found.append(
            f"The stream has {count(lanes, 'lane')}, which leaves {asked - lanes} of the {asked}"
            f" requested workers idle: pass lanes={asked} and have the dataset split itself by"
            " get_worker_info()."
        )
    first, peak = run.memory_growth
    # A worker needs room for a few batches' samples. A leak or a copied list keeps on growing.
    if peak - first > GROWTH + 4 * ratio(run.totals.nbytes, run.totals.loaded):
        found.append(
            f"A worker's private memory grew from {size(first)} to {size(peak)} as it read samples."
            " The dataset may be keeping what it reads."
            + _COPIED_LIST
            * run.context.workers_are_forked
        )
    return found + [note for cache in run.caches for note in cache_notes(cache)]


_COPIED_LIST = (
    " Or it may hold a large list of Python objects, which each worker copies as it reads them:"
    " keep such a list in a feedline.datasets.SharedList or a NumPy array."
)


def _wait_on_a_quiet_machine(run: Run, totals: Period) -> float:
    """The wait, less the time that the training process spent in it without a core."""
    return totals.wait - max(0.0, totals.wait - totals.loading) * run.context.core_wait


def _gil(run: Run, totals: Period) -> Diagnosis | None:
    """Threads that queue for the GIL seem to wait on storage, and slow the training thread too."""
    in_threads = run.settings is not None and run.settings.kind == "thread"
    holds_up_others = totals.asleep > totals.cpu or totals.blocked < totals.wait / 2
    # Workers that hardly compute aren't the threads that hold the GIL.
    workers_compute = totals.cpu + totals.runnable > totals.seconds / 4
    if not (in_threads and run.context.is_gil_busy and holds_up_others and workers_compute):
        return None
    return "gil", "because the worker threads keep the GIL busy", remedies.free_gil(run)


def _in_trainer(run: Run, totals: Period) -> Diagnosis | None:
    """Explain waiting that more or faster workers would not remove."""
    if run.workers and totals.startup > totals.wait / 2:
        which = "its first batch" if run.epoch_count == 1 else "each epoch's first batch"
        return "startup", f"mostly for {which}", remedies.quicker_start(run, totals)
    rest = totals.wait - totals.loading - totals.handover - totals.device
    largest = max(totals.loading, totals.device, totals.handover, rest)
    if largest == totals.loading:
        return None
    each = f"({duration(largest / totals.batches)} a batch)"
    if largest == totals.device:
        cause = f"mostly on copies to {run.context.copies_to} {each}"
        return "device", cause, remedies.cheaper_copies(run, totals)
    if largest == totals.handover:
        return (
            "handover",
            f"mostly on unpacking batches in the training process {each}",
            "fewer arrays and Python objects in each batch would help",
        )
    return (
        "sampler",
        f"mostly on drawing indices and scheduling in the training process {each}",
        remedies.cheaper_sampling(run),
    )


def _idle(run: Run, totals: Period) -> Diagnosis | None:
    """Explain why the loop waits although its workers have time to spare."""
    busy = ratio(totals.wall - totals.inline, totals.worker_seconds)
    if not totals.worker_seconds or totals.inline > totals.blocked or busy >= BUSY:
        return None
    deeper = remedies.deeper_prefetch(run)
    seconds, index = totals.slowest
    if seconds > 3 * ratio(totals.wall, totals.loaded):
        return (
            "stragglers",
            f"because a few slow samples hold up the batches behind them (sample"
            f" {index!r} took {duration(seconds)})",
            "speed those up" + f", or else {deeper}" * bool(deeper),
        )
    cause = f"although its workers are idle {percent(1 - busy)} of the time"
    if deeper:
        return "prefetch", cause, deeper
    return "unknown", cause, 'the cause is unclear, but report.save("run.trace.json") may show it'


def _busy(run: Run, totals: Period) -> Diagnosis:
    """Explain why loading itself is too slow."""
    name, mostly, cheaper = _main_cost(run, totals)
    cause = f"a batch takes {duration(ratio(totals.wall, totals.loaded))} to load, {mostly}"
    is_crowded = ratio(totals.runnable, totals.wall) > CROWDED
    cores = math.inf if run.choices.remote else run.context.cores
    fills_cores = ratio(totals.cpu, totals.seconds) > FULL * cores
    are_cores_full = name != "storage" and (is_crowded or fills_cores)
    lanes = run.choices.lanes
    if lanes and run.workers >= lanes and not (are_cores_full or run.context.rules_out_workers):
        which = "single lane" if lanes == 1 else f"{lanes} lanes"
        cause = f"because the stream's {which} can't keep up ({cause})"
        return "lanes", cause, remedies.more_lanes(run)
    if run.is_short_of_memory and not are_cores_full:
        cause = f"because no more workers fit in memory ({cause})"
        return "memory", cause, f"{remedies.more_memory(run)} or {cheaper} would help"
    remedy = remedies.more_workers_or(cheaper, run, are_cores_full)
    return name, f"because {cause}", remedy + ("" if name == "collate" else remedies.cache(run))


def _main_cost(run: Run, totals: Period) -> tuple[Bottleneck, str, str]:
    """Return what takes most of a batch's time: as a name, in words, and as what to change."""
    if totals.collate + totals.pack > totals.read:
        return "collate", "mostly collating", remedies.cheaper_collation(run, totals)
    if totals.asleep > totals.cpu:
        return "storage", "mostly waiting on storage or locks", "faster storage"
    mostly = "mostly computing" + " and waiting for a core" * (totals.runnable > totals.cpu)
    return "cpu", mostly, "cheaper decoding and augmentation"
