"""Real loaders on a simulated machine, in virtual time.

Each rank iterates a `feedline.DataLoader`, with its own scheduler, monitor and tuner. Only the
clock, the workers and the operating system's figures are replaced. Cores, storage and the GIL are
shared evenly among whoever wants them, so contention arises by itself, and the tuner is never told
of it. The noise is seeded.
"""

from __future__ import annotations

import math
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest.mock import patch

import feedline
from bench.virtual_time import Call, Clock, Shared, Wait
from feedline._autotune import tuner
from feedline._autotune.measures import Kind, Settings, TaskTiming
from feedline._loader.pool_manager import PoolManager
from feedline._workers.executor import Executor
from feedline._workers.pool import PendingTask, Pool, Worker, WorkerDeath
from feedline._workers.tasks import Job, Result
from feedline._workers.worker_status import StatusTable

MB = 1 << 20
TASK_OVERHEAD = 80e-6
HANDOVER = 8e-6
STARTING = 150e-6  # what asking for a worker costs the trainer
SECOND_THREAD = 0.25  # what a core's second hyperthread adds to its work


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
    pauses: dict[int, float] = field(default_factory=dict)  # batch number -> seconds
    scheduling: float = TASK_OVERHEAD  # what a task costs the trainer
    fresh_slot: float = 0.0  # asleep in page faults, the first time that a slot is filled
    round_trip: float = 0.0  # to a remote worker and back
    burst: int = 1  # The step's time all falls on every nth batch.


class Stretch(NamedTuple):
    """What the first rank did during one call of `Machine.run`."""

    rate: float  # batches per second
    blocked: float  # share of the time
    workers: list[int]  # each count that was in force


