"""A seeded, noisy model of a machine, its storage and its ranks, driving real Tuners.

The scheduler here follows the loader's rules: nothing happens in the trainer outside next(), tasks
go to the least loaded worker, and batches come in order. Cores, storage and the GIL are shared
evenly among whoever wants them, so contention arises by itself and is never told to the tuner.
"""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field, replace

from feedline._autotune.measures import Choices, LoopTiming, PoolState, TaskTiming
from feedline._autotune.tuner import Tuner

MB = 1 << 20
TASK_OVERHEAD = 80e-6
HANDOVER = 8e-6


@dataclass(frozen=True)
class Work:
    """Seconds per batch, and the rest of what a workload is like."""

    cpu: float = 0.0
    io: float = 0.0
    step: float = 0.0
    step_cores: float = 0.0  # 0: the step waits for an accelerator
    step_penalty: float = 0.0  # how much each busy worker slows the step, as through a cache
    noise: float = 0.1
    stragglers: float = 0.0  # the share of batches that wait a further 300 ms
    storage: float = math.inf  # requests that it can serve at once
    batch_bytes: int = 4096
    worker_bytes: int = 20 * MB
    start: float = 0.015  # to start one worker process
    pauses: dict = field(default_factory=dict)  # batch number -> seconds
    scheduling: float = TASK_OVERHEAD  # what a task costs the trainer
    fresh_slot: float = 0.0  # asleep in page faults, the first time that a slot is filled
    round_trip: float = 0.0  # to a remote worker and back
    burst: int = 1  # the step's time all falls on every nth batch


class Clock:
    """Runs generators, which yield a delay or a function that is given their wake-up call."""

    def __init__(self):
        self.now, self._events, self._order = 0.0, [], itertools.count()

    def after(self, delay, call):
        heapq.heappush(self._events, (self.now + delay, next(self._order), call))

    def start(self, generator):
        def resume():
            wish = next(generator, None)
            if callable(wish):
                wish(resume)
            elif wish is not None:
                self.after(wish, resume)

        self.after(0, resume)

    def run(self, until):
        while self._events and self._events[0][0] <= until:
            self.now, _, call = heapq.heappop(self._events)
            call()
        self.now = until


class Shared:
    """A resource whose users all slow down alike once they want more than there is."""

    def __init__(self, clock, capacity):
        self.clock, self.capacity = clock, capacity
        self.jobs, self.demand, self.progress, self.at, self.version = [], 0.0, 0.0, 0.0, 0

    def use(self, seconds, units=1):
        def join(resume):
            self._advance()
            self.demand += units
            heapq.heappush(self.jobs, (self.progress + seconds, self.version, units, resume))
            self._plan()

        return join if units and seconds and self.capacity < math.inf else seconds

    def _speed(self):
        return min(1, self.capacity / max(self.demand, 1e-9))

    def _advance(self):
        self.progress += (self.clock.now - self.at) * self._speed()
        self.at = self.clock.now

    def _plan(self):
        self.version = version = self.version + 1
        if self.jobs:
            delay = max(0, self.jobs[0][0] - self.progress) / self._speed()
            self.clock.after(delay, lambda: version == self.version and self._finish())

    def _finish(self):
        self._advance()
        *_, units, resume = heapq.heappop(self.jobs)
        self.demand -= units
        self._plan()
        resume()


class Machine:
    def __init__(
        self, work, cores=8, ranks=1, memory=2**40, steps=None, persistent=True, seed=0, **choices
    ):
        self.work, self.cores, self.memory = work, cores, memory
        self.steps, self.persistent = steps, persistent
        self.clock, self.random = Clock(), random.Random(seed)
        self.cpu, self.storage = Shared(self.clock, cores), Shared(self.clock, work.storage)
        self.room = choices.pop("room", None)  # in a cluster
        self.rank_count, self.peak_memory = ranks, 0
        choices = Choices(**{"kinds": ("process",), **choices})
        self.ranks = [Rank(self, choices) for _ in range(ranks)]
        self.rank = self.ranks[0]

    def run(self, seconds, **changes):
        """Runs on for a while, after changing the workload; returns the first rank's stretch."""
        self.work = replace(self.work, **changes)
        self.storage.capacity = self.work.storage
        rank = self.rank
        batches, blocked, moves = rank.batches, rank.blocked, len(rank.pools)
        self.clock.run(self.clock.now + seconds)
        return Stretch(
            (rank.batches - batches) / seconds,
            (rank.blocked - blocked) / seconds,
            [workers for _, workers in rank.pools[moves - 1 :]],
        )

    def vary(self, seconds):
        noise = self.work.noise
        return seconds * self.random.lognormvariate(-(noise**2) / 2, noise)

    def memory_used(self):
        used = sum(rank.memory() for rank in self.ranks)
        self.peak_memory = max(self.peak_memory, used)
        return used


