"""The worker's side of a stream: it reads batches from whichever lanes it hosts."""

from __future__ import annotations

import importlib
import inspect
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any

from feedline._autotune.measures import Kind
from feedline._batches.digest import digest
from feedline._random import global_states
from feedline._random.context import WorkerInfo, current
from feedline._random.generators import HeldGenerators, set_states, swapped_in
from feedline._random.seeding import batch_entropy, derive, framework_generators, seed_globals
from feedline._sources.job import DatasetJob
from feedline._sources.reader import BatchFailed, Reader
from feedline._sources.streams.duplicates import DuplicateCheck
from feedline._sources.streams.lane import Lane
from feedline._sources.streams.starts import TO_THE_END, LaneStart
from feedline._system.errors import is_out_of_descriptors, name_samples, summary, user_errors
from feedline._transport.writers import BatchWriter
from feedline._workers.tasks import BatchMetadata, DataWarning, Item, Task
from feedline._workers.worker_status import NO_ROW, ROW, StatusTable
from feedline.datasets._stream_state import start_afresh
from feedline.datasets._traits import is_stateful

_END: Any = object()
_MOST_SKIPS_IN_A_ROW = 1000

# A framework's `get_worker_info` has one answer for all threads, so they have to take turns.
_identity_lock = threading.RLock()


_SAME_EACH_EPOCH = (
    "{} is a random generator that the stream creates as it is read, and it gives the same numbers "
    "in each epoch. To vary them, create it in __init__, or seed it from the epoch."
)