class Machine:
    """A host and the ranks of one job, which wait for each other after every step.

    Args:
        cores: The cores that the system shows.
        hyperthreads: Every two of those are one physical core.
        bandwidth: The memory can keep only this many cores' worth of work going.
        quota: The cgroup's limit, in cores.
        steps: The batches in an epoch.
        room: If this is given, the workers run in a cluster that has room for so many.
        options: The loader's arguments.
    """

    def __init__(
        self,
        work: Work,
        cores: int = 8,
        ranks: int = 1,
        memory: int = 1 << 40,
        *,
        hyperthreads: bool = False,
        bandwidth: float = math.inf,
        quota: float = math.inf,
        steps: int | None = None,
        room: int | None = None,
        thread_safe: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> None:
        def speed(running: float) -> float:
            physical = min(running, cores / 2 if hyperthreads else cores)
            return min(physical + SECOND_THREAD * (running - physical), bandwidth)

        self.work, self.cores, self.memory, self.room = work, min(cores, quota), memory, room
        self.clock, self.random = Clock(), random.Random(seed)
        self.cpu = Shared(self.clock, cores, speed, quota)
        self.storage = Shared(self.clock, work.storage)
        self.rank_count, self.peak_memory = ranks, 0
        self._stepped: list[Call] = []  # wakes the ranks that wait for the others

        options = {"persistent_workers": True, "seed": 0, **options}
        if room is not None:
            options["executor"] = _Cluster(room)
        dataset: Any = _Indexed(steps or 1 << 40, thread_safe)
        if "lanes" in options:
            dataset, options["steps_per_epoch"] = _Stream(), steps
        self.ranks = [Rank(self, dataset, options) for _ in range(ranks)]
        self.rank = self.active = self.ranks[0]  # `active` is the one whose code is running.

    def __enter__(self) -> Machine:
        return self

    def __exit__(self, *_: object) -> None:
        with self._simulating():
            self.clock.close()

    def run(self, seconds: float, **changes: Any) -> Stretch:
        """Change the workload, and run on for a while."""
        self.work = replace(self.work, **changes)
        self.storage.places = self.work.storage
        rank = self.rank
        batches, blocked, moves = rank.batches, rank.blocked, len(rank.pools)
        with self._simulating():
            self.clock.wait(seconds)
        return Stretch(
            (rank.batches - batches) / seconds,
            (rank.blocked - blocked) / seconds,
            [workers for _, workers in rank.pools[moves - 1 :]],
        )

    def vary(self, seconds: float) -> float:
        noise = self.work.noise
        return seconds and seconds * self.random.lognormvariate(-(noise**2) / 2, noise)

    def memory_used(self) -> int:
        used = sum(rank.memory() for rank in self.ranks)
        self.peak_memory = max(self.peak_memory, used)
        return used

    def all_reduce(self, resume: Call) -> None:
        self._stepped.append(resume)
        if len(self._stepped) == self.rank_count:
            while self._stepped:
                self.clock.after(0, self._stepped.pop())

    def _simulating(self) -> ExitStack:
        def new_pool(manager: PoolManager, kind: Kind, _: int) -> SimulatedPool:
            manager.arena = _Arena(self.active)
            return SimulatedPool(manager.job, kind, self.active)

        def now() -> float:
            return self.clock.now + self.active.owed

        patches = ExitStack()
        patches.enter_context(patch.object(PoolManager, "_new_pool", new_pool))
        for name, module in list(sys.modules.items()):
            if name.startswith(("feedline._loader.", "feedline._workers.pool")) and hasattr(
                module, "perf_counter"
            ):
                patches.enter_context(patch.object(module, "perf_counter", now))
        return patches


class Rank:
    """A trainer and its loader. It is also the tuner's `Host`."""

    def __init__(self, machine: Machine, dataset: Any, options: dict[str, Any]) -> None:
        self.machine, self.gil = machine, Shared(machine.clock, 1)
        self.pool: SimulatedPool | None = None
        self.batches = self.busy = self.slots = self.filled = 0
        self.blocked = self.stepped_at = 0.0
        self.owed = 0.0  # The trainer's brief costs are added up, and spent together.
        with patch.object(tuner, "Host", lambda: self):
            self.loader = feedline.DataLoader(dataset, 1, **options)
            self.monitor = self.loader._feedline_engine.monitor
        self.tuner = self.monitor.tuner
        machine.clock.start_thread(self._train)
        self.pools: list[tuple[Kind, int]] = []
        self.reasons: list[tuple[float, Settings, str]] = []
        self._decided(*self.monitor.recorder._run.decisions[-1][1:])
        self.tuner._on_decision = self._decided

    def cores(self) -> float:
        return self.machine.cores / self.machine.rank_count

    def has_other_ranks(self) -> bool:
        return self.machine.rank_count > 1

    def spare_memory(self) -> float:
        return (0.9 * self.machine.memory - self.machine.memory_used()) / self.machine.rank_count

    def memory_share(self) -> float:
        return 0.9 * self.machine.memory / self.machine.rank_count

    def open_files(self) -> int:
        return 1024

    def worker_bytes(self, pids: tuple[int, ...], urgent: bool) -> int | None:
        return self.machine.work.worker_bytes if pids else None

    def memory(self) -> int:
        processes = len(self.pool.workers) if self.pool and self.pool.kind == "process" else 0
        return processes * self.machine.work.worker_bytes + _Arena(self).nbytes

    def wait(self, wait: Wait) -> None:
        self.machine.clock.wait(wait)
        self.machine.active = self

    def spend_owed(self) -> None:
        if self.owed:
            self.wait(self.machine.cpu.use(self.owed))
            self.owed = 0.0

    def _decided(self, settings: Settings, reason: str) -> None:
        self.reasons.append((round(self.machine.clock.now, 2), settings, reason))
        if not self.pools or self.pools[-1] != settings[:2]:
            self.pools.append(settings[:2])

    def _train(self) -> None:
        self.machine.active = self
        with self.loader:
            while True:
                for _ in self.loader:
                    self._step()

    def _step(self) -> None:
        machine, work = self.machine, self.machine.work
        if work.step and self.batches % work.burst == 0:
            seconds = machine.vary(work.step * work.burst) * (1 + work.step_penalty * self.busy)
            self.wait(machine.cpu.use(seconds, work.step_cores))
        if self.batches in work.pauses:
            self.wait(work.pauses[self.batches])
        if machine.rank_count > 1:
            self.wait(machine.all_reduce)
        self.batches, self.stepped_at = self.batches + 1, machine.clock.now


class SimulatedWorker(Worker):
    def __init__(self, number: int, ready_at: float) -> None:
        super().__init__(number)
        self.ready_at, self.is_idle, self.is_new = ready_at, True, True
        self.inbox: deque[PendingTask] = deque()


class SimulatedPool(Pool[SimulatedWorker]):
    """Workers of any kind, which only let time pass."""

    def __init__(self, job: Job, kind: Kind, rank: Rank) -> None:
        super().__init__(job, StatusTable())
        self.kind, self.reusable = kind, kind in ("inline", "remote")
        self._rank, self._machine, self._clock = rank, rank.machine, rank.machine.clock
        self._messages: list[tuple[SimulatedWorker, Result | None]] = []  # None says "ready".
        self._wake: Call | None = None
        self._last_ready_at, self._task_seconds = 0.0, math.inf
        rank.pool = self

    def resize(self, size: int) -> None:
        super().resize(max(1, size))

    def room(self) -> int | None:
        return self._machine.room

    def least_loaded(self, limit: int) -> int | None:
        if self.kind == "remote":  # Like Ray's pool, allow for the tasks in transit.
            in_transit = math.ceil(self._machine.work.round_trip / self._task_seconds)
            limit = max(limit, min(max(2, 1 + in_transit), 8))
        return super().least_loaded(limit)

    def collect(self, timeout: float) -> list[PendingTask | WorkerDeath]:
        if timeout:
            self._rank.spend_owed()
            if not self._messages:
                self._sleep(timeout)
        finished: list[PendingTask | WorkerDeath] = []
        messages, self._messages = self._messages, []
        for worker, result in messages:
            if result is not None:
                finished.append(self._finish(worker, result))
            elif self.workers.get(worker.number) is worker:
                self._set_ready(worker, True)
        return finished

    def close(self) -> None:
        self.cancel_through(sys.maxsize)
        self.workers.clear()

    def _start(self, number: int) -> SimulatedWorker:
        clock, delay = self._clock, self._machine.work.start
        self._rank.owed += 0 if self.kind == "inline" else STARTING
        if self.kind == "process":  # The template forks one at a time.
            self._last_ready_at = max(self._last_ready_at, clock.now) + delay
            delay = self._last_ready_at - clock.now
        if self.kind in ("inline", "thread"):
            worker = SimulatedWorker(number, clock.now)
            worker.ready = True
            return worker
        worker = SimulatedWorker(number, clock.now + delay)
        worker.pid = number + 1 if self.kind == "process" else None
        if self._machine.room is None or number < self._machine.room:
            clock.after(delay, lambda: self._reply(worker, None))
        return worker

    def _send(self, worker: SimulatedWorker, pending: PendingTask) -> None:
        worker.inbox.append(pending)
        if self.kind == "inline":
            for wait in self._serve(worker):
                self._rank.wait(wait)
            return
        pending.encoded = _Arena(self._rank)
        if worker.is_idle:
            worker.is_idle = False
            self._clock.start(self._serve(worker))
        self._rank.owed += self._machine.work.scheduling
        self._rank.spend_owed()

    def _stop(self, worker: SimulatedWorker) -> None:
        pass

    def _sleep(self, timeout: float) -> None:
        def until_woken(resume: Call) -> None:
            self._wake = resume
            self._clock.after(timeout, lambda: self._wake is resume and self._wake_trainer())

        start = self._clock.now
        self._rank.wait(until_woken)
        self._rank.blocked += self._clock.now - start

    def _wake_trainer(self) -> None:
        if self._wake is not None:
            self._clock.after(0, self._wake)
            self._wake = None

    def _reply(self, worker: SimulatedWorker, result: Result | None) -> None:
        self._messages.append((worker, result))
        self._wake_trainer()

    def _serve(self, worker: SimulatedWorker) -> Iterator[Wait]:
        if worker.ready_at > self._clock.now:
            yield worker.ready_at - self._clock.now
        while worker.inbox:
            task, result = worker.inbox.popleft().task, Result([])
            if not self.statuses.is_cancelled(task.id):
                self._rank.busy += 1
                timing = yield from self._load(task.size, worker.is_new)
                self._rank.busy -= 1
                worker.is_new, self._task_seconds = False, max(timing.wall, 1e-6)
                result = Result([(0, 1, None)] * task.size, timing, self._clock.now)
            if trip := self._machine.work.round_trip:
                self._clock.after(trip, lambda result=result: self._reply(worker, result))
            else:
                self._reply(worker, result)
        worker.is_idle = True

    def _load(self, batches: int, first: bool) -> Any:
        rank, machine, work, start = self._rank, self._machine, self._machine.work, self._clock.now
        cpu = machine.vary(work.cpu * batches * (1.5 if first else 1))
        overhead = TASK_OVERHEAD / (8 if self.kind == "inline" else 1)
        runnable = 0.0
        if self.kind == "remote":
            yield cpu + overhead
        elif self.kind == "thread":  # It sleeps on the GIL, which is not waiting for a core.
            yield rank.gil.use(cpu + overhead)
        else:  # Hyperthreads and a busy memory make the same work take more CPU time.
            served = machine.cpu.served()
            yield machine.cpu.use(cpu + overhead)
            cpu = max(0.0, machine.cpu.served() - served - overhead)
            runnable = max(0.0, self._clock.now - start - cpu - overhead)
        if work.io:
            yield machine.storage.use(machine.vary(work.io * batches))
        if work.fresh_slot and rank.slots < rank.tuner.settings.depth:
            rank.slots += 1
            yield work.fresh_slot
            rank.filled += 1
        if work.stragglers:
            yield 0.3 * sum(machine.random.random() < work.stragglers for _ in range(batches))
        wall, nbytes = self._clock.now - start - overhead, batches * work.batch_bytes
        figures = batches, batches, nbytes, wall, cpu, runnable, wall, 0, 0, None, first
        return TaskTiming(*figures, round_trip=work.round_trip)


@dataclass
class _Arena:
    """Stands in for the shared memory, and for the `EncodedBatches` in it."""

    rank: Rank

    @property
    def nbytes(self) -> int:
        work, (_, _, depth, group) = self.rank.machine.work, self.rank.tuner.settings
        return (self.rank.filled if work.fresh_slot else depth) * group * work.batch_bytes

    def open(self, packed: Any) -> Any:
        self.rank.owed += HANDOVER
        return packed

    def trim(self, keep: int) -> None:
        pass

    def close(self) -> None:
        pass


class _Indexed:
    def __init__(self, length: int, thread_safe: bool) -> None:
        self._length, self.thread_safe = length, thread_safe

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> int:
        raise AssertionError("simulated workers read nothing")


class _Stream:
    def __iter__(self) -> Iterator[int]:
        raise AssertionError("simulated workers read nothing")


@dataclass
class _Cluster(Executor):
    room: int

    def _pool(self, job: Job) -> Pool[Any]:
        raise AssertionError("the machine makes every pool")

    def _room(self, held: int = 0) -> int:
        return self.room
