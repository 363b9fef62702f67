"""Starts workers as fresh interpreters, where forking is unsafe or impossible.

Unlike `multiprocessing`, this doesn't run the user's script again, and works in daemon processes.
"""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from feedline._system import forks
from feedline._workers import child, worker_setup
from feedline._workers.pool import GRACE

_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import main; main()"
)


class SpawnLauncher:
    def __init__(self, handles: child.Handles) -> None:
        self._handles = handles
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, connection: socket.socket, number: int) -> int:
        """Returns a token for the worker."""
        for pid, process in list(self._processes.items()):
            if process.poll() == 0:  # It exited because the pool shrank.
                self.reap(pid)
        fds = [fd for fd in (connection.fileno(), *self._handles) if isinstance(fd, int)]
        executable, environment = _interpreter()
        with forks.lock:
            process = subprocess.Popen(
                [executable, "-c", _BOOT],
                stdin=subprocess.PIPE,
                env={**os.environ, **worker_setup.ENVIRONMENT, **environment},
                pass_fds=() if sys.platform == "win32" else fds,
                start_new_session=True,  # Ctrl-C is for the training process.
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            assert process.stdin is not None
            forks.private(process.stdin)
        self._processes[process.pid] = process
        with suppress(OSError):  # It has died already, which the pool is about to notice.
            share = getattr(connection, "share", None)  # Windows doesn't inherit it.
            end = share(process.pid) if share else connection.fileno()
            process.stdin.write(pickle.dumps(sys.path) + pickle.dumps((end, number, self._handles)))
            process.stdin.flush()
        return process.pid

    def has_ended(self, token: int) -> bool:
        """On Windows, a socket that the worker never opened may not close when it dies."""
        return token not in self._processes or self._processes[token].poll() is not None

    def reap(self, token: int) -> int:
        """Make sure that the worker is dead, and return its exit code."""
        if (process := self._processes.pop(token, None)) is None:
            return 0
        if hasattr(os, "killpg"):  # This also ends any process that the dataset started.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(token, signal.SIGKILL)
        process.kill()
        assert process.stdin is not None
        with suppress(OSError):
            process.stdin.close()
        return process.wait()

    def close(self) -> None:
        for process in self._processes.values():
            process.terminate()
        deadline = time.monotonic() + GRACE
        for pid, process in list(self._processes.items()):
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))
            self.reap(pid)


def _interpreter() -> tuple[str, dict[str, str]]:
    """The program to start, and the environment variables that it needs.

    In a Windows venv, `sys.executable` only launches the interpreter, as another process. We
    share a socket with the process that we start, so we take the launcher's place (bpo-35797).
    """
    base = getattr(sys, "_base_executable", sys.executable)
    if sys.platform == "win32" and os.path.normcase(base) != os.path.normcase(sys.executable):
        return base, {"__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, {}


def main() -> NoReturn:
    end, number, handles = pickle.load(sys.stdin.buffer)
    connection = socket.socket(fileno=end) if isinstance(end, int) else socket.fromshare(end)  # type: ignore[attr-defined]
    connection.set_inheritable(False)
    child.main(connection, number, handles, None, _die_with_the_trainer)


def _die_with_the_trainer() -> None:
    """Exit when our standard input closes. Only the training process holds its other end."""
    pipe = os.dup(0)
    worker_setup.detach_stdin()
    if sys.platform == "linux":
        worker_setup.kill_group_on_hangup(pipe)

    def watch() -> None:
        os.read(pipe, 1)
        if hasattr(os, "killpg"):
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
