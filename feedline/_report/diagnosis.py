"""Says in one sentence why the loop waits, and what would help."""

from __future__ import annotations

from feedline._report.caches import cache_notes
from feedline._report.history import Period, Run, ratio
from feedline._report.schema import Bottleneck
from feedline._system.units import count, duration, percent, size

Diagnosis = tuple[Bottleneck, str, str]  # the bottleneck, its cause and its remedy

FED = 0.05  # A loop that waits for less than this share of its time has little to gain.
BUSY = 0.6  # If workers are busy for less than this share, there are enough of them.
CROWDED = 0.2  # Workers that wait for a core for this share have run out of cores.
GROWTH = 32 << 20

# This says what to do about each thing that can stop the tuner from adding workers.
_REMEDIES = {
    "cores": "every core is in use, so more cores",
    "room in the cluster": "the cluster has no room for more workers, so a larger cluster",
    "memory": "no more workers fit in memory, so more memory",
    "memory_limit": "no more workers fit, so a higher memory_limit",
    "max_workers": "the pool is at its cap, so a higher max_workers",
    "the default max_workers": "the pool is at its default cap, so a higher max_workers",
}


def diagnose(run: Run) -> tuple[Bottleneck, str]:
    """Return the bottleneck and one sentence about it, judged on the later half of the run."""
    totals = run.later_half
    if not totals.batches:
        return "unknown", "No batch has been delivered yet, so there is nothing to judge."
    changed = abs(totals.wait_fraction - run.totals.wait_fraction) > 0.01
    waits = f"The loop {'now ' * changed}waits for data {percent(totals.wait_fraction)} of the time"
    if totals.wait_fraction < FED:
        return "step", f"{waits}, so the training step sets the pace and loading needs no change."
    name, cause, remedy = _in_trainer(run, totals) or _idle(run, totals) or _busy(run, totals)
    if name in ("cpu", "storage") and run.bytes_to_cache:
        remedy += (
            f"; the samples would fit in memory (about {size(run.bytes_to_cache)}), so a"
            " CachedDataset under the augmentation would read each only once"
        )
    return name, f"{waits}, {cause}; {remedy}."


def notes(run: Run) -> list[str]:
    """List what deserves attention whether or not the loop waits."""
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
    first, peak, totals = run.first_worker_bytes, run.peak_worker_bytes, run.totals
    # A worker needs room for a few batches' samples. A leak or a copied list keeps on growing.
    expected = GROWTH + 4 * ratio(totals.nbytes, totals.loaded)
    if run.memory_rises >= 3 and peak - first > expected:
        found.append(
            f"A worker's private memory grew from {size(first)} to"
            f" {size(peak)} as it read. A dataset's large list of Python objects is"
            " copied into every worker as it is read: keep it in a feedline.datasets.SharedList"
            " or a NumPy array. A cache in the dataset grows in the same way."
        )
    return found + [note for cache in run.caches for note in cache_notes(cache)]


def _in_trainer(run: Run, totals: Period) -> Diagnosis | None:
    """Explain waiting that more or faster workers would not remove."""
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


def _idle(run: Run, totals: Period) -> Diagnosis | None:
    """Explain why the loop waits although its workers have time to spare."""
    busy = ratio(totals.wall, totals.worker_seconds)
    if not run.workers or busy >= BUSY:
        return None
    if run.choices.prefetch_factor is not None:
        deeper = "a larger prefetch_factor, or None to have it tuned, would help"
    elif run.limit in ("memory", "memory_limit"):
        deeper = "more memory, or a higher memory_limit, would allow deeper prefetching"
    else:
        deeper = ""
    slowest = next((sample for sample in run.slowest if not sample["warming_up"]), None)
    if slowest and slowest["seconds"] > 3 * ratio(totals.wall, totals.loaded):
        return (
            "stragglers",
            f"because a few slow samples hold up the batches behind them (sample"
            f" {slowest['index']!r} took {duration(slowest['seconds'])})",
            f"speed those up, or else {deeper or 'give the tuner longer to get ahead of them'}",
        )
    remedy = deeper or "the prefetch is tuned already, so try larger batches"
    return "prefetch", f"although its workers are idle {percent(1 - busy)} of the time", remedy


def _busy(run: Run, totals: Period) -> Diagnosis:
    """Explain why loading itself is too slow."""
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
    elif run.limit in _REMEDIES:
        remedy = f"{_REMEDIES[run.limit]} or {cheaper} would help"
    elif run.limit:
        remedy = f"the tuner has stopped ({run.limit}), so try {cheaper}"
    else:
        remedy = f"{cheaper} would help"
    return name, f"because {cause}", remedy
