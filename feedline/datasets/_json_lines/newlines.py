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
_STEP = 1 << 18  # Comparing this many bytes at a time keeps the result in the processor's cache.
_NEWLINE = ord("\n")
_BIT_LENGTHS = np.array([byte.bit_length() for byte in range(256)], np.int64)


def chunks(file: File, module: str | None) -> Generator[Chunk, None, None]:
    """All of the file in order, unpacked by `module` if there is one."""
    if module is None and not file.remote and file.size > _THREADS * _CHUNK:
        yield from _in_threads(file)
        return
    source = SequentialReader(file) if module is None else compression.Stream(file, module)
    while data := source.read(_CHUNK):
        yield data, line_ends(data)


def line_ends(data: bytes) -> Indices:
    """The offset after each newline. It equals `np.flatnonzero(values == _NEWLINE) + 1`.

    That search goes byte by byte, and is several times slower. This one makes a bit for each byte,
    finds the 64-bit words that have a bit set, and then looks only at the bytes of those words.
    """
    values = np.frombuffer(data, np.uint8)
    bits = np.zeros(len(values) // 64 + 1, np.uint64).view(np.uint8)
    for start in range(0, len(values), _STEP):
        packed = np.packbits(values[start : start + _STEP] == _NEWLINE, bitorder="little")
        bits[start // 8 :][: len(packed)] = packed
    words = bits.view(np.uint64)
    (word_numbers,) = (words != 0).nonzero()
    groups = words.take(word_numbers).view(np.uint8)  # Each stands for eight bytes of the data.
    (group_numbers,) = (groups != 0).nonzero()
    groups = groups.take(group_numbers)
    if (groups & (groups - 1)).any():  # Some group has several newlines.
        return np.flatnonzero(values == _NEWLINE) + 1
    starts = word_numbers.take(group_numbers >> 3) * 64 + (group_numbers & 7) * 8
    ends: Indices = starts + _BIT_LENGTHS.take(groups)
    return ends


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
