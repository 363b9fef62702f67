"""A file, in memory or on a disk, that several processes and threads read and write at once."""

from __future__ import annotations

import errno
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from feedline._system import libc
from feedline._system.errors import is_out_of_descriptors

_FLAGS = os.O_RDWR | getattr(os, "O_BINARY", 0)
_TEMPORARY = getattr(os, "O_TEMPORARY", 0)  # Windows deletes such a file at its last close.
_LOCKED_BYTE = 1 << 43  # Windows lets nobody else read a locked byte, so it is past all the data.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.01

# The system's lock belongs to a whole process, so its threads take this one first.
_writing = threading.Lock()
_seeking = threading.Lock()  # for systems that can't read at an offset in one call
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writing._at_fork_reinit)  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=_seeking._at_fork_reinit)  # type: ignore[attr-defined]


class SharedFile:
    """A forked process inherits the descriptor, and a pickle opens the same file again."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self.path = descriptor, path

    def __del__(self, close: Any = os.close) -> None:
        close(self.descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return on_disk, (self.path,)

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def resize(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def read(self, offset: int, length: int) -> bytearray:
        """The result is shorter than `length` if the file ends sooner."""
        data = bytearray(length)
        return data[: self.read_into(data, offset)]

    def read_into(self, buffer: Any, offset: int) -> int:
        """Return the number of bytes that were read."""
        view, done = memoryview(buffer), 0
        while done < len(view) and (count := _read_at(self.descriptor, view[done:], offset + done)):
            done += count
        return done

    def write(self, offset: int, data: bytes) -> None:
        view, done = memoryview(data), 0
        while done < len(view):
            done += _write_at(self.descriptor, view[done:], offset + done)

    @contextmanager
    def locked(self, timeout: float) -> Iterator[None]:
        """Keep other writers out. The system releases the lock of a process that is killed."""
        deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
        with _writing:
            try:
                while not _try_lock(self.descriptor):
                    if time.monotonic() >= deadline:
                        message = "Another process, which may be suspended, holds the lock"
                        raise TimeoutError(errno.ETIMEDOUT, message, self.path)
                    time.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                yield
            finally:
                with suppress(OSError):  # Windows objects if the lock was never taken.
                    _lock(self.descriptor, False)


class _MemoryFile(SharedFile):
    """Its `path` is only a unique name. Other processes reach it through ours, in /proc."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_memory, (f"/proc/{os.getpid()}/fd/{self.descriptor}", self.path)


class _TemporaryFile(SharedFile):
    """Stands in for a memory file on systems that have none. Its maker deletes it."""

    maker: int | None = None

    def __del__(self, close: Any = os.close, getpid: Any = os.getpid) -> None:
        close(self.descriptor)
        if self.maker == getpid():
            with suppress(OSError):
                os.unlink(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_temporary, (self.path,)


def on_disk(path: str) -> SharedFile:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return SharedFile(os.open(path, _FLAGS | os.O_CREAT, 0o666), path)


def in_memory() -> SharedFile:
    """A new, empty file, which lasts only as long as the program."""
    name = f"feedline-cache-{os.urandom(16).hex()}"
    if sys.platform == "linux":
        try:
            with libc.memory_file(name) as memory:
                return _MemoryFile(os.dup(memory.fileno()), name)
        except OSError as error:
            if is_out_of_descriptors(error):
                raise
    path = os.path.join(tempfile.gettempdir(), name)
    file = _TemporaryFile(os.open(path, _FLAGS | _TEMPORARY | os.O_CREAT | os.O_EXCL, 0o600), path)
    file.maker = os.getpid()
    return file


def _reopen_memory(link: str, name: str) -> SharedFile:
    """On another host or in a later run the link leads elsewhere, and the result is a new file."""
    with suppress(FileNotFoundError, PermissionError, ProcessLookupError):
        if name in os.readlink(link):
            return _MemoryFile(os.open(link, _FLAGS), name)
    return in_memory()


def _reopen_temporary(path: str) -> SharedFile:
    with suppress(FileNotFoundError, PermissionError):
        return _TemporaryFile(os.open(path, _FLAGS | _TEMPORARY), path)
    return in_memory()


def _read_at(descriptor: int, view: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [view], offset)
    with _seeking, open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(view) or 0


def _write_at(descriptor: int, view: memoryview, offset: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, view, offset)
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, view)


def _try_lock(descriptor: int) -> bool:
    try:
        _lock(descriptor, True)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _lock(descriptor: int, take: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        with _seeking:
            os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK if take else msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        # Unlike that of `flock`, this lock isn't shared with forked processes.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if take else fcntl.LOCK_UN)
