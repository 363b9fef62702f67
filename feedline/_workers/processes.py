"""Workers that are processes. Each has a socket, whose messages `child.py` describes."""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from feedline._autotune.measures import TaskTiming
from feedline._system import forks
from feedline._system.ranks import cores_per_rank, jax_is_running
from feedline._transport.arena import Arena, Slot
from feedline._transport.channel import WRITABLE, Channel, SelectPoller
from feedline._transport.dataset_pickle import DatasetPickle, dump_to_arena
from feedline._transport.regions import aligned_copy
from feedline._transport.wire import EncodedBatches
from feedline._workers import child
from feedline._workers.forked import FORK_FAILED, ForkLauncher, readable
from feedline._workers.pool import GRACE, PendingTask, Pool, Worker, WorkerDeath
from feedline._workers.spawned import SpawnLauncher
from feedline._workers.tasks import Job, Result, Task
from feedline._workers.worker_status import IDLE, TASK, StatusTable, new_handle

_KEPT_SLOTS = 8  # If the loop keeps batches in more slots than this, later batches are copied.
_KEYS, _SERIALS = map(Task._fields.index, ("keys", "serials"))


def can_fork() -> bool:
    method = os.environ.get("FEEDLINE_START_METHOD", "")
    if method not in ("", "fork", "spawn"):
        raise ValueError(f"FEEDLINE_START_METHOD must be 'fork' or 'spawn', got {method!r}")
    return sys.platform == "linux" and method != "spawn" and not jax_is_running()


class ProcessWorker(Worker):
    def __init__(self, number: int, channel: Channel, launcher: Launcher, token: int) -> None:
        super().__init__(number)
        self.channel, self.launcher, self.token = channel, launcher, token
        self.jobs_to_load = 0  # How many pickled jobs it has been sent and not yet unpickled.


Launcher = ForkLauncher | SpawnLauncher


