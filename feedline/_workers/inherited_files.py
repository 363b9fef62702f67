"""What a dataset holds that workers can't simply share: open files, and threads."""

from __future__ import annotations

import io
import os
import queue
import stat
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from feedline._system.attributes import reachable
from feedline._system.errors import is_out_of_descriptors
from feedline._workers.tasks import Job

Held = Iterable[tuple[str, Any]]  # objects, with their paths

_locks: weakref.WeakKeyDictionary[Any, threading.Lock] = weakref.WeakKeyDictionary()  # by file
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


def prepare_for_fork(job: Job) -> Callable[[], None]:
    """Note the open files and thread pools. Each worker calls the result to get its own."""
    roots = ("dataset", "collate_fn")
    held = [each for name in roots for each in reachable(job.user_objects[name], name)]
    _warn_of_threads(held)
    files, executors = _descriptors_being_read(held), _running_executors()

    def reopen() -> None:
        # Forked processes share a file's offset, so that one's seek would move another's read.
        for fd, flags, offset, noted in files:
            try:
                if not os.path.samestat(os.fstat(fd), noted):  # Its number has been reused.
                    continue
                own = os.open(f"/proc/self/fd/{fd}", flags)
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)
            except OSError as error:  # It has usually been closed since, by a hook of the fork.
                if is_out_of_descriptors(error):
                    raise
        # A fork copies no threads, so make each ThreadPoolExecutor start new ones.
        for executor in executors:
            executor._threads, executor._work_queue = set(), queue.SimpleQueue()
            executor._idle_semaphore = threading.Semaphore(0)
            executor._shutdown_lock = threading.Lock()

    return reopen


def file_locks(job: Job) -> list[threading.Lock]:
    """The locks that a worker thread holds while it loads, so that no other seeks in its files."""
    if not job.threads_share_files:
        return []
    files = _readable_files(reachable(job.user_objects["dataset"]))
    if files:
        warnings.warn(
            f"{next(iter(files))} is an open file, so worker threads take turns to load. Use "
            "worker_mode='process', or set thread_safe = True on the dataset if it reads with "
            "os.pread or under a lock.",
            RuntimeWarning,
            stacklevel=2,
        )
    return [_locks.setdefault(file, threading.Lock()) for file in sorted(files.values(), key=id)]


def _readable_files(held: Held) -> dict[str, Any]:
    files = {}
    for path, value in held:
        if issubclass(type(value), io.IOBase):
            with suppress(OSError, ValueError):
                if value.readable() and value.seekable():
                    files[path] = value
    return files


def _descriptors_being_read(held: Held) -> list[tuple[int, int, int, os.stat_result]]:
    """(descriptor, flags, offset, status) of files open read-only, or that the dataset holds."""
    import fcntl

    ours, found = set(), []
    for file in _readable_files(held).values():
        with suppress(OSError, ValueError):
            ours.add(file.fileno())
    with suppress(FileNotFoundError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                reads = flags & os.O_ACCMODE == os.O_RDONLY or fd in ours
                if fd > 2 and reads and stat.S_ISREG((status := os.fstat(fd)).st_mode):
                    flags &= os.O_ACCMODE | os.O_APPEND | os.O_DIRECT
                    found.append((fd, flags, os.lseek(fd, 0, os.SEEK_CUR), status))
    return found


def _running_executors() -> list[Any]:
    """Every ThreadPoolExecutor that has a thread, since the dataset may use a global one."""
    if (module := sys.modules.get("concurrent.futures.thread")) is None:
        return []
    threads = [vars(thread).copy() for thread in threading.enumerate()]
    # Such a thread's first argument is a weak reference to its executor.
    found = [t["_args"][0]() for t in threads if t.get("_target") is module._worker]
    return [executor for executor in found if executor is not None]


def _warn_of_threads(held: Held) -> None:
    """Warn if the dataset holds a running thread, as a thread pool or a process pool does."""
    for path, value in held:
        if (
            issubclass(type(value), threading.Thread)
            and value in threading.enumerate()
            and value not in (threading.current_thread(), threading.main_thread())
            and value.name != "QueueFeederThread"  # multiprocessing starts another.
        ):
            warnings.warn(
                f"{path} is a running thread, which worker processes don't inherit. A worker that "
                "waits for it will hang. Start threads and pools on first use or in "
                "worker_init_fn, or pass worker_mode='thread'.",
                RuntimeWarning,
                stacklevel=2,
            )
            return
