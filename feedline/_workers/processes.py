"""Workers that are processes, each behind one socket."""

from __future__ import annotations

import os
import select
import selectors
import signal
import sys
import time
from contextlib import ExitStack, suppress

from feedline._system import forks
from feedline._system.ranks import jax_is_running
from feedline._transport.arena import Arena, Slot
from feedline._transport.channel import Channel, frame
from feedline._transport.encoded import MessageBatches, SlotBatches
from feedline._workers import child
from feedline._workers.forked import FORK_FAILED, ForkLauncher
from feedline._workers.messages import Hello, Reply, Request
from feedline._workers.pool import GRACE, PendingTask, Pool, Worker, WorkerDeath
from feedline._workers.spawned import SpawnLauncher
from feedline._workers.tasks import Job
from feedline._workers.worker_status import IDLE, TASK, SharedStatusTable

_KEPT_SLOTS = 8  # A user who holds on to more than these gets copies.

# poll() keeps no descriptor that a fork would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_READ, _READ_AND_WRITE = selectors.EVENT_READ, selectors.EVENT_READ | selectors.EVENT_WRITE


def can_fork() -> bool:
    method = os.environ.get("FEEDLINE_START_METHOD", "")
    if method not in ("", "fork", "spawn"):
        raise ValueError(f"FEEDLINE_START_METHOD must be 'fork' or 'spawn', got {method!r}")
    return sys.platform == "linux" and method != "spawn" and not jax_is_running()


class ProcessWorker(Worker):
    def __init__(self, number: int, channel: Channel, launcher: Launcher, token: int) -> None:
        super().__init__(number)
        self.channel, self.launcher, self.token = channel, launcher, token
        self.sending = False
        self.unopened = 0  # shipments


Launcher = ForkLauncher | SpawnLauncher


