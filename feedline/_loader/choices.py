"""What the user and the dataset leave for the tuner to choose."""

from __future__ import annotations

from typing import Any

from feedline._autotune.measures import Choices, Kind
from feedline._batches.collate import is_plain
from feedline._batches.tensors import on_accelerator
from feedline._loader.options import Options
from feedline._sources.job import StreamShape
from feedline._sources.streams.source import is_one_shot
from feedline._system.attributes import reachable
from feedline.datasets._blocks import in_blocks
from feedline.datasets._traits import traits

_MOST_INLINE_WINDOWS = 4


def choices_for(dataset: Any, options: Options, stream: StreamShape | None) -> tuple[Choices, str]:
    """And the reason, if loading has to be inline though the user didn't ask for that."""
    known, workers = traits(dataset), options.fixed_workers
    reason = _why_only_inline(dataset) if may_force_inline(options) else ""
    plain = is_plain(options.collate_fn)
    kinds: list[Kind] = []
    if options.executor is not None:
        kinds = ["remote"]
    elif reason or 0 in (workers, options.max_workers):
        kinds = ["inline"]
    else:
        if workers is None and _suits_inline(dataset, options):
            kinds.append("inline")
        # A collate_fn may draw from the global generators, and lanes show through a global.
        suits_threads = known.thread_safe and plain and not (stream and stream.lanes > 1)
        if options.worker_mode == "thread" or (options.worker_mode == "auto" and suits_threads):
            kinds.append("thread")
        only_copies = known.views and kinds == ["inline", "thread"]
        if options.worker_mode != "thread" and not only_copies:
            kinds.append("process")
    # Without workers, a batch is read when it is asked for, as in a plain loop.
    singly = kinds == ["inline"] or options.in_turn or not options.in_order
    choices = Choices(
        kinds=tuple(kinds),
        workers=workers,
        prefetch_factor=options.prefetch_factor,
        max_workers=options.max_workers,
        memory_limit=options.memory_limit,
        max_group=1 if singly else None,
        lanes=stream.lanes if stream else None,
        own_groups=in_blocks(dataset),
        persistent=options.persistent_workers,
        drop_in=not options.own_globals,
    )
    return choices, reason and f"loading inline: {reason}"


def _suits_inline(dataset: Any, options: Options) -> bool:
    """Whether to consider doing without workers, if the user hasn't asked for that."""
    # There would be no timeout, and nothing for worker_init_fn to set up.
    if options.timeout or options.worker_init_fn or not traits(dataset).inline_safe:
        return False
    # The loop would have to stop again and again, to decode another large window.
    return not (in_blocks(dataset) and len(dataset) > _MOST_INLINE_WINDOWS * dataset._window_rows())


def may_force_inline(options: Options) -> bool:
    free = options.fixed_workers is None and options.worker_mode == "auto"
    return free and not options.timeout and options.executor is None


def _why_only_inline(dataset: Any) -> str:
    if is_one_shot(dataset):
        return "the dataset is an iterator, and a worker would only advance its own copy"
    for path, value in reachable(dataset):
        if on_accelerator(value):
            return f"{path} is on an accelerator, which workers stay off"
    return ""
