"""A position in an epoch of someone else's sampler."""

from __future__ import annotations

from typing import Any, NamedTuple


class Place(NamedTuple):
    """A position in an epoch, as a checkpoint holds it.

    If it has the state of the sampler or its iterator, resuming loads that. Otherwise resuming
    replays the sampler from the epoch's start.
    """

    step: int = 0
    sampler: Any = None
    iterator: Any = None
    ended: bool = False  # The sampler was run to its end to fill the last batch.
    generators: Any = None  # the states of the sampler's generators as the epoch began
    earlier: int = 0  # the steps that earlier epochs took from a one-shot iterator
    checksum: int = 0  # A replay must give keys with this checksum.
    rank: int = 0  # The checksum is only compared on this rank, since others have other keys.
    told: bool = True  # The loader gave the sampler its epoch, and the user didn't.
    history: Any = None  # the earlier passes of a sampler that changes itself, to replay first
    strides: Any = ()  # the last step and the stride of each earlier shape of the job
    serial: int = 0  # This is added to the batches' numbers, which go on from an earlier shape's.

    @classmethod
    def of_cursor(cls, cursor: Any, sampler_name: str) -> Place:
        later = cls._fields[-4:]  # Older checkpoints lack these.
        if isinstance(cursor, dict) and {*cursor, *later} == set(cls._fields):
            place = cls(**cursor)
            counts = (place.step, place.earlier, place.checksum, place.rank)
            is_counted = all(type(count) is int and count >= 0 for count in counts)
            if is_counted and isinstance(place.generators, dict):
                return place
        raise ValueError(f"The checkpoint's cursor doesn't fit a {sampler_name}: {cursor!r:.200}")
