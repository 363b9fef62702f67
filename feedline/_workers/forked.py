"""Starts workers by forking a template process, which is forked once from the training process.

So every worker sees the dataset as it was at the epoch's start, and growing the pool or replacing
a worker never forks the training process in the middle of a step. The template also cleans up: it
ends all workers when its socket closes, whether the pool closed it or the training process was
killed. Each worker leads a process group, so that any process that the dataset starts ends with it.
"""

from __future__ import annotations

import ctypes
import errno
import gc
import os
import select
import signal
import socket
import struct
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from feedline._system import forks
from feedline._transport.regions import make_kept_batches_private
from feedline._workers import child, worker_setup
from feedline._workers.inherited_files import prepare_for_fork
from feedline._workers.pool import GRACE
from feedline._workers.tasks import Job

# To the template: (token, worker number) with a socket to start one, or without to kill it.
# From the template: (token, exit code).
_MESSAGE = struct.Struct("qq")
FORK_FAILED = 1000  # This plus the error's number stands in for an exit code.
_PR_SET_PDEATHSIG = 1
_PATIENCE = 5.0  # Seconds after which a template that doesn't answer is killed.

Ends = tuple[socket.socket, ...]


class ForkLauncher:
    def __init__(self, job: Job, handles: child.Handles) -> None:
        reopen_files, pools = prepare_for_fork(job), worker_setup.thread_pools()
        make_kept_batches_private()  # The fork would do it too, but would swallow a Ctrl-C.
        worker_setup.flush_output()  # Or each child would print it again.
        self._exits: dict[int, int] = {}
        self._tokens = 0

        def run_worker(connection: socket.socket, number: int, watch: Callable[[], None]) -> None:
            def prepare() -> None:
                worker_setup.reset_multiprocessing()
                watch()
                reopen_files()

            child.main(connection, number, inherited, job, prepare)

        with forks.lock, ExitStack() as for_template:

            def copy(fd: Any) -> Any:
                """Duplicate a descriptor, since every forked child closes all loaders' own."""
                if fd is not None:
                    for_template.callback(os.close, fd := os.dup(fd))
                return fd

            inherited = child.Handles(*map(copy, handles))
            # Made here, so that a shortage of descriptors is raised in the training process.
            wakeup = tuple(map(for_template.enter_context, socket.socketpair()))
            self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            for_template.enter_context(theirs)
            forks.private(self._control).setblocking(True)
            self._pid = os.fork()
            if self._pid == 0:
                _Template(theirs, wakeup, run_worker).run(lambda: worker_setup.cap_threads(pools))

    def start(self, connection: socket.socket, number: int) -> int:
        """Returns a token for the worker. ConnectionError if the template is gone."""
        self._tokens += 1
        self._signal(signal.SIGCONT)
        while self._receive(0.0):
            pass
        if self._control.fileno() < 0:
            raise ConnectionError("The template has been closed")
        socket.send_fds(self._control, [_MESSAGE.pack(self._tokens, number)], [connection.fileno()])
        return self._tokens

    def has_ended(self, token: int) -> bool:
        """Always False: the pool learns of a forked worker's death when its socket closes."""
        return False

    def reap(self, token: int) -> int:
        """Make sure that the worker is dead, and return its exit code."""
        self._signal(signal.SIGCONT)
        with suppress(OSError):
            self._control.send(_MESSAGE.pack(token, 0))
        while token not in self._exits:
            if not self._receive(_PATIENCE):
                self._kill()  # Workers die with their template.
                return -signal.SIGKILL
        return self._exits.pop(token)

    def close(self) -> None:
        try:
            self._signal(signal.SIGCONT)
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
            while self._receive(GRACE + _PATIENCE):
                pass
        finally:
            self._kill()

    def _kill(self) -> None:
        if self._control.fileno() >= 0:
            self._signal(signal.SIGKILL)
            self._control.close()
            with suppress(ChildProcessError):
                os.waitpid(self._pid, 0)

    def _signal(self, number: int) -> None:
        if self._control.fileno() >= 0:  # Afterwards, its process id may be another's.
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _receive(self, seconds: float) -> bool:
        """Note one worker's exit. False if the template is silent for that long, or gone."""
        with suppress(ConnectionError):
            if self._control.fileno() >= 0 and readable([self._control], seconds):
                if data := self._control.recv(_MESSAGE.size):
                    token, code = _MESSAGE.unpack(data)
                    self._exits[token] = code
                return bool(data)
        return False


