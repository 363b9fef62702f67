"""Finds the ends of a file's lines, at close to the speed at which the file can be read."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from feedline._random.permutation import Indices
from feedline.datasets._storage import File, compression
from feedline.datasets._storage.sequential import SequentialReader

Chunk = tuple[bytes, Indices]  # some of a file's bytes, and the offset after each newline in them

_CHUNK = 1 << 21
_THREADS = 2  # for one file
_POSITION_OF_BIT = np.array([byte.bit_length() - 1 for byte in range(256)], np.int8)


def chunks(file: File, module: str | None) -> Generator[Chunk, None, None]:
    """All of the file in order, unpacked by `module` if there is one."""
    if module is None and not file.remote and file.size > _THREADS * _CHUNK:
        yield from _in_threads(file)
        return
    source = SequentialReader(file) if module is None else compression.Stream(file, module)
    while data := source.read(_CHUNK):
        yield data, line_ends(data)


def line_ends(data: bytes) -> Indices:
    """NumPy searches a sparse array byte by byte, so this passes over 64 bytes at a time first."""
    is_newline = np.frombuffer(data, np.uint8) == ord("\n")
    if len(data) % 64 == 0:
        words = np.packbits(is_newline, bitorder="little").view(np.uint64)
        (word_numbers,) = (words != 0).nonzero()
        flags = words.take(word_numbers).view(np.uint8)
        (places,) = (flags != 0).nonzero()
        flags = flags.take(places)
        if not (flags & (flags - 1)).any():  # No eight bytes hold two newlines.
            starts = word_numbers.take(places >> 3) * 64 + (places & 7) * 8
            ends: Indices = starts + (_POSITION_OF_BIT.take(flags) + 1)
            return ends
    return np.flatnonzero(is_newline) + 1


def _in_threads(file: File) -> Iterator[Chunk]:
    def chunk_at(offset: int) -> Chunk:
        data = file.read(offset, min(_CHUNK, file.size - offset))
        return data, line_ends(data)

    coming: deque[Future[Chunk]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for offset in range(0, file.size, _CHUNK):
            coming.append(pool.submit(chunk_at, offset))
            if len(coming) > 2 * _THREADS:
                yield coming.popleft().result()
        yield from (future.result() for future in coming)