class LaneReader(Reader):
    def __init__(self, job: DatasetJob, kind: Kind, worker: int, statuses: StatusTable) -> None:
        assert job.stream is not None
        for module in job.stream.imports:
            importlib.import_module(module)
        super().__init__(job, kind, worker, statuses)
        self._shape = job.stream
        self._lanes: dict[int, Lane] = {}
        self._dataset_changed = False
        # Under a framework's rules and without worker processes, nothing seeds the generators.
        self._shares_trainers_globals = job.stream.lives_on and kind != "process"
        # A state leaves out the samples that wait in a shuffle buffer.
        self._is_state_enough = job.stream.stateful or not (
            job.stream.shuffle_buffer or is_stateful(self._dataset)
        )
        is_checked = job.is_early_pass and job.stream.lanes > 1
        self._checks_left = 2 * job.stream.lanes if is_checked else 0  # for duplicates

    def _load(self, task: Task, position: int, writer: BatchWriter) -> Item | None:
        opening = task.resume is not None and position == task.start
        if opening:
            current.info = None  # as in the training process's own call of `set_epoch`
            self._dataset_changed |= self._follow_epoch(task)
            if self._shape.copied or task.lane not in self._lanes:
                self._add_lane(task)
        lane = self._lanes.get(task.lane)
        if lane is None or (lane.ended and not opening):
            return None
        with self._seen_as(lane, opening) as stack:
            for at, row, why in task.fatal:
                if at == position:
                    lane.ended = True
                    where = f"batch {at}" if row < 0 else f"sample {row}"
                    raise BatchFailed(RuntimeError(why), f"at {where} of lane {task.lane}")
            if opening:
                self._open(lane, task, stack)
            elif lane.generators:
                stack.enter_context(swapped_in(lane.generators))
            start = perf_counter()
            if self._shares_trainers_globals and position == 0:
                with global_states.recording_draws() as lane.opening_globals:
                    samples, keys, metadata = self._read_batch(lane, task, position)
            else:
                samples, keys, metadata = self._read_batch(lane, task, position)
            self._read += perf_counter() - start
            if not samples:
                is_news = metadata.skipped or self._shape.lives_on
                return self._with_generators(lane, (None, 0, metadata)) if is_news else None
            may_have_state = self._shape.stateful or is_stateful(lane.iterator)
            if may_have_state and self._is_state_enough and not lane.ended:
                metadata.state = self._state_of(lane)
            if self._shape.split.world > 1:  # Ranks share a stream, but not collate_fn's draws.
                self._seed(derive(current.entropy or 0, self._shape.split.rank))
            item = self._collate(samples, keys, writer), len(samples), metadata
            self._found_new_generators()
            for path, _, state, _ in (lane.held and lane.held.look_again()) or ():
                self._findings.append(
                    DataWarning(_SAME_EACH_EPOCH.format(path), digest(state), task.epoch)
                )
            return self._with_generators(lane, item)

    def _with_generators(self, lane: Lane, item: Item) -> Item:
        """A checkpoint needs the random states with which this pass began, or the next will."""
        if self._shape.lives_on and (metadata := item[2]) is not None:
            lane.note_opening_globals()
            metadata.generators = lane.random_states() if lane.ended else lane.first_generators
            lane.first_generators = None
        return item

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
        shape, setter = self._shape, self._job.epoch_setter
        self._lanes.pop(task.lane, None)
        shared = task.resume.own_copy or (self._kind == "thread" and shape.lanes > 1)
        if shared or shape.restarts:
            try:
                setter = setter.with_copy(deep=shared, changed=self._dataset_changed)
            except user_errors() as error:
                where = f"while copying the dataset for lane {task.lane}"
                raise BatchFailed(error, where) from None
        seed = self._own_seed(task, task.lane)
        lane = Lane(WorkerInfo(task.lane, shape.lanes, seed, setter.dataset), setter)
        if self._kind != "inline" or self._job.seed_worker is None:
            with self._seen_as(lane, opening=True):
                self._initialise(lane.info)
        if shape.lives_on and self._kind == "process":
            lane.first_globals = global_states.get_all()
        self._lanes[task.lane] = lane

    def _open(self, lane: Lane, task: Task, stack: ExitStack) -> None:
        assert task.resume is not None
        dataset, state = lane.info.dataset, task.resume.state
        # Under a framework's rules, a pass goes on from the state that the last one left.
        if task.resume.start is not None:
            self._go_to_start(lane, task, task.resume.start)
        elif state is None:
            for batches in task.resume.earlier[lane.passes :]:
                lane.start_over()
                self._replay(lane, task, batches)
        lane.passes = len(task.resume.earlier) + 1
        lane.start_over()
        if self._shape.lives_on:
            lane.first_generators = lane.random_states()
            start_afresh(dataset)
        self._checks_left, lane.duplicates, rank = self._checks_left - 1, None, self._job.rank
        if self._checks_left >= 0 and state is None:
            lane.duplicates = DuplicateCheck(task.lane, self._job.seed_worker is not None)
        lane.shuffler.seed(derive(task.seed, "buffer", rank, task.epoch, task.lap, task.lane))
        try:
            if self._shape.seed_held:
                self._seed_lane(lane, task, stack)
            # Under version 1 the lanes made this call, and so the training process has left it out.
            is_left_out = lane.setter.version_1_epoch == task.epoch and not task.calls
            if (lane.setter.asked_for_lane or is_left_out) and lane.setter.tells_dataset():
                self._seed(derive(task.seed, "set_epoch", task.epoch))
                dataset.set_epoch(task.epoch)
            if state is not None:
                self._seed_batch(task, 0)  # `__iter__` was first called within that batch.
                lane.load(state)
        except user_errors() as error:
            lane.ended = True
            raise BatchFailed(error, f"while opening lane {task.lane}") from None
        if state is not None:
            lane.drawn = task.start * self._shape.batch_size * self._shape.split.world
            return
        with ExitStack() as replay:
            if self._shares_trainers_globals and task.start:
                replay.enter_context(global_states.replaying_draws(lane.opening_globals))
            found = self._replay(lane, task, task.start, task.resume.strides)
        if found < task.start:
            short = RuntimeError(
                f"The stream had {task.start} batches before, but ended after {found} when it was "
                "read again. It has to give the same samples each time."
            )
            raise BatchFailed(short, f"while replaying lane {task.lane}")

    def _go_to_start(self, lane: Lane, task: Task, start: LaneStart) -> None:
        def read(state: bytes | None, batches: int) -> None:
            lane.start_over()
            start_afresh(lane.info.dataset)
            if state is not None:
                lane.load(state)
            self._replay(lane, task, sys.maxsize if batches == TO_THE_END else batches)

        trainers = global_states.get_all() if self._kind != "process" else {}
        try:
            if start.perhaps_last is not None:
                read(start.perhaps_last, 1)
            if task.resume.state is None and not (start.perhaps_last and lane.ended):
                for number, batches in enumerate(start.passes):
                    read(None if number else start.state, batches)
        except user_errors() as error:
            lane.ended = True
            raise BatchFailed(error, f"while restoring lane {task.lane}") from None
        finally:
            global_states.set_all(trainers)
        if start.generators is not None:
            lane.set_random_states(start.generators)
        elif self._kind == "process" and task.epoch:
            # Those states are unknown, and the worker's first ones would repeat its first epoch.
            seed = derive(task.seed, "resumed", self._job.rank, task.epoch, task.lane)
            seed_globals(seed, framework_generators())

    def _seed_lane(self, lane: Lane, task: Task, stack: ExitStack) -> None:
        """Lanes get the same seeds, so that those which shuffle files and divide them agree."""
        setter = lane.setter
        is_old = setter.version_1_epoch == task.epoch
        lane.held = HeldGenerators(as_version_1=is_old, dataset=lane.info.dataset)
        lane.generators = lane.held.states()
        stack.enter_context(swapped_in(lane.generators))
        lane.held.seed(derive(task.seed, "held", task.epoch, task.lap))
        if not setter.asked_for_lane:  # The stream goes on from where `set_epoch` left them.
            set_states(setter.made_generators if task.lap else setter.used_generators)

    def _replay(self, lane: Lane, task: Task, batches: int, strides: Any = ()) -> int:
        """Read that many batches and drop them. Returns how many there were."""
        job = self._job
        for position in range(batches):
            if lane.ended:
                return position
            with suppress(BatchFailed):  # The loop has seen this error.
                stride = next((each for last, each in strides if position < last), None)
                samples, _, metadata = self._read_batch(lane, task, position, stride)
                if not (samples or metadata.skipped or (stride and not lane.ended)):
                    return position
                if samples and job.seed_worker is not None and job.collate is not None:
                    with suppress(*user_errors()):  # It draws from the stream's generators too.
                        job.collate(samples if job.batched else samples[0])
        return batches

    def _seed_batch(self, task: Task, position: int) -> None:
        key = self._key(task.seed, "lane", self._job.rank, task.lap)
        self._seed(batch_entropy(key, task.epoch, position * self._shape.lanes + task.lane))

    def _read_batch(
        self, lane: Lane, task: Task, position: int, stride: int | None = None
    ) -> tuple[Any, Any, BatchMetadata]:
        """This rank's samples, their numbers in the stream, and the batch's metadata.

        `stride` is the number of samples to draw, if the job has had another shape.
        """
        shape, metadata = self._shape, BatchMetadata()
        self._seed_batch(task, position)
        (rank, world), wanted = shape.split, stride or shape.batch_size * shape.split.world
        draw = self._draw_shuffled if shape.shuffle_buffer else self._draw
        mine, latest, count = [], None, 0
        while count < wanted and (entry := draw(lane, metadata)) is not _END:
            if count % world == rank:
                mine.append(entry)
            latest, count = entry, count + 1
        self._status[ROW] = NO_ROW
        if count < wanted:
            lane.ended = metadata.last = True
            if shape.drop_last:
                mine = []
            elif len(mine) * world < count:
                mine.append(latest)
                metadata.padding = 1
        if lane.map_samples is not None and mine:
            self._seed(derive(current.entropy or 0, "map", rank))
            last, mine = mine[-1][0], self._mapped(lane, mine, metadata)
            metadata.padding *= bool(mine) and mine[-1][0] == last
            if not mine and self._job.keep_step:
                error = RuntimeError(f"A whole batch was skipped. {metadata.skipped[-1][2]}")
                raise BatchFailed(error, f"at batch {position} of lane {lane.info.id}")
        return [entry[1] for entry in mine], [entry[0] for entry in mine], metadata

    def _mapped(self, lane: Lane, drawn: list[Any], metadata: BatchMetadata) -> list[Any]:
        """Apply a `MappedDataset`'s function to a whole batch, or to each sample if that fails."""
        assert lane.map_samples is not None
        numbers, samples = zip(*drawn, strict=True)
        try:
            return list(zip(numbers, lane.map_samples(list(samples)), strict=True))
        except user_errors() as error:
            if not self._job.skip_errors or is_out_of_descriptors(error):
                where = f"at {name_samples(numbers)} of lane {lane.info.id}"
                raise BatchFailed(error, where) from None
            if len(drawn) == 1:
                metadata.skipped.append((NO_ROW, numbers[0], summary(error)))
                return []
        return [good for entry in drawn for good in self._mapped(lane, [entry], metadata)]

    def _draw(self, lane: Lane, metadata: BatchMetadata) -> Any:
        """The stream's next (number, sample), or _END."""
        failure = None
        for _ in range(_MOST_SKIPS_IN_A_ROW):
            self._status[ROW] = number = lane.drawn
            lane.drawn += 1
            try:
                if lane.iterator is None:
                    lane.iterator = iter(lane.stream)
                sample = next(lane.iterator, _END)
            except user_errors() as error:
                failure = error, f"at sample {number} of lane {lane.info.id}"
                if lane.iterator is None or _ended_a_generator(error):
                    lane.ended = True
                if lane.ended or not self._job.skip_errors or is_out_of_descriptors(error):
                    break
                metadata.skipped.append((NO_ROW, number, summary(error)))
                continue
            if lane.duplicates is not None:
                self._findings += lane.duplicates.see(() if sample is _END else [sample])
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

    def _draw_shuffled(self, lane: Lane, metadata: BatchMetadata) -> Any:
        buffer = lane.buffer
        while len(buffer) < self._shape.shuffle_buffer:
            if (entry := self._draw(lane, metadata)) is _END:
                break
            buffer.append(entry)
        if not buffer:
            return _END
        at = int(lane.shuffler.random() * len(buffer))  # random() alone is stable across versions.
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        return buffer.pop()

    def _state_of(self, lane: Lane) -> bytes | None:
        try:
            return lane.state(self._shape.stateful)
        except user_errors() as error:
            raise BatchFailed(error, "in the dataset's state_dict()") from None


def _ended_a_generator(error: BaseException) -> bool:
    """Whether it came out of a generator, whose remaining samples are then lost.

    A generator expression deeper down is part of making one sample, so it doesn't count.
    """
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    codes = codes[:1] + [code for code in codes[1:] if code.co_name != "<genexpr>"]
    return any(code.co_flags & inspect.CO_GENERATOR for code in codes)