class _Template:
    def __init__(
        self, control: socket.socket, wakeup: Ends, run_worker: Callable[..., None]
    ) -> None:
        self._control, self._run_worker = control, run_worker
        self._woken, self._waker = map(forks.private, wakeup)
        self._tokens: dict[int, int] = {}  # by process id
        self._hangup_sockets: dict[int, Ends] = {}  # by process id; see `_die_on_hangup`

    def run(self, prepare: Callable[[], None]) -> NoReturn:
        try:
            # Garbage collection would copy inherited pages, and run inherited finalizers.
            gc.freeze()
            os.setpgid(0, 0)  # Ctrl-C is for the training process.
            worker_setup.drop_signal_handlers()
            worker_setup.detach_stdin()
            prepare()
            self._control.setblocking(True)
            self._woken.setblocking(True)
            self._waker.setblocking(False)
            signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            forks.private(self._control)
            with suppress(ConnectionError):
                self._serve()
            self._end_workers()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _serve(self) -> None:
        while True:
            if self._control.fileno() in self._wait([self._control, self._woken], None):
                data, fds, flags, _ = socket.recv_fds(self._control, _MESSAGE.size, 1)
                if not data:
                    return
                token, number = _MESSAGE.unpack(data)
                self._obey(token, number, fds, is_cut=bool(flags & socket.MSG_CTRUNC))
            # This follows every wait, since the wait has used up any notice of a child's death.
            for token, code in self._reap():
                self._control.send(_MESSAGE.pack(token, code))

    def _obey(self, token: int, number: int, fds: list[int], is_cut: bool) -> None:
        if is_cut:  # We had no descriptor free for the worker's socket.
            self._control.send(_MESSAGE.pack(token, FORK_FAILED + errno.EMFILE))
        elif not fds:
            self._signal(signal.SIGKILL, token)
        else:
            try:
                self._fork(token, number, fds[0])
            except OSError as error:  # There are too many processes or open files.
                self._control.send(_MESSAGE.pack(token, FORK_FAILED + (error.errno or 1)))
            os.close(fds[0])

    def _fork(self, token: int, number: int, fd: int) -> None:
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        if (pid := os.fork()) == 0:
            try:
                worker_setup.drop_signal_handlers()
                os.setpgid(0, 0)
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                held: list[socket.socket] = []
                os.set_inheritable(fd, False)
                connection = socket.socket(fileno=fd)
                connection.setblocking(True)
                self._run_worker(
                    connection, number, lambda: held.extend(_die_on_hangup(ours, theirs))
                )
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        _close(theirs)
        self._tokens[pid], self._hangup_sockets[pid] = token, tuple(map(forks.private, ours))

    def _end_workers(self) -> None:
        self._signal(signal.SIGTERM)
        deadline = time.monotonic() + GRACE
        while self._tokens and (left := deadline - time.monotonic()) > 0:
            if not self._reap():
                self._wait([self._woken], left)
        self._signal(signal.SIGKILL)
        for pid in self._tokens:
            os.waitpid(pid, 0)

    def _signal(self, number: int, only: int | None = None) -> None:
        for pid, token in self._tokens.items():
            if only in (None, token):
                os.kill(pid, number)

    def _reap(self) -> list[tuple[int, int]]:
        exits = []
        while self._tokens and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            _close(self._hangup_sockets.pop(ended[0]))
            exits.append((self._tokens.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])))
        return exits

    def _wait(self, sockets: list[socket.socket], seconds: float | None) -> list[int]:
        ready = readable(sockets, seconds)
        if self._woken.fileno() in ready:
            self._woken.recv(4096)
        return ready


def _die_on_hangup(templates: Ends, own: Ends) -> Ends:
    """Have Linux kill this worker's process group when either the worker or the template dies.

    Returns the sockets that the worker must keep open. If both processes are killed at once, each
    could close its end of a pair just before the other's hang-up reached it. So there are two
    pairs, which the two processes hold, and hence close, in opposite orders.
    """
    import fcntl

    for end in (*templates, *own):
        worker_setup.kill_group_on_hangup(end.fileno())
    moved = socket.socket(fileno=fcntl.fcntl(own[0], fcntl.F_DUPFD_CLOEXEC, own[1].fileno()))
    _close((*templates, own[0]))
    return forks.private(own[1]), forks.private(moved)


def _close(ends: Ends) -> None:
    for end in ends:
        end.close()


def readable(sockets: list[socket.socket], seconds: float | None) -> list[int]:
    poller = select.poll()
    for each in sockets:
        poller.register(each, select.POLLIN)
    return [fd for fd, _ in poller.poll(None if seconds is None else seconds * 1000)]
