"""From the measurements to a sentence: why the loop waits, and what would help."""

from __future__ import annotations

from typing import Literal

from feedline._report.history import Run, Totals, ratio
from feedline._system.units import count, duration, percent, size

Bottleneck = Literal[
    "unknown",
    "step",
    "startup",
    "device",
    "handover",
    "sampler",
    "stragglers",
    "prefetch",
    "lanes",
    "collate",
    "storage",
    "cpu",
]
DataWarning = tuple[Bottleneck, str, str]  # with its cause and its remedy

FED = 0.05  # a loop that waits for less than this share has little to gain
BUSY = 0.6  # workers occupied for less than this share are not what is short
CROWDED = 0.2  # workers that queue for a core for this share have run out of cores
GROWTH = 32 << 20

# What to do about each thing that can stop the tuner from adding workers.
_LIFT = {
    "cores": "every core is in use, so more cores",
    "room in the cluster": "the cluster has no room for more workers, so a larger cluster",
    "memory": "no more workers fit in memory, so more memory",
    "memory_limit": "no more workers fit, so a higher memory_limit",
    "max_workers": "the pool is at its cap, so a higher max_workers",
    "the default max_workers": "the pool is at its default cap, so a higher max_workers",
}


def diagnose(run: Run) -> tuple[Bottleneck, str]:
    """The bottleneck's name and one sentence on it, judged on the later half of the run."""
    totals = run.lately
    if not totals.batches:
        return "unknown", "No batch has been delivered yet, so there is nothing to judge."
    changed = abs(totals.wait_fraction - run.totals.wait_fraction) > 0.01
    waits = f"The loop {'now ' * changed}waits for data {percent(totals.wait_fraction)} of the time"
    if totals.wait_fraction < FED:
        return "step", f"{waits}, so the training step sets the pace and loading needs no change."
    name, cause, remedy = _in_trainer(run, totals) or _idle(run, totals) or _busy(run, totals)
    return name, f"{waits}, {cause}; {remedy}."


def notes(run: Run) -> list[str]:
    """What deserves attention whether or not the loop waits."""
    found = []
    if run.transport == "sockets":
        found.append(
            "Batches come from the workers through sockets, which is slower than shared memory,"
            f" because {run.no_shared_memory}."
        )
    lanes, asked = run.choices.lanes, run.choices.workers
    if lanes and asked and asked > lanes:
        found.append(
            f"The stream has {count(lanes, 'lane')}, which leaves {asked - lanes} of the {asked}"
            f" requested workers idle: pass lanes={asked} and have the dataset split itself by"
            " get_worker_info()."
        )
    memory, totals = run.memory, run.totals
    # A worker rightly holds a few batches' samples; a leak or a copied list keeps on rising.
    expected = GROWTH + 4 * ratio(totals.nbytes, totals.loaded)
    if memory.rises >= 3 and memory.worker_peak - memory.worker_first > expected:
        found.append(
            f"A worker's private memory grew from {size(memory.worker_first)} to"
            f" {size(memory.worker_peak)} as it read. A dataset's large list of Python objects is"
            " copied into every worker as it is read: keep it in a feedline.datasets.SharedList"
            " or a NumPy array. A cache in the dataset grows in the same way."
        )
    return found


def _in_trainer(run: Run, totals: Totals) -> DataWarning | None:
    """Waiting that more or faster workers would not remove."""
    loading = totals.blocked if run.workers else totals.wall
    if run.workers and totals.startup > totals.wait / 2:
        if run.epoch_count == 1:
            return "startup", "mostly for its first batch", "that share falls as the run goes on"
        return (
            "startup",
            "mostly for each epoch's first batch",
            "longer epochs would help"
            + ("" if run.choices.persistent else ", as does persistent_workers=True"),
        )
    rest = totals.wait - loading - totals.handover - totals.device
    largest = max(loading, totals.device, totals.handover, rest)
    if largest == loading:
        return None
    each = f"({duration(largest / totals.batches)} a batch)"
    if largest == totals.device:
        return (
            "device",
            f"mostly on copies to the device {each}",
            "smaller types would help, such as uint8 images that are converted on the device",
        )
    if largest == totals.handover:
        return (
            "handover",
            f"mostly on unpacking batches in the training process {each}",
            "larger batches would help, or fewer arrays and Python objects in each",
        )
    return (
        "sampler",
        f"mostly on drawing indices and scheduling in the training process {each}",
        "larger batches or a cheaper sampler would help",
    )


def _idle(run: Run, totals: Totals) -> DataWarning | None:
    """The loop waits although its workers have time to spare."""
    busy = ratio(totals.wall, totals.staffed)
    if not run.workers or busy >= BUSY:
        return None
    if run.choices.prefetch_factor is not None:
        deeper = "a larger prefetch_factor, or None to have it tuned, would help"
    elif run.limit in ("memory", "memory_limit"):
        deeper = "more memory, or a higher memory_limit, would allow deeper prefetching"
    else:
        deeper = ""
    slowest = next((sample for sample in run.slowest if not sample.warming_up), None)
    if slowest and slowest.seconds > 3 * ratio(totals.wall, totals.loaded):
        return (
            "stragglers",
            f"because a few slow samples hold up the batches behind them (sample"
            f" {slowest.sample!r} took {duration(slowest.seconds)})",
            f"speed those up, or else {deeper or 'give the tuner longer to get ahead of them'}",
        )
    remedy = deeper or "the prefetch is tuned already, so try larger batches"
    return "prefetch", f"although its workers are idle {percent(1 - busy)} of the time", remedy


def _busy(run: Run, totals: Totals) -> DataWarning:
    """Loading itself is too slow."""
    each = duration(ratio(totals.wall, totals.loaded))
    name: Bottleneck
    if totals.collate + totals.pack > totals.read:
        name, cause = "collate", f"a batch takes {each} to load, more to collate than to read"
        cheaper = "smaller samples (or a cheaper collate_fn)"
    elif totals.asleep > totals.cpu:
        name, cause = "storage", f"a batch takes {each} to load, mostly waiting on storage"
        cheaper = "faster storage"
        if run.settings and run.settings.kind == "thread":
            cause += " or the GIL"
    else:
        name, cause = "cpu", f"a batch takes {each} to load, mostly computing"
        cheaper = "cheaper decoding and augmentation"

    choices = run.choices
    crowded = name != "storage" and ratio(totals.runnable, totals.wall) > CROWDED
    if crowded:
        cores = "the workers' machines are" if choices.remote else "every core is"
        remedy = f"{cores} busy, so only more cores or {cheaper} would help"
    elif choices.lanes and run.workers >= choices.lanes:
        lanes = "single lane" if choices.lanes == 1 else f"{choices.lanes} lanes"
        more = "a higher, fixed num_workers" if choices.drop_in else "more lanes="
        return (
            "lanes",
            f"because the stream's {lanes} can't keep up ({cause})",
            f"{more} would help, if the dataset splits itself by get_worker_info()",
        )
    elif choices.workers is not None:
        remedy = f'the worker count is fixed, so try num_workers="auto", or else {cheaper}'
    elif run.limit in _LIFT:
        remedy = f"{_LIFT[run.limit]} or {cheaper} would help"
    elif run.limit:
        remedy = f"the tuner has stopped ({run.limit}), so try {cheaper}"
    else:
        remedy = f"{cheaper} would help"
    return name, f"because {cause}", remedy
