"""Words the remedies in the report, leaving out those that this loader has or can't have."""

from __future__ import annotations

from feedline._report.history import Period, Run, ratio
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
    if run.context.rules_out_workers:
        return f"workers can't share out this dataset, so only {cheaper} would help"
    if choices.workers is not None:
        return f'the worker count is fixed, so try num_workers="auto", or else {cheaper}'
    limit = "max_workers" if choices.max_workers == 0 else run.limit
    if limit in _LIMITS:
        return f"{_LIMITS[limit]} or {cheaper} would help"
    if run.limit:
        return f"the tuner has stopped adding workers ({run.limit}), so try {cheaper}"
    return f"{cheaper} would help"


def more_memory(run: Run) -> str:
    return "a higher memory_limit" if run.limit == "memory_limit" else "more memory"


def free_gil(run: Run) -> str:
    if "process" in run.choices.kinds:
        return "less work in Python for each sample would help"
    if run.context.thread_replaces_inline:
        return 'worker processes would help, so try num_workers="auto" in place of the thread'
    return 'passing worker_mode="process" would help'


def more_lanes(run: Run) -> str:
    choices, more = run.choices, "a higher lanes="
    if choices.drop_in:
        more = "a higher, fixed num_workers"
    elif choices.workers is not None and choices.workers == choices.lanes:
        more += " and num_workers"
    elif choices.max_workers == choices.lanes:
        more += " and max_workers"
    return f"{more} would help, if the dataset splits itself by get_worker_info()"


def deeper_prefetch(run: Run) -> str:
    """Return an empty string if the tuner is free to load further ahead by itself."""
    if run.choices.prefetch_factor is not None:
        return "a larger prefetch_factor would let the workers get further ahead"
    if run.is_short_of_memory:
        return f"{more_memory(run)} would let the workers get further ahead"
    return ""


def quicker_start(run: Run, totals: Period) -> str:
    if run.epoch_count == 1:
        return "that share falls as the run goes on"
    # Even a worker that was kept has to load its first task before the loop can begin.
    task = ratio(totals.wall, totals.loaded) * (run.settings.group if run.settings else 1)
    is_slow_to_start = ratio(totals.startup, totals.epochs) > 1.25 * task
    if is_slow_to_start and not (run.choices.persistent or run.context.ignores_persistence):
        return "passing persistent_workers=True would keep the workers between epochs"
    if run.context.could_overlap_epochs:
        also = "" if run.choices.persistent else " with persistent_workers=True"
        return f"if no sample changes between epochs, overlap_epochs=True{also} would load it early"
    return "longer epochs or a quicker first batch would help"


def cheaper_collation(run: Run, totals: Period) -> str:
    is_the_users = run.context.has_collate_fn and totals.collate > totals.pack
    return "a cheaper collate_fn" if is_the_users else "smaller samples with fewer fields"


def cheaper_copies(run: Run, totals: Period) -> str:
    if run.context.copies_to == "pinned memory" and run.transport == "shared memory":
        return (
            "try passing your GPU as device=, which copies straight from the workers' shared memory"
        )
    batch = size(ratio(totals.nbytes, totals.loaded))
    return f"fewer arrays, or fewer bytes than the present {batch} a batch, would help"


def cheaper_sampling(run: Run) -> str:
    if run.choices.drop_in:  # It has a sampler even if the user passed none.
        return "larger batches would help, or a cheaper sampler if you have written your own"
    return f"{'a cheaper sampler' if run.context.has_sampler else 'larger batches'} would help"


def cache(run: Run) -> str:
    """Return an empty string unless a cache would fit and help."""
    if not run.bytes_to_cache:
        return ""
    return (
        f". The samples seem to fit in memory (about {size(run.bytes_to_cache)}), so a"
        " CachedDataset, used before any augmentation, would speed up later epochs"
    )
