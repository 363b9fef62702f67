"""An epoch of a stream: its lanes give a batch each in turn, until all have ended."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline._sources.base import EpochKey, TaskQueue, task_ids
from feedline._sources.job import Resume, StreamShape
from feedline._sources.streams import starts
from feedline._sources.streams.starts import LanePlace, LaneStart
from feedline._workers.pool import PendingTask
from feedline._workers.tasks import BatchMetadata, Item, Result, Task


class _Place(NamedTuple):
    step: int
    lap: int
    turn: int
    lanes: tuple[LanePlace, ...]


@dataclass
class _Lane:
    number: int
    taken: LanePlace
    issued: int
    opened: bool = False
    is_lost: bool = False  # The worker that had it open has been replaced.
    pending_tasks: deque[PendingTask] = field(default_factory=deque)


class LaneQueue(TaskQueue):
    pinned = True  # Each lane is read by one worker.
    _turn: int  # the position in `_open` of the lane that gives the next batch
    earlier_epochs: Sequence[tuple[int, ...]] = ()  # the `issued` of those that this one depends on
    to_restore: frozenset[int] = frozenset()  # lanes whose copies are behind a loaded checkpoint
    restores_lost = False  # The run has been resumed, so a new worker can't replay earlier epochs.

    def __init__(
        self,
        shape: StreamShape,
        key: EpochKey,
        cursor: Any,
        steps_per_epoch: int | None,
        in_order: bool,
        replayable: bool,
        lane_starts: Sequence[LaneStart] | None = None,
    ) -> None:
        super().__init__(key)
        self.replayable, self._in_order, self._limit = replayable, in_order, steps_per_epoch
        place = _decode(cursor) if cursor else _start(shape.lanes, 0, 0)
        if lane_starts is not None:
            pairs = zip(place.lanes, lane_starts, strict=True)
            place = place._replace(lanes=tuple(lane._replace(start=own) for lane, own in pairs))
        self._first = self._committed = place
        self._is_stateful, self._is_abandoned = shape.stateful, False
        self.steps = None if steps_per_epoch is None else steps_per_epoch - place.step
        self._go_to(place)
        if any(lane.batches and lane.state is None and not lane.ended for lane in place.lanes):
            why = "is shuffled in a buffer" if shape.shuffle_buffer else "has no full state_dict()"
            warnings.warn(
                f"The stream {why}, so to resume it is replayed: its first {place.step} batches "
                "are read again and dropped. This may take a while.",
                stacklevel=2,
            )

    @property
    def starved(self) -> bool:  # type: ignore[override]
        return not self.finished and not self._open[self._turn].pending_tasks

    @property
    def issued(self) -> tuple[int, ...]:
        """How many batches each lane has been asked for."""
        return tuple(lane.issued for lane in self._lanes)

    def issue(self, group: int, workers: int) -> PendingTask | None:
        if self.finished:
            return None
        in_turn = self._open[self._turn :] + self._open[: self._turn]
        waiting = [lane for lane in in_turn if not _has_run_out(lane)]
        if not waiting:
            return None
        lane = min(waiting, key=lambda lane: len(lane.pending_tasks))
        if self._limit is not None:  # Don't read what the epoch has no room for.
            room = self._limit - self._step - (lane.issued - lane.taken.batches)
            if (group := min(group, room)) <= 0:
                return None
        resume = None if lane.opened else self._resume(lane, workers, lane.is_lost)
        task = Task(next(task_ids), *self.key, lane.issued, group)
        task = task._replace(lane=lane.number, lap=self._lap, resume=resume)
        pending = PendingTask(task, lane.number)
        lane.pending_tasks.append(pending)
        lane.opened, lane.issued = True, lane.issued + group
        self.ahead += 1
        return pending

    def ready(self) -> PendingTask | None:
        while not self.finished:
            if not self._in_order:
                back = (i for i, lane in enumerate(self._open) if _has_result(lane))
                self._turn = next(back, self._turn)
            if not _has_result(lane := self._open[self._turn]):
                break
            pending = lane.pending_tasks[0]
            assert pending.result is not None
            if pending.taken < len(pending.result.items):
                return pending
            self._end(lane)
        return None

    def awaited(self) -> PendingTask | None:
        return None if self.finished or self.starved else self._open[self._turn].pending_tasks[0]

    def take(self, pending: PendingTask) -> tuple[Item, int, Any]:
        assert pending.result is not None
        lane, item = self._open[self._turn], pending.result.items[pending.taken]
        metadata = item[2] or BatchMetadata()
        self.ahead -= pending.taken == 0
        pending.taken += 1
        if pending.taken == pending.task.size:
            lane.pending_tasks.popleft()
        self._step += item[1] > 0 or metadata.error is not None
        self._has_given_samples |= item[1] > 0
        lane.taken = _after(lane.taken, metadata)
        if self._step == self._limit:
            self.finished = True
        if metadata.last:
            self._end(lane)
        else:
            self._turn = (self._turn + 1) % len(self._open)
        turn = self._open[self._turn].number if self._open else 0
        lanes = tuple(lane.taken for lane in self._lanes)
        return item, metadata.padding, _Place(self._step, self._lap, turn, lanes)

    def commit(self, mark: _Place) -> None:
        self._committed = mark

    def cursor(self) -> Any:
        return _encode(self._committed)

    def abandon(self) -> None:
        self._is_abandoned = True

    def unrestored(self) -> frozenset[int]:
        """The lanes that are still behind the checkpoint, as this pass has not read them."""
        pairs = zip(self._lanes, self._first.lanes, strict=True)
        return self.to_restore - {lane.number for lane, first in pairs if lane.taken != first}

    def next_starts(self) -> list[LaneStart]:
        """Where each lane's next pass starts, if this one stops here."""
        is_over = self.finished and not self._is_abandoned  # A lane's end is never committed.
        places = [lane.taken for lane in self._lanes] if is_over else self._committed.lanes
        return [place.next_start(self._is_stateful) for place in places]

    def pending_tasks(self) -> list[PendingTask]:
        return [pending for lane in self._open for pending in lane.pending_tasks]

    def drop_pending(self) -> None:
        for lane in self._open:
            lane.pending_tasks.clear()

    def worker_replaced(self, worker: int, workers: int) -> None:
        for lane in self._open:
            if lane.number % workers == worker and not _has_run_out(lane):
                lost = next(
                    (pending for pending in lane.pending_tasks if pending.result is None), None
                )
                lane.opened, lane.is_lost = lost is not None, True
                if lost is not None:
                    lost.task = lost.task._replace(resume=self._resume(lane, workers, True))

    def _resume(self, lane: _Lane, workers: int, is_lost: bool) -> Resume:
        """Tell a worker how to open the lane after the last batch that has come back."""
        state = lane.taken.state
        for pending in lane.pending_tasks:
            if pending.result is not None:
                state = (pending.result.items[-1][2] or BatchMetadata()).state
        earlier = tuple(batches[lane.number] for batches in self.earlier_epochs)
        restores = lane.number in self.to_restore or (is_lost and self.restores_lost)
        start = lane.taken.start if restores else None
        return Resume(state, workers < len(self._lanes) > 1, earlier, start, lane.taken.strides)

    def _go_to(self, place: _Place) -> None:
        self._step, self._lap = place.step, place.lap
        self._lanes = [_Lane(i, lane, lane.batches) for i, lane in enumerate(place.lanes)]
        self._open = [lane for lane in self._lanes if not lane.taken.ended]
        self._turn = next((i for i, lane in enumerate(self._open) if lane.number >= place.turn), 0)
        self._has_given_samples = any(lane.batches for lane in place.lanes)
        self.finished = not self._open or self._step == self._limit

    def _end(self, lane: _Lane) -> None:
        self.ahead -= sum(pending.taken == 0 for pending in lane.pending_tasks)
        lane.pending_tasks.clear()
        lane.taken = _ended(lane.taken)
        del self._open[self._turn]
        if self._open:
            self._turn %= len(self._open)
        elif self._limit in (None, self._step):
            self.finished = True
        elif self._has_given_samples and self.replayable:
            self._go_to(_start(len(self._lanes), self._step, self._lap + 1))
        else:
            self._end_with_shortfall(lane)

    def _end_with_shortfall(self, lane: _Lane) -> None:
        """Make an error the epoch's last item."""
        error = ValueError(
            f"The stream ran out after {self._step} of steps_per_epoch={self._limit} batches, "
            "and gives no more when restarted"
        )
        task = Task(next(task_ids), *self.key, 0, 1)
        lane.pending_tasks.append(
            PendingTask(task, result=Result([(None, 0, BatchMetadata(error, last=True))]))
        )
        self._open, self._turn, self._limit = [lane], 0, None
        self.ahead += 1


