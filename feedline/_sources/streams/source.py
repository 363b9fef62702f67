"""Decides a stream's shape, with what we know of Hugging Face's and webdataset's."""

from __future__ import annotations

import importlib.util
import sys
import warnings
from collections.abc import Collection, Iterator
from types import GeneratorType
from typing import Any, NamedTuple

from feedline._loader.options import Options
from feedline._sources.job import StreamShape
from feedline._system.attributes import reachable
from feedline._system.checks import require
from feedline._system.ranks import ALONE, Shard, detect
from feedline.datasets._mixed import MixedDataset
from feedline.datasets._mixer import is_stateful
from feedline.datasets._traits import is_ours

DEFAULT_LANES = 4
DEFAULT_SHUFFLE_BUFFER = 1000

_ADVICE = "Pass an object whose __iter__ starts the stream afresh."


class _Habits(NamedTuple):
    """The defaults are those of a stream that we know nothing about."""

    known: bool = False  # It asks torch for its lane, and looks after its own generators.
    lanes: int = 1  # the most that it can divide itself over
    splits_ranks: bool = False


def is_one_shot(dataset: Any) -> bool:
    """Whether it is an iterator whose `__iter__` certainly doesn't take it back to its start."""
    if not isinstance(dataset, Iterator):
        return False
    code = getattr(type(dataset).__iter__, "__code__", None)
    resets = code is not None and bool(code.co_names)  # A bare `return self` names nothing.
    return not (resets or any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__))


def _never_restarts(dataset: Any) -> bool:
    """An iterator written in Python may yet reset itself when it ends."""
    return is_one_shot(dataset) and not hasattr(type(dataset).__next__, "__code__")


def check_another_pass(dataset: Any, options: Options, kinds: Collection[str]) -> None:
    if not _never_restarts(dataset):
        return
    if "process" in kinds and not options.persistent_workers:
        raise RuntimeError(
            f"A worker has read its own copy of this iterator, so another pass would repeat it. "
            f"{_ADVICE}"
        )
    if isinstance(dataset, GeneratorType) and dataset.gi_frame is None:
        warnings.warn(f"This epoch is empty: the generator was used up. {_ADVICE}", stacklevel=4)


def check_resumable(dataset: Any, epoch: int) -> None:
    if epoch and _never_restarts(dataset):
        raise ValueError(
            f"Can't resume in epoch {epoch}: the dataset is an iterator, and the checkpoint "
            f"doesn't say how much of it earlier epochs read. {_ADVICE}"
        )


def shape_of(dataset: Any, options: Options, shard: Shard) -> StreamShape:
    habits = _habits(dataset, shard.world)
    lanes = options.lanes or min(DEFAULT_LANES, habits.lanes)
    if lanes > 1 and is_one_shot(dataset):
        raise ValueError(f"lanes={lanes} needs a copy of the dataset each, but it is an iterator")
    if lanes > 1 and habits.known:
        require("torch.utils.data", "torch")
    buffer = (options.shuffle_buffer or DEFAULT_SHUFFLE_BUFFER) if options.shuffle else 0
    # Ranks that divide a stream themselves rely on its generators agreeing, and our seeds may not.
    ours_to_seed = not habits.known and (options.shard is not None or detect() == ALONE)
    # With a fixed count, the drop-ins keep what a pass leaves behind, as the frameworks do.
    copied = not is_one_shot(dataset) and (options.own_globals or options.fixed_workers is None)
    return StreamShape(
        lanes=lanes,
        batch_size=options.batch_size or 1,
        drop_last=options.drop_last,
        shuffle_buffer=buffer,
        split=ALONE if habits.splits_ranks else shard,
        stateful=not buffer and is_stateful(dataset) and has_complete_state(dataset),
        seed_held=ours_to_seed and options.own_globals,
        copied=copied,
        restarts=copied and bool(options.persistent_workers or options.steps_per_epoch),
        imports=tuple(m for m in ("torch", "paddle") if lanes > 1 and m in sys.modules),
    )


def length_of(dataset: Any, shape: StreamShape) -> int | None:
    """Batches per epoch. With several lanes it depends on how the dataset divides itself."""
    if shape.lanes > 1:
        return None
    try:
        full, rest = divmod(len(dataset), shape.batch_size * shape.split.world)
    except (TypeError, NotImplementedError, RuntimeError):  # Paddle's base raises the last.
        return None
    return full + bool(rest and not shape.drop_last)


def has_complete_state(dataset: Any) -> bool:
    # Hugging Face's state leaves out what is in a shuffle buffer, which resuming would then lose.
    parts = reachable(dataset) if "datasets" in sys.modules else ()
    return all(type(part).__name__ != "BufferShuffledExamplesIterable" for _, part in parts)


def _habits(dataset: Any, world: int) -> _Habits:
    if _is_a(dataset, "datasets", "IterableDataset"):
        split = dataset._distributed
        ranks = split.world_size if split and not dataset.num_shards % split.world_size else 1
        return _known(dataset.num_shards // ranks, split is not None)
    if _is_a(dataset, "webdataset", "DataPipeline"):
        stages = {getattr(stage, "__name__", "") for stage in dataset.pipeline}
        source = dataset.pipeline[0] if dataset.pipeline else None
        resampled = type(source).__name__ == "ResampledShards"  # Each rank draws its own.
        by_node = "split_by_node" in stages
        # with_epoch counts samples per lane.
        by_lane = "split_by_worker" in stages and dataset.nsamples <= 0
        shards = len(getattr(source, "urls", ())) // (max(world, detect().world) if by_node else 1)
        return _known(shards if by_lane else 1, by_node or resampled)
    if isinstance(dataset, MixedDataset) and is_ours(dataset, "__iter__"):
        parts = [_habits(part, world) for part in dataset.datasets]
        if len({part.splits_ranks for part in parts}) > 1 and world > 1:
            raise ValueError("shard= can't split a mixture in which only some streams are split")
        known, splits_ranks = any(part.known for part in parts), parts[0].splits_ranks
        return _Habits(known, min(part.lanes for part in parts), splits_ranks)
    return _Habits()


def _known(lanes: int, splits_ranks: bool) -> _Habits:
    return _Habits(True, max(1, lanes) if importlib.util.find_spec("torch") else 1, splits_ranks)


def _is_a(dataset: Any, module: str, name: str) -> bool:
    return isinstance(dataset, getattr(sys.modules.get(module), name, ()))