@dataclass
class Stretch:
    rate: float  # batches per second
    blocked: float  # share of the time
    workers: list  # each count that was in force


class Worker:
    def __init__(self, rank, kind, ready_at):
        self.rank, self.kind, self.ready_at = rank, kind, ready_at
        self.queue, self.load, self.first, self.idle = deque(), 0, True, True

    def submit(self, task):
        self.queue.append(task)
        self.load += 1
        if self.idle:
            self.idle = False
            self.rank.clock.start(self._serve())

    def _serve(self):
        rank = self.rank
        yield max(0.0, self.ready_at - rank.clock.now)
        while self.queue:
            number, batches = self.queue.popleft()
            rank.busy += 1
            timing = yield from rank.load(batches, self.kind, self.first)
            rank.busy -= 1
            self.first = False
            rank.receive(self, number, timing)
        self.idle = True


class Rank:
    """A trainer and its loader. It is also the tuner's Host."""

    def __init__(self, machine, choices):
        self.machine, self.clock, self.choices = machine, machine.clock, choices
        self.gil = Shared(self.clock, 1)
        self.workers, self.arrived, self.sleeper = [], [], None
        self.batches = self.blocked = self.busy = self.alarm = self.slots = self.filled = 0
        self.pools, self.reasons, self.task_seconds = [], [], 1.0
        self.tuner = Tuner(choices, self._decided, self)
        self.clock.start(self._train())

    def cores(self):
        return self.machine.cores / self.machine.rank_count

    def spare_memory(self):
        return (0.9 * self.machine.memory - self.machine.memory_used()) / self.machine.rank_count

    def memory_share(self):
        return 0.9 * self.machine.memory / self.machine.rank_count

    def open_files(self):
        return 1024

    def worker_bytes(self, pids, urgent):
        return self.machine.work.worker_bytes if pids else None

    def memory(self):
        return len(self._pids()) * self.machine.work.worker_bytes + self._slot_bytes()

    def load(self, batches, kind, first):
        machine, work, start = self.machine, self.machine.work, self.clock.now
        cpu = machine.vary(work.cpu * batches * (1.5 if first else 1))
        overhead = TASK_OVERHEAD / (8 if kind == "inline" else 1)
        cores = self.gil if kind == "thread" else machine.cpu
        yield cpu + overhead if kind == "remote" else cores.use(cpu + overhead)
        # A thread sleeps on the GIL, which the system doesn't count as waiting for a core.
        runnable = 0 if kind == "thread" else max(0, self.clock.now - start - cpu - overhead)
        yield machine.storage.use(machine.vary(work.io * batches))
        if work.fresh_slot and self.slots < self.tuner.settings.depth:
            self.slots += 1
            yield work.fresh_slot
            self.filled += 1
        if work.stragglers:
            yield 0.3 * sum(machine.random.random() < work.stragglers for _ in range(batches))
        wall, nbytes = self.clock.now - start - overhead, batches * work.batch_bytes
        return TaskTiming(batches, batches, nbytes, wall, cpu, runnable, wall, 0, 0, None, first)

    def receive(self, worker, number, timing):
        trip = self.machine.work.round_trip

        def arrive():
            self.arrived.append((worker, number, timing._replace(round_trip=trip)))
            self.wake()

        if trip:
            self.task_seconds = timing.wall
            self.clock.after(trip, arrive)
        else:
            arrive()

    def wake(self):
        sleeper, self.sleeper = self.sleeper, None
        if sleeper:
            self.clock.after(0, sleeper)

    def _decided(self, settings, reason):
        self.reasons.append((round(self.clock.now, 2), settings, reason))
        if not self.pools or self.pools[-1] != settings[:2]:
            self.pools.append(settings[:2])

    def _pids(self):
        return tuple(i for i, worker in enumerate(self.workers) if worker.kind == "process")

    def _slot_bytes(self):
        work, (_, _, depth, group) = self.machine.work, self.tuner.settings
        return (self.filled if work.fresh_slot else depth) * group * work.batch_bytes

    def _train(self):
        while True:
            self.left, self.sent, self.taken = self.machine.steps or math.inf, 0, 0
            self.results = {}
            if not self.machine.persistent:
                self.workers = []
            self.tuner.begin_epoch(self.clock.now, self.machine.steps, self.machine.room)
            self._resize()
            while self.left or self.taken < self.sent:
                start, blocked = self.clock.now, self.blocked
                batches = yield from self._next()
                wait, blocked = self.clock.now - start, self.blocked - blocked
                step, longest = yield from self._step(batches)
                handover = 0 if self.tuner.settings.kind == "inline" else batches * HANDOVER
                loop = LoopTiming(batches, batches, step, longest, wait, blocked, handover, 0)
                self.tuner.delivered(loop)

    def _next(self):
        while True:
            for worker, number, timing in self.arrived:
                worker.load -= 1
                self.results[number] = timing.batches
                self.tuner.task_done(timing)
            self.arrived.clear()
            if self.clock.now >= self.tuner.due:
                starting = sum(worker.ready_at > self.clock.now for worker in self.workers)
                state = PoolState(len(self.workers), starting, self._pids(), self._slot_bytes())
                self.tuner.review(self.clock.now, state._replace(room=self.machine.room))
                self._resize()
            if not self.workers and self.taken == self.sent:
                timing = yield from self.load(self._take(), "inline", self.batches == 0)
                self.tuner.task_done(timing)
                return timing.batches
            batches = self.results.pop(self.taken, 0)
            self.taken += batches > 0
            self._top_up()
            if batches:
                yield self.machine.cpu.use(self.machine.work.scheduling + batches * HANDOVER)
                return batches
            start = self.clock.now
            if self.alarm != self.tuner.due:
                self.alarm = self.tuner.due
                self.clock.after(self.alarm - start + 1e-6, self.wake)
            yield lambda resume: setattr(self, "sleeper", resume)
            self.blocked += self.clock.now - start

    def _step(self, batches):
        work, start = self.machine.work, self.clock.now
        numbers = range(self.batches, self.batches + batches)
        bursts = sum(number % work.burst == 0 for number in numbers)
        seconds = self.machine.vary(work.step * work.burst * bursts)
        yield self.machine.cpu.use(seconds * (1 + work.step_penalty * self.busy), work.step_cores)
        longest = (self.clock.now - start) / max(1, bursts)
        for number in numbers:
            if number in work.pauses:
                longest = max(longest, work.pauses[number])
                yield work.pauses[number]
        self.batches += batches
        return self.clock.now - start, longest

    def _take(self):
        batches = min(self.tuner.settings.group, self.left)
        self.left -= batches
        return batches

    def _resize(self):
        kind, count = self.tuner.settings[:2]
        self.workers = [worker for worker in self.workers if worker.kind == kind][:count]
        while len(self.workers) < count:
            last = max([self.clock.now, *(worker.ready_at for worker in self.workers[-1:])])
            start = 1e-4 if kind == "thread" else self.machine.work.start
            after = self.clock.now if kind == "remote" else last  # those start side by side
            self.workers.append(Worker(self, kind, after + start))

    def _top_up(self):
        while self.workers and self.left and self.sent - self.taken < self.tuner.settings.depth:
            ready = [worker for worker in self.workers if worker.ready_at <= self.clock.now]
            worker = min(ready or self.workers, key=lambda worker: worker.load)
            in_transit = math.ceil(self.machine.work.round_trip / self.task_seconds)
            remote_queue = min(max(2, 1 + in_transit), 8) if self.choices.remote else 0
            if worker.load >= max(self.tuner.queue, remote_queue):
                return
            worker.submit((self.sent, self._take()))
            self.sent += 1
