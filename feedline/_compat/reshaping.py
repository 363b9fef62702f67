"""Goes on with a stock sampler's epoch in another batch size or on another number of ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from feedline._compat.sampler_state import SamplerState, States
from feedline._compat.undivided import undivided
from feedline._system.ranks import Shard
from feedline.samplers._key_lists import checksum_of
from feedline.samplers._order import Batches, Unreplayable


class Earlier(NamedTuple):
    """The part of the epoch that the job delivered before it last changed its shape."""

    keys: int  # over all ranks
    first_world: int
    # The last step's number of keys, and one rank's checksum of its share, which a replay checks.
    stride: int
    shard: tuple[int, int]
    checksum: int


def in_this_shape(
    sampler: Any, batched: bool, cursor: States, saved: Mapping[str, Any], change: str
) -> States:
    """The rest of the epoch is cut from the order of all ranks, after the keys delivered."""
    if not (step := cursor["step"]):
        return cursor
    earlier, world = cursor.get("earlier"), saved["world_size"]
    has_batches_as_keys = not batched and saved["batch_size"] is not None
    if has_batches_as_keys or undivided(sampler, batched, world) is None:
        raise ValueError(
            f"Can't resume within an epoch, because {change}, and the loader can't tell which "
            f"samples {SamplerState(sampler).name} has left. Use a checkpoint that was taken "
            "between two epochs, or keep the batch size and the number of ranks as they were."
        )
    is_per_rank = not getattr(sampler, "split_batches", False)
    stride = (saved["batch_size"] or 1) * (world if is_per_rank else 1)
    keys, first_world = Earlier(*earlier)[:2] if earlier else (0, world)
    shard = (cursor["rank"] if world > 1 else 0, world)
    return {
        **cursor,
        "step": 0,
        "checksum": 0,
        "serial": cursor.get("serial", 0) + step,
        "earlier": Earlier(keys + step * stride, first_world, stride, shard, cursor["checksum"]),
    }


def rest_of_epoch(sampler: Any, batched: bool, earlier: Earlier) -> Iterator[Batches]:
    """This rank's batches of the keys that the earlier shapes have left."""
    whole = undivided(sampler, batched, earlier.first_world)
    assert whole is not None
    keys, shard = iter(whole.keys), Shard(*earlier.shard)
    last = list(islice(keys, earlier.keys - earlier.stride, earlier.keys))
    is_checked = len(last) == earlier.stride and shard.rank < shard.world
    if is_checked and checksum_of([whole.share(last, shard)], 0) != earlier.checksum:
        raise unreplayable(type(sampler).__name__)
    if SamplerState(sampler).length() is None:
        yield from ([batch] for batch in whole.batches(keys))
    else:
        yield list(whole.batches(keys))


def unreplayable(name: str) -> Unreplayable:
    return Unreplayable(
        f"Can't resume: when {name} was read again, it gave other keys than in the saved run. "
        "Give it a random generator of its own, or state_dict() and load_state_dict()."
    )
