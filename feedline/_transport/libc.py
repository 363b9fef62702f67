"""The Linux memory calls that `mmap.mmap` lacks. It also holds a descriptor per mapping."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from typing import Any

_MAP_FAILED = ctypes.c_void_p(-1).value
_MREMAP_MOVE_TO = 1 | 2  # MREMAP_MAYMOVE | MREMAP_FIXED
_MADV_POPULATE_WRITE = 23
_PUNCH_HOLE = 1 | 2  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE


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


def punch_hole(fd: int, offset: int, size: int) -> None:
    _libc().fallocate(fd, _PUNCH_HOLE, offset, size)
