"""Where a lane's pass starts, when its copy of the stream lives on from one pass to the next.

That is so under torch's and Paddle's rules, without workers or with persistent ones. A resumed run
has a new copy, which has to be brought to where the old one was.
"""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

TO_THE_END = -1


class LaneStart(NamedTuple):
    """How a new copy gets to the start of a pass. The bytes were pickled by our own worker.

    A state that was taken after a pass would not do, because many streams then report their end,
    and start there when that state is loaded. So the earlier pass is ended again in the same way.
    """

    state: bytes | None = None  # The stream's state at some point. None is the very beginning.
    passes: tuple[int, ...] = ()  # the batches read from there: in that pass, and in each later one
    perhaps_last: bytes | None = None  # If the stream ends after this state, that is used instead.
    generators: bytes | None = None  # the random states after all that


class LanePlace(NamedTuple):
    batches: int = 0
    state: bytes | None = None  # the stream's, after the last of those batches
    ended: bool = False
    start: LaneStart | None = None  # None unless the stream's copy lives on
    before: bytes | None = None  # with a `start`, the latest state before `state`
    last_generators: bytes | None = None  # with a `start`, the random states as the lane ended
    strides: Any = ()  # the last batch and the samples per step of each earlier shape of the job

    def next_start(self, is_stateful: bool, may_have_ended: bool = False) -> LaneStart:
        """The start of the following pass, if this one stops here."""
        assert self.start is not None
        state, passes = self.start.state, self.start.passes
        if not (self.batches or self.ended):
            return self.start
        if self.before is not None:
            state, passes = self.before, (TO_THE_END if self.ended else 1,)
        elif is_stateful or self.state or state:
            passes = (*passes, TO_THE_END if self.ended else self.batches)
        perhaps_last = self.state if may_have_ended else None
        return LaneStart(state, passes, perhaps_last, self.last_generators)


def encode(place: LanePlace) -> dict[str, Any]:
    """As values for a checkpoint, which holds no pickle."""
    fields: dict[str, Any] = {
        "batches": place.batches,
        "state": _loaded(place.state),
        "ended": place.ended,
    }
    if place.strides:
        fields["strides"] = place.strides
    if place.start is None:
        return fields
    start = place.start if place.before is None else LaneStart(generators=place.start.generators)
    later = {"before": _loaded(place.before), "last_generators": _loaded(place.last_generators)}
    return {**fields, "start": [_loaded(each) for each in start], **later}


def decode(fields: dict[str, Any]) -> LanePlace:
    start = fields.get("start")
    return LanePlace(
        fields["batches"],
        _pickled(fields["state"]),
        fields["ended"],
        start and LaneStart(_pickled(start[0]), start[1], *map(_pickled, start[2:])),
        _pickled(fields.get("before")),
        _pickled(fields.get("last_generators")),
        fields.get("strides", ()),
    )


def _loaded(value: Any) -> Any:
    return pickle.loads(value) if isinstance(value, bytes) else value


def _pickled(value: Any) -> bytes | None:
    return None if value is None else pickle.dumps(value)