class ProcessPool(Pool[ProcessWorker]):
    kind = "process"

    def __init__(self, job: Job, arena: Arena | None, spawn: bool) -> None:
        self._cleanup = ExitStack()
        statuses = SharedStatusTable()
        self._cleanup.callback(statuses.close)
        super().__init__(job, statuses)
        self._arena, self._spawn = arena, spawn
        self._most_leases = _KEPT_SLOTS + job.lanes
        self._selector: selectors.BaseSelector = _Selector()
        self._shipment = b""
        self._shipment_slots: list[Slot | None] = []  # The latest is last.
        self._unconnected: list[ProcessWorker] = []
        self._cleanup.callback(self._free_shipments, keep=0)
        try:
            self._stacks, their_stacks = map(self._cleanup.enter_context, forks.socket_pair())
            self._handles = child.Handles(
                None if arena is None else arena.file.fileno(),
                statuses.handle,
                None if child.STACK_SIGNAL is None else their_stacks.fileno(),
            )
            self._launcher = self._make_launcher()
        except BaseException:
            self._cleanup.close()
            raise
        self._cleanup.callback(lambda: self._launcher.close())  # It may have been replaced.

    @property
    def reusable(self) -> bool:  # type: ignore[override]
        """Once forking is unsafe, forked workers are kept: they have the trainer's modules."""
        return not (self.forked and can_fork())

    def renew(self, job: Job) -> None:
        self.job = job
        self._ship()
        for worker in self.workers.values():
            self._post_shipment(worker)

    def collect(self, timeout: float) -> list[PendingTask | WorkerDeath]:
        events: list[PendingTask | WorkerDeath] = []
        for key, mask in self._selector.select(timeout):
            worker: ProcessWorker = key.data
            if mask & selectors.EVENT_WRITE:
                self._post(worker)
            try:
                messages = worker.channel.receive() if mask & _READ else []
            except EOFError:  # The kernel closes a dead process's socket.
                events.append(self._replace(worker))
                continue
            for message in messages:
                if type(message) is tuple:
                    events.append(self._accept(worker, Reply.from_plain(message)))
                elif isinstance(message, Hello):
                    self._greet(worker, message)
                else:
                    raise message.error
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
            with suppress(OSError):  # It may be holding a lock, so it gets time to unwind.
                worker.channel.socket.settimeout(max(deadline - time.monotonic(), 1e-3))
                while worker.channel.socket.recv(1 << 16):
                    pass
            worker.launcher.reap(worker.token)
            self._stop(worker)
            self._take_back(worker)
        return True

    def stack_of(self, number: int) -> str:
        pid, text = self.workers[number].pid, b""
        if pid is not None and child.STACK_SIGNAL is not None:
            with suppress(ProcessLookupError):
                os.kill(pid, child.STACK_SIGNAL)
            poller = select.poll()
            poller.register(self._stacks, select.POLLIN)
            while poller.poll(50 if text else 500):  # It comes in many small writes.
                text += self._stacks.recv(1 << 16)
        return text.decode(errors="replace")

    def close(self) -> None:
        self.statuses.cancel_through(sys.maxsize)
        workers = list(self.workers.values())
        self.workers.clear()
        with self._cleanup:
            for worker in workers:
                self._stop(worker)
        for worker in workers:  # Only now is nobody writing to their slots.
            self._take_back(worker)

    def _make_launcher(self) -> Launcher:
        self.forked = can_fork() and not self._spawn
        if self.forked:
            return ForkLauncher(self.job, self._handles)
        self._ship()
        return SpawnLauncher(self._handles)

    def _ship(self) -> None:
        from feedline._transport.dataset_pickle import ship

        job = self.job
        shipment, slot = ship(job, job.user_objects, self._arena)
        self._shipment = frame(shipment)
        self._shipment_slots.append(slot)

    def _post_shipment(self, worker: ProcessWorker) -> None:
        worker.unopened += 1
        self._post(worker, self._shipment)

    def _greet(self, worker: ProcessWorker, hello: Hello) -> None:
        worker.pid, worker.ready = hello
        if hello.ready and worker.unopened:
            worker.unopened -= 1
            # A worker that is slow to start has yet to open those of earlier epochs.
            if not any(each.unopened for each in self.workers.values()):
                self._free_shipments(keep=1)

    def _free_shipments(self, keep: int) -> None:
        while len(self._shipment_slots) > keep:
            if (slot := self._shipment_slots.pop(0)) is not None and self._arena is not None:
                self._arena.empty(slot)
                self._arena.release(slot)

    def _start(self, number: int) -> ProcessWorker:
        self.statuses.of(number)[TASK] = IDLE
        ours, theirs = forks.socket_pair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            try:
                token = self._launcher.start(theirs, number)
            except ConnectionError:  # The template was killed.
                self._launcher.close()
                self._launcher = self._make_launcher()
                token = self._launcher.start(theirs, number)
            on_failure.pop_all()
        ours.setblocking(False)
        worker = ProcessWorker(number, Channel(ours), self._launcher, token)
        self._selector.register(ours, _READ, worker)
        self._unconnected.append(worker)
        if self._shipment:
            self._post_shipment(worker)
        return worker

    def _send(self, worker: ProcessWorker, pending: PendingTask) -> None:
        pending.slot = slot = Slot(0) if self._arena is None else self._arena.acquire()
        request = Request(pending.task, self.size, slot.number, slot.capacity)
        self._post(worker, frame(request.to_plain()))

    def _post(self, worker: ProcessWorker, framed: bytes = b"") -> None:
        worker.channel.send(framed)
        if worker.sending != bool(worker.channel.unsent):
            worker.sending = not worker.sending
            events = _READ_AND_WRITE if worker.sending else _READ
            self._selector.modify(worker.channel.socket, events, worker)

    def _accept(self, worker: ProcessWorker, reply: Reply) -> PendingTask:
        pending = self._finish(worker, reply.result)
        if self._arena is None:
            pending.encoded = MessageBatches(reply.data or bytearray())
        else:
            pending.slot.used, pending.slot.capacity = reply.used, reply.capacity
            pending.encoded = SlotBatches(self._arena, pending.slot, self._most_leases)
        return pending

    def _replace_unconnected(self) -> list[WorkerDeath]:
        """Look for workers that have ended before they said a word."""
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
            raise OSError(code - FORK_FAILED, f"Cannot fork: {os.strerror(code - FORK_FAILED)}")
        status = self.statuses.of(worker.number).tolist()
        is_unconnected = worker.pid is None and status[TASK] == IDLE  # Its Hello may be unread.
        if is_unconnected and _signal_name(code) not in ("SIGKILL", "SIGTERM"):
            raise RuntimeError(  # Nobody ended it from outside, so another would fare the same.
                f"Worker {worker.number} {_describe_exit(code)} before it connected to the loader. "
                f"It runs {sys.executable}, and any message of its own is on standard error."
            )
        self._stop(worker)
        self._take_back(worker)
        del self.workers[worker.number]
        self.workers[worker.number] = self._start(worker.number)
        return WorkerDeath(worker.number, _describe_exit(code), list(worker.pending_tasks), status)

    def _stop(self, worker: ProcessWorker) -> None:
        self._selector.unregister(worker.channel.socket)
        worker.channel.close()

    def _take_back(self, worker: ProcessWorker) -> None:
        for pending in worker.pending_tasks:
            if self._arena is not None and pending.slot is not None:
                self._arena.empty(pending.slot)  # The worker may have enlarged it.
                self._arena.release(pending.slot)
            pending.slot = None


def _describe_exit(code: int) -> str:
    if name := _signal_name(code):
        return f"was killed by {name}" + (", perhaps for lack of memory" * (name == "SIGKILL"))
    return f"exited with code {code}"


def _signal_name(code: int) -> str | None:
    with suppress(ValueError):
        return signal.Signals(-code if code < 0 else code - 128).name
    return None
