"""Reads batches of a stream, for whichever lanes this worker hosts."""

from __future__ import annotations

import copy
import importlib
import inspect
import io
import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any

import numpy as np

from feedline._attributes import reachable
from feedline._autotune.measures import Kind
from feedline._context import WorkerInfo, current
from feedline._errors import summary, user_errors
from feedline._seeding import HeldGenerators, batch_entropy, derive
from feedline._transport.sinks import Sink
from feedline._workers.cells import NO_ROW, ROW, Cells
from feedline._workers.identity import FrameworkIdentity
from feedline._workers.orders import HeldOrders
from feedline._workers.reader import BatchFailed, Reader
from feedline._workers.tasks import Item, Job, Note, Task

_END: Any = object()
_MOST_SKIPS_IN_A_ROW = 1000

# The frameworks can show only one lane at a time, so threads take turns to be seen.
_identity_lock = threading.RLock()


class Lane:
    """One copy of the dataset, and where its stream has got to."""

    def __init__(self, info: WorkerInfo) -> None:
        self.info, self.identity = info, FrameworkIdentity(info)
        self.iterator: Iterator[Any] | None = None
        self.ended = True
        self.first_state: bytes | None = None  # An epoch starts from it, wherever the last stopped.
        self.orders = HeldOrders()  # as the last epoch found them
        self.drawn = 0  # samples, since the stream's start
        self.buffer: list[Any] = []
        self.shuffler = random.Random(0)


