"""Words the remedies in the report, leaving out those that this loader has or can't have."""

from __future__ import annotations

from feedline._report.history import Run
from feedline._system.units import size

# What to change, for each limit that can stop the tuner from adding workers.
_LIMITS = {
    "cores": "every core is in use, so more cores",
    "room in the cluster": "the cluster has no room for more workers, so a larger cluster",
    "open files": "each worker needs open files, so a higher `ulimit -n`",
    "max_workers": "the number of workers has reached max_workers, so a higher max_workers",
    "the default max_workers": "the number of workers has reached its default limit, so a higher"
    " max_workers",
}


def more_workers_or(cheaper: str, run: Run, are_cores_full: bool) -> str:
    """Say how to get more workers, if that can help, and then offer `cheaper` loading."""
    choices = run.choices
    if are_cores_full:
        cores = "the workers' machines are" if choices.remote else "every core is"
        return f"{cores} busy, so only more cores or {cheaper} would help"
    if choices.workers is not None:
        return f'the worker count is fixed, so try num_workers="auto", or else {cheaper}'
    if run.limit in _LIMITS:
        return f"{_LIMITS[run.limit]} or {cheaper} would help"
    if run.limit:
        return f"the tuner has stopped adding workers ({run.limit}), so try {cheaper}"
    return f"{cheaper} would help"


def more_memory(run: Run) -> str:
    return "a higher memory_limit" if run.limit == "memory_limit" else "more memory"


def free_gil(run: Run) -> str:
    if "process" in run.choices.kinds:
        return "less work in Python for each sample would help"
    if run.choices.drop_in and run.choices.workers == 1:  # Paddle's loader without workers
        return 'worker processes would help, so try num_workers="auto" in place of the thread'
    return 'worker_mode="process" would help'


def more_lanes(run: Run) -> str:
    more = "a higher, fixed num_workers" if run.choices.drop_in else "a higher lanes="
    return f"{more} would help, if the dataset splits itself by get_worker_info()"


def deeper_prefetch(run: Run) -> str:
    """Return an empty string if the tuner is free to load further ahead by itself."""
    if run.choices.prefetch_factor is not None:
        return "a larger prefetch_factor would let the workers get further ahead"
    if run.is_short_of_memory:
        return f"{more_memory(run)} would let the workers get further ahead"
    return ""


def quicker_start(run: Run) -> str:
    if run.epoch_count == 1:
        return "that share falls as the run goes on"
    if not run.choices.persistent:
        return "persistent_workers=True would keep the workers between epochs"
    if run.context.could_overlap_epochs:
        return "overlap_epochs=True would start on each epoch before the last one has ended"
    return "only longer epochs or a quicker first batch would help"


def cheaper_collation(run: Run) -> str:
    return (
        "a cheaper collate_fn"
        if run.context.has_collate_fn
        else "smaller samples with fewer fields"
    )


def cache(run: Run) -> str:
    """Return an empty string unless a cache would fit and help."""
    if not run.bytes_to_cache:
        return ""
    return (
        f"; the samples seem to fit in memory (about {size(run.bytes_to_cache)}), so a"
        " CachedDataset under the augmentation would speed up every epoch after its first"
    )
