"""Finds the lines of one file, without parsing them."""

from __future__ import annotations

import json
import re
import zlib
from array import array
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._random.permutation import Indices
from feedline.datasets._storage import File, compression
from feedline.datasets._storage.sequential import SequentialReader

LONGEST_LINE = 1 << 28  # bytes, with the line's ending

_CHUNK = 1 << 19  # small enough to stay in the processor's cache
_OPENING = 64  # bytes
_NEWLINE = ord("\n")
_BYTE_ORDER_MARK = "\ufeff".encode()
_BLANK = re.compile(rb"(?:%b)?[ \t\r\n]*" % _BYTE_ORDER_MARK)
_MAY_START_A_BLANK = np.isin(np.arange(256), list(b" \t\r\n" + _BYTE_ORDER_MARK[:1]))


class FileIndex(NamedTuple):
    compression: str | None
    opening: bytes  # the first bytes of the first value
    sizes: NDArray[np.uint32]  # of all lines, with their endings
    blanks: Indices  # the numbers of the blank lines, counted from 0

    @property
    def samples(self) -> int:
        return len(self.sizes) - len(self.blanks)

    def checksum(self, running: int) -> int:
        """It is the same wherever the file is kept, and however it is compressed."""
        running = zlib.crc32(self.opening, running)
        return zlib.crc32(self.sizes.astype("<u4", copy=False).data, running)


def scan(file: File) -> FileIndex:
    reader = SequentialReader(file)
    module = compression.detect(reader.read_at(0, 8), file.name)
    read = reader.read if module is None else compression.Stream(file, module).read
    opening, sizes, blanks = b"", array("I"), array("q")
    for text, bounds in _chunks_of_lines(read):
        if not sizes:
            _check_encoding(text, file.name)
        if bounds[1] > LONGEST_LINE:  # Only a chunk's first line can be.
            raise _too_long(text, file.name, len(sizes) + 1)
        opening = opening or _opening(text, bounds, file.name)
        blanks.extend(len(sizes) + line for line in _blank_lines(text, bounds))
        sizes.frombytes(np.diff(bounds).astype(np.uint32).tobytes())
    return FileIndex(module, opening, np.asarray(sizes), np.asarray(blanks))


def array_error(name: str) -> ValueError:
    return ValueError(
        f"{name} holds one JSON array, but JSON Lines has one sample on each line. Convert it, "
        "for example with `jq -c '.[]'`."
    )


def _chunks_of_lines(read: Callable[[int], bytes]) -> Iterator[tuple[bytes, Indices]]:
    """Pieces of the file, with the offsets between which their whole lines lie.

    The last piece holds a line that has no ending, or the start of one that is too long.
    """
    unfinished = b""
    while len(unfinished) <= LONGEST_LINE:
        # Reads double in size during a long line, so that copying it takes linear time.
        chunk = read(max(_CHUNK, min(len(unfinished), LONGEST_LINE - len(unfinished))))
        if not chunk:
            break
        (newlines,) = (np.frombuffer(chunk, np.uint8) == _NEWLINE).nonzero()
        bounds = np.concatenate([[0], newlines + (len(unfinished) + 1)])
        text = unfinished + chunk
        if len(newlines):
            yield text, bounds
        unfinished = text[bounds[-1] :]
    if unfinished:
        yield unfinished, np.array([0, len(unfinished)])


def _blank_lines(text: bytes, bounds: Indices) -> list[int]:
    first_bytes = np.frombuffer(text, np.uint8).take(bounds[:-1])
    (candidates,) = _MAY_START_A_BLANK.take(first_bytes).nonzero()
    return [n for n in candidates.tolist() if _BLANK.fullmatch(text, bounds[n], bounds[n + 1])]


def _check_encoding(text: bytes, name: str) -> None:
    encoding = json.detect_encoding(text)
    if not encoding.startswith("utf-8") and any(text[:4]):  # Zeros would pass for UTF-32.
        raise ValueError(
            f"{name} is in {encoding.upper()}, but JSON Lines must be in UTF-8. Save it as UTF-8, "
            "for example with `iconv`."
        )


def _opening(text: bytes, bounds: Indices, name: str) -> bytes:
    """The start of the first value, if there is one. Refuses JSON that spans several lines."""
    values = filter(None, (_stripped(text[start:end]) for start, end in pairwise(bounds)))
    first_two = list(islice(values, 2))
    if not first_two:
        return b""
    # A file of arrays whose first line is damaged still has a whole array on its second.
    if first_two[0][:1] == b"[" and all(line[:1] + line[-1:] != b"[]" for line in first_two):
        raise array_error(name)
    if first_two[0] == b"{" and first_two[-1].startswith(b'"'):
        raise ValueError(
            f"{name} holds indented JSON, but JSON Lines has one sample on each line. Write it "
            "without `indent`, or convert it with `jq -c .`."
        )
    return first_two[0][:_OPENING]


def _too_long(text: bytes, name: str, line: int) -> ValueError:
    problem = f"{name}, line {line}, is longer than the limit of {LONGEST_LINE >> 20} MiB."
    if line == 1 and _stripped(text[:_OPENING]).startswith(b"["):
        return ValueError(f"{problem} {array_error('The file')}")
    return ValueError(problem)


def _stripped(line: bytes) -> bytes:
    return line.removeprefix(_BYTE_ORDER_MARK).strip()
