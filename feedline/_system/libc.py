"""Linux's memory calls, made directly.

Python's `mmap.mmap` lacks some and holds a descriptor for each mapping. conda's builds of Python
have no `os.memfd_create`.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import io
import mmap
import os
from typing import Any

_MAP_FAILED = ctypes.c_void_p(-1).value
_MREMAP_MOVE_TO = 1 | 2  # MREMAP_MAYMOVE | MREMAP_FIXED
_MADV_POPULATE_WRITE = 23
_PUNCH_HOLE = 1 | 2  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_MFD_CLOEXEC = 1
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360, "s390x": 350}


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number, offset = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64
    libc.mmap.argtypes = [address, size, number, number, number, offset]
    libc.mremap.argtypes = [address, size, size, number, address]
    libc.mmap.restype = libc.mremap.restype = address
    libc.munmap.argtypes = [address, size]
    libc.madvise.argtypes = [address, size, number]
    libc.fallocate.argtypes = [number, number, offset, offset]
    return libc


def _checked(address: int) -> int:
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map a batch's memory: {os.strerror(code)}")
    return address


def memory_file(name: str) -> io.FileIO:
    """A new, empty file that lives in memory and has no path."""
    libc = _libc()
    if hasattr(libc, "memfd_create"):
        fd = libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    elif number := _SYS_MEMFD_CREATE.get(os.uname().machine):  # glibc is older than 2.27.
        fd = libc.syscall(ctypes.c_long(number), name.encode(), ctypes.c_long(_MFD_CLOEXEC))
    else:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(fd, "r+")


def map_file(fd: int, offset: int, size: int, flags: int) -> int:
    return _checked(_libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset))


def unmap(address: int, size: int) -> None:
    _libc().munmap(address, size)


def advise(address: int, size: int, advice: int) -> None:
    _libc().madvise(address, size, advice)


def copy_on_write_now(address: int, size: int) -> None:
    """Give a private mapping its own pages, so that it no longer follows the file."""
    if _libc().madvise(address, size, _MADV_POPULATE_WRITE):  # New in Linux 5.14.
        pages = memoryview((ctypes.c_char * size).from_address(address)).cast("B")
        pages[:: mmap.PAGESIZE] = pages[:: mmap.PAGESIZE]  # One step, which keeps the GIL.


def move(source: int, size: int, target: int) -> None:
    """Put one mapping in the place of another, atomically."""
    _checked(_libc().mremap(source, size, size, _MREMAP_MOVE_TO, target))


def punch_hole(fd: int, offset: int, size: int) -> bool:
    """Free part of a file. False if the system refuses, as gVisor does."""
    return not _libc().fallocate(fd, _PUNCH_HOLE, offset, size)