class LaneReader(Reader):
    def __init__(self, job: Job, kind: Kind, worker: int, cells: Cells) -> None:
        assert job.stream is not None
        for module in job.stream.imports:
            importlib.import_module(module)
        super().__init__(job, kind, worker, cells)
        self._shape = job.stream
        self._lanes: dict[int, Lane] = {}

    def _load(self, task: Task, position: int, sink: Sink) -> Item | None:
        opening = task.resume is not None and position == task.start
        if opening and task.lane not in self._lanes:
            self._add_lane(task)
        lane = self._lanes.get(task.lane)
        if lane is None or (lane.ended and not opening):
            return None
        with self._seen_as(lane, opening):
            for at, row, why in task.fatal:
                if at == position:
                    lane.ended = True
                    where = f"batch {at}" if row < 0 else f"sample {row}"
                    raise BatchFailed(RuntimeError(why), f"at {where} of lane {task.lane}")
            if opening:
                self._open(lane, task)
            start = perf_counter()
            samples, keys, note = self._read_batch(lane, task, position)
            self._read += perf_counter() - start
            if not samples:
                return (None, 0, note) if note.skipped else None
            if self._shape.stateful and not lane.ended:
                note.state = self._state_of(lane)
            if self._shape.split.world > 1:  # The stream is common to all ranks; mixup isn't.
                self._seed(derive(current.entropy or 0, self._shape.split.rank))
            return self._collate(samples, keys, sink), len(samples), note

    def _seen_as(self, lane: Lane, opening: bool) -> ExitStack:
        stack = ExitStack()
        if self._kind == "inline" and self._job.seed_worker is not None:
            return stack  # A framework's own loader shows no worker there.
        current.info = lane.info
        if self._kind == "process":
            lane.identity.show()
        elif self._shape.lanes > 1 and (opening or not self._traits.thread_safe):
            stack.enter_context(_identity_lock)
            stack.enter_context(lane.identity)
        return stack

    def _add_lane(self, task: Task) -> None:
        assert task.resume is not None
        dataset, job = self._job.dataset, self._job
        ours = job.seed_worker is None  # Or else a framework's rules apply.
        shared = self._kind != "process" and (
            self._shape.lanes > 1 or (ours and job.worker_init_fn)
        )
        if task.resume.own_copy or shared:
            try:
                dataset = _copy_for_lane(dataset)
            except user_errors() as error:
                where = f"while copying the dataset for lane {task.lane}"
                raise BatchFailed(error, where) from None
        elif ours and self._kind != "process" and self._shape.stateful:
            with suppress(Exception):  # As under a fork, the trainer's object keeps its place.
                dataset = _copy_for_lane(dataset)
        lane = Lane(
            WorkerInfo(task.lane, self._shape.lanes, self._own_seed(task, task.lane), dataset)
        )
        if self._kind != "inline" or job.seed_worker is None:
            with self._seen_as(lane, opening=True):
                self._initialise(lane.info)
        if ours and self._shape.stateful:
            with suppress(BatchFailed):  # Some have no state until they are read.
                lane.first_state = self._state_of(lane)
        self._lanes[task.lane] = lane

    def _open(self, lane: Lane, task: Task) -> None:
        assert task.resume is not None
        job, dataset, state = self._job, lane.info.dataset, task.resume.state
        rewind = lane.first_state if lane.iterator is not None else None
        lane.iterator, lane.buffer, lane.drawn, lane.ended = None, [], 0, True
        lane.shuffler.seed(derive(task.seed, "buffer", job.rank, task.epoch, task.lap, task.lane))
        if job.seed_worker is None:  # Persistent workers must show what new ones would.
            lane.orders.restore()
            lane.orders = HeldOrders(dataset)
            seed = self._own_seed(task, task.lane)
            lane.info = WorkerInfo(task.lane, self._shape.lanes, seed, dataset)
            lane.identity = FrameworkIdentity(lane.info)
            current.info = lane.info
            if self._kind == "process":
                lane.identity.show()
        try:
            if rewind is not None:
                dataset.load_state_dict(pickle.loads(rewind))
            if self._shape.seed_held:
                # Alike in all lanes: those that shuffle files and then divide them must agree.
                HeldGenerators(dataset).seed(derive(task.seed, "held", task.epoch, task.lap))
            if task.announce:
                self._seed(derive(task.seed, "set_epoch", task.epoch))
                dataset.set_epoch(task.epoch)
            if state is not None:
                dataset.load_state_dict(pickle.loads(state))
        except user_errors() as error:
            raise BatchFailed(error, f"while opening lane {task.lane}") from None
        lane.ended = False
        if state is None:
            self._replay(lane, task)
        else:
            lane.drawn = task.start * self._shape.batch_size * self._shape.split.world

    def _replay(self, lane: Lane, task: Task) -> None:
        for position in range(task.start):
            try:
                samples = self._read_batch(lane, task, position)[0]
            except BatchFailed:
                continue  # The loop has seen this error.
            if not samples:
                error = RuntimeError(f"The stream had {task.start} batches, and now has {position}")
                raise BatchFailed(error, f"while replaying lane {task.lane}")

    def _read_batch(self, lane: Lane, task: Task, position: int) -> tuple[Any, Any, Note]:
        """This rank's samples, their numbers in the stream, and a note."""
        shape, note = self._shape, Note()
        key = self._key(task.seed, "lane", self._job.rank, task.lap)
        self._seed(batch_entropy(key, task.epoch, position * shape.lanes + task.lane))
        (rank, world), wanted = shape.split, shape.batch_size * shape.split.world
        draw = self._draw_shuffled if shape.shuffle_buffer else self._draw
        mine, latest, count = [], None, 0
        while count < wanted and (entry := draw(lane, note)) is not _END:
            if count % world == rank:
                mine.append(entry)
            latest, count = entry, count + 1
        self._cell[ROW] = NO_ROW
        if count < wanted:
            lane.ended = note.last = True
            if shape.drop_last:
                mine = []
            elif len(mine) * world < count:
                mine.append(latest)
                note.padding = 1
        return [entry[1] for entry in mine], [entry[0] for entry in mine], note

    def _draw(self, lane: Lane, note: Note) -> Any:
        """The stream's next (number, sample), or _END."""
        failure = None
        for _ in range(_MOST_SKIPS_IN_A_ROW):
            self._cell[ROW] = number = lane.drawn
            lane.drawn += 1
            try:
                if lane.iterator is None:
                    lane.iterator = iter(lane.info.dataset)
                sample = next(lane.iterator, _END)
            except user_errors() as error:
                failure = error, f"at sample {number} of lane {lane.info.id}"
                if lane.iterator is None or _ended_a_generator(error):
                    lane.ended = True
                if lane.ended or not self._job.skip_errors:
                    break
                note.skipped.append((NO_ROW, number, summary(error)))
                continue
            if sample is not _END:
                return number, sample
            lane.iterator = iter(())
            if failure is None:
                return _END
            # The error may be what ended it, as it ends an islice.
            failure = failure[0], f"{failure[1]}, after which the stream gave nothing more"
            break
        assert failure is not None
        raise BatchFailed(*failure)

    def _draw_shuffled(self, lane: Lane, note: Note) -> Any:
        buffer = lane.buffer
        while len(buffer) < self._shape.shuffle_buffer:
            if (entry := self._draw(lane, note)) is _END:
                break
            buffer.append(entry)
        if not buffer:
            return _END
        at = int(lane.shuffler.random() * len(buffer))  # random() alone is stable across versions.
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        return buffer.pop()

    def _state_of(self, lane: Lane) -> bytes:
        try:
            return pickle.dumps(lane.info.dataset.state_dict(), 5)
        except user_errors() as error:
            raise BatchFailed(error, "in the dataset's state_dict()") from None


def _ended_a_generator(error: BaseException) -> bool:
    """Whether it came straight out of one, perhaps through map or chain. The rest is then lost."""
    below = error.__traceback__.tb_next if error.__traceback__ else None
    return below is not None and bool(below.tb_frame.f_code.co_flags & inspect.CO_GENERATOR)


def _copy_for_lane(dataset: Any) -> Any:
    """A deep copy that shares large arrays, and opens files afresh."""
    memo: dict[int, Any] = {}
    for _, value in reachable(dataset):
        if isinstance(value, np.ndarray) and value.nbytes > 1 << 20:
            memo[id(value)] = value
        elif isinstance(value, io.IOBase):
            from feedline._transport.shipment import reduce_file

            if reduced := reduce_file(value):
                memo[id(value)] = reduced[0](*reduced[1])
    return copy.deepcopy(dataset, memo)
