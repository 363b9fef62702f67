"""What we know of the streams of Hugging Face's `datasets` and of `webdataset`.

This is the only module that uses their private names. It was checked against datasets 5.2 and
webdataset 1.0. If a name is gone, the stream is treated as one that we know nothing about.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from feedline._system.attributes import reachable
from feedline._system.ranks import detect


def division_of(stream: Any) -> tuple[Callable[[int], int], bool] | None:
    """The stream's `max_lanes` and `splits_ranks` traits, or None if it is of another library."""
    if _is_a(stream, "datasets", "IterableDataset") and hasattr(stream, "_distributed"):
        split = stream._distributed
        ranks = split.world_size if split and not stream.num_shards % split.world_size else 1
        return lambda world: _usable(stream.num_shards // ranks), split is not None
    if _is_a(stream, "webdataset", "DataPipeline"):
        stages = {getattr(stage, "__name__", "") for stage in stream.pipeline}
        source = stream.pipeline[0] if stream.pipeline else None
        by_node = "split_by_node" in stages

        def max_lanes(world: int) -> int:
            # `with_epoch` counts the samples of each lane, so more lanes would give more samples.
            if "split_by_worker" not in stages or stream.nsamples > 0:
                return 1
            ranks = max(world, detect().world) if by_node else 1
            return _usable(len(getattr(source, "urls", ())) // ranks)

        # With `ResampledShards`, each rank draws its own shards.
        return max_lanes, by_node or type(source).__name__ == "ResampledShards"
    return None


def has_shuffle_buffer(stream: Any) -> bool:
    """Hugging Face's state leaves out the samples in a shuffle buffer, so resuming loses them."""
    parts = reachable(stream) if "datasets" in sys.modules else ()
    return any(type(part).__name__ == "BufferShuffledExamplesIterable" for _, part in parts)


def forget_loaded_state(stream: Any) -> None:
    """Hugging Face's streams would start from a loaded state in every later pass too."""
    if getattr(stream, "_starting_state_dict", None):
        stream.load_state_dict(None)


def _usable(lanes: int) -> int:
    """These streams ask torch for their lane, so without torch they can have only one."""
    return max(1, lanes) if importlib.util.find_spec("torch") else 1


def _is_a(stream: Any, module: str, name: str) -> bool:
    return isinstance(stream, getattr(sys.modules.get(module), name, ()))