class ProcessPool(Pool[ProcessWorker]):
    kind = "process"

    def __init__(self, job: Job, arena: Arena | None, spawn: bool) -> None:
        self._arena, self._spawn = arena, spawn
        self._cores = cores_per_rank()
        self._most_leases = _KEPT_SLOTS + job.lanes
        # Unlike epoll, poll keeps no descriptor that a forked child would share.
        self._poller = getattr(select, "poll", SelectPoller)()
        self._by_fd: dict[int, ProcessWorker] = {}
        self._unconnected: list[ProcessWorker] = []
        self._pickled_job: DatasetPickle | None = None  # Forked workers inherit their first job.
        self._job_slots: list[Slot | None] = []  # They hold jobs' large arrays. The latest is last.
        with ExitStack() as cleanup:
            handle = new_handle(cleanup)
            super().__init__(job, StatusTable.shared(handle))
            cleanup.callback(self.statuses.close)
            cleanup.callback(self._free_job_slots, keep=0)
            self._stacks, their_stacks = map(cleanup.enter_context, forks.socket_pair())
            self._handles = child.Handles(
                None if arena is None else arena.file.fileno(),
                handle,
                None if child.STACK_SIGNAL is None else their_stacks.fileno(),
            )
            self._launcher = self._make_launcher()
            cleanup.callback(lambda: self._launcher.close())  # It may have been replaced by then.
            self._cleanup = cleanup.pop_all()

    @property
    def reusable(self) -> bool:  # type: ignore[override]
        """Whether to keep the workers. Forked ones are kept only if we can no longer fork."""
        return not (self.forked and can_fork())

    def renew(self, job: Job) -> None:
        self.job = job
        self._pickle_job()
        for worker in self.workers.values():
            self._send_job(worker)

    def collect(self, timeout: float) -> list[PendingTask | WorkerDeath]:
        events: list[PendingTask | WorkerDeath] = []
        for fd, event in self._poller.poll(max(timeout, 0) * 1000):
            worker = self._by_fd[fd]
            if worker.channel.unsent:
                worker.channel.flush()
            try:
                messages = worker.channel.receive() if event != WRITABLE else []
            except EOFError:  # The kernel closes a dead process's socket.
                events.append(self._replace(worker))
                continue
            for kind, body in messages:
                if kind == "result":
                    events.append(self._accept(worker, body))
                elif kind == "error":
                    raise body
                else:
                    self._note_progress(worker, pid=body, ready=kind == "ready")
        if self._unconnected:
            events += self._replace_unconnected()
        return events

    def end_workers(self) -> bool:
        workers, deadline = list(self.workers.values()), time.monotonic() + GRACE
        self.workers.clear()
        for pid in filter(None, (worker.pid for worker in workers)):
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM)
        for worker in workers:
            with suppress(OSError):  # It may be holding a lock, so give it time to release it.
                worker.channel.socket.settimeout(max(deadline - time.monotonic(), 1e-3))
                while worker.channel.socket.recv(1 << 16):
                    pass
            worker.launcher.reap(worker.token)
            self._stop(worker)
            self._free_task_slots(worker)
        return True

    def status_and_stack(self, number: int) -> tuple[list[int], str]:
        status, pid, text = self.statuses.of(number).tolist(), self.workers[number].pid, b""
        if pid is not None and child.STACK_SIGNAL is not None:
            with suppress(ProcessLookupError):
                os.kill(pid, child.STACK_SIGNAL)
            while readable([self._stacks], 0.05 if text else 0.5):  # It comes in many small writes.
                text += self._stacks.recv(1 << 16)
        return status, text.decode(errors="replace")

    def close(self) -> None:
        self.cancel_through(sys.maxsize)
        workers = list(self.workers.values())
        self.workers.clear()
        with self._cleanup:
            for worker in workers:
                self._stop(worker)
        for worker in workers:  # Until they have stopped, they may still write to their slots.
            self._free_task_slots(worker)

    def _may_start_another(self) -> bool:
        """A fresh interpreter's imports keep a core busy, so start one per core at a time."""
        return self.forked or sum(not w.ready for w in self.workers.values()) < self._cores

    def _make_launcher(self) -> Launcher:
        self.forked = can_fork() and not self._spawn
        if self.forked:
            return ForkLauncher(self.job, self._handles)
        self._pickle_job()
        return SpawnLauncher(self._handles)

    def _pickle_job(self) -> None:
        self._pickled_job, slot = dump_to_arena(self.job, self.job.user_objects, self._arena)
        self._job_slots.append(slot)

    def _send_job(self, worker: ProcessWorker) -> None:
        worker.jobs_to_load += 1
        worker.channel.send(("job", self._pickled_job))

    def _note_progress(self, worker: ProcessWorker, pid: int, ready: bool) -> None:
        worker.pid = pid
        self._set_ready(worker, ready)
        if ready and worker.jobs_to_load:
            worker.jobs_to_load -= 1
            # A worker that is slow to start may still need the slots of earlier epochs' jobs.
            if not any(each.jobs_to_load for each in self.workers.values()):
                self._free_job_slots(keep=1)

    def _free_job_slots(self, keep: int) -> None:
        while len(self._job_slots) > keep:
            self._free_slot(self._job_slots.pop(0))

    def _start(self, number: int) -> ProcessWorker:
        self.statuses.of(number)[TASK] = IDLE
        ours, theirs = forks.socket_pair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            try:
                token = self._launcher.start(theirs, number)
            except ConnectionError:  # The template process, which forks the workers, was killed.
                self._launcher.close()
                self._launcher = self._make_launcher()
                token = self._launcher.start(theirs, number)
            on_failure.pop_all()
        worker = ProcessWorker(number, Channel(ours, self._poller), self._launcher, token)
        self._by_fd[worker.channel.fd] = worker
        self._unconnected.append(worker)
        if self._pickled_job is not None:
            self._send_job(worker)
        return worker

    def _send(self, worker: ProcessWorker, pending: PendingTask) -> None:
        fields, keys_shape, slot = list(pending.task), None, None
        keys, serials = pending.task.keys, pending.task.serials
        if isinstance(keys, np.ndarray) and keys.dtype == np.int64:
            fields[_KEYS], keys_shape = keys.tobytes(), keys.shape
        fields[_SERIALS] = serials.start, serials.stop, serials.step
        if self._arena is not None:
            pending.slot = self._arena.acquire()
            slot = pending.slot.number, pending.slot.capacity
        worker.channel.send(("task", (fields, keys_shape, self.size, slot)))

    def _accept(self, worker: ProcessWorker, reply: Any) -> PendingTask:
        items, timing, rest, written = reply
        pending = self._finish(worker, Result(items, timing and TaskTiming(*timing), *rest))
        if self._arena is None:  # Without shared memory, the reply holds the bytes themselves.
            contents = aligned_copy(np.frombuffer(written, np.uint8))
            pending.encoded = EncodedBatches(lambda: (contents, False))
        else:
            pending.slot.used, pending.slot.capacity = written
            pending.encoded = self._arena.batches_in(pending.slot, self._most_leases)
        return pending

    def _replace_unconnected(self) -> list[WorkerDeath]:
        """Replace the workers that have ended before sending their first message."""
        self._unconnected = [
            worker
            for worker in self._unconnected
            if worker.pid is None and self.workers.get(worker.number) is worker
        ]
        ended = [worker for worker in self._unconnected if worker.launcher.has_ended(worker.token)]
        return list(map(self._replace, ended))

    def _replace(self, worker: ProcessWorker) -> WorkerDeath:
        code = worker.launcher.reap(worker.token)
        if code > FORK_FAILED and self.forked:
            errno = code - FORK_FAILED
            raise OSError(errno, f"Cannot fork a worker process: {os.strerror(errno)}")
        status = self.statuses.of(worker.number).tolist()
        # A worker may have connected although we haven't read its message. Its status shows that.
        is_unconnected = worker.pid is None and status[TASK] == IDLE
        if is_unconnected and _signal_name(code) not in ("SIGKILL", "SIGTERM"):
            raise RuntimeError(  # It wasn't killed from outside, so a new one would fail too.
                f"Worker {worker.number} {_describe_exit(code)} before it connected to the loader. "
                f"Look on standard error for the cause. The worker was run by {sys.executable}."
            )
        self._stop(worker)
        self._free_task_slots(worker)
        del self.workers[worker.number]
        self._add(worker.number)
        return WorkerDeath(worker.number, _describe_exit(code), list(worker.pending_tasks), status)

    def _stop(self, worker: ProcessWorker) -> None:
        del self._by_fd[worker.channel.fd]
        worker.channel.close()

    def _free_task_slots(self, worker: ProcessWorker) -> None:
        for pending in worker.pending_tasks:
            self._free_slot(pending.slot)
            pending.slot = None

    def _free_slot(self, slot: Slot | None) -> None:
        if self._arena is not None and slot is not None:
            self._arena.empty(slot)  # We don't know its size, since a worker may have enlarged it.
            self._arena.release(slot)


def _describe_exit(code: int) -> str:
    if name := _signal_name(code):
        return f"was killed by {name}" + (", perhaps for lack of memory" * (name == "SIGKILL"))
    return f"exited with code {code}"


def _signal_name(code: int) -> str | None:
    with suppress(ValueError):
        return signal.Signals(-code if code < 0 else code - 128).name
    return None