def _after(place: LanePlace, metadata: BatchMetadata) -> LanePlace:
    """The lane's place after one more batch."""
    if (start := place.start) is None:
        return LanePlace(place.batches + 1, metadata.state, strides=place.strides)
    if metadata.generators is not None and not metadata.last:
        start = start._replace(generators=metadata.generators)
    last = metadata.generators if metadata.last else None
    before = place.state or place.before
    return LanePlace(place.batches + 1, metadata.state, False, start, before, last, place.strides)


def _ended(place: LanePlace) -> LanePlace:
    before = None if place.start is None else place.state or place.before
    return place._replace(state=None, ended=True, before=before)


def _start(lanes: int, step: int, lap: int) -> _Place:
    return _Place(step, lap, 0, (LanePlace(),) * lanes)


def _decode(cursor: Any) -> _Place:
    lanes = tuple(map(starts.decode, cursor["lanes"]))
    return _Place(cursor["step"], cursor["lap"], cursor["turn"], lanes)


def start_cursor(lanes: Sequence[LaneStart]) -> Any:
    """The cursor of a pass that has yet to begin."""
    return _encode(_Place(0, 0, 0, tuple(LanePlace(start=start) for start in lanes)))


def _encode(place: _Place) -> Any:
    return {**place._asdict(), "lanes": list(map(starts.encode, place.lanes))}


def _has_result(lane: _Lane) -> bool:
    return bool(lane.pending_tasks) and lane.pending_tasks[0].result is not None


def _ends_its_lane(pending: PendingTask) -> bool:
    if pending.result is None:
        return False
    items = pending.result.items
    return len(items) < pending.task.size or (items[-1][2] or BatchMetadata()).last


def _has_run_out(lane: _Lane) -> bool:
    return any(map(_ends_its_lane, lane.pending_tasks))
