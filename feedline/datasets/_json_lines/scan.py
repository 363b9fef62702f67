"""Indexes the lines of one file without parsing them, and refuses what is not JSON Lines."""

from __future__ import annotations

import json
import re
import zlib
from array import array
from collections.abc import Iterator
from contextlib import closing
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._random.permutation import Indices
from feedline.datasets._json_lines.newlines import Chunk, chunks
from feedline.datasets._storage import File, compression

LONGEST_LINE = 1 << 28  # bytes, with the line's ending

_OPENING = 64  # bytes
_BYTE_ORDER_MARK = "\ufeff".encode()
_BLANK = re.compile(rb"(?:%b)?[ \t\r\n]*" % _BYTE_ORDER_MARK)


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
    module = compression.detect(file.read(0, min(8, file.size)), file.name)
    opening, sizes, blanks = b"", array("I"), array("q")
    with closing(chunks(file, module)) as source:  # An error must not leave its threads behind.
        for text, bounds in _whole_lines(source):
            if not sizes:
                _check_first_line(text, bounds[1], file.name)
            if len(text) > LONGEST_LINE:  # A piece that is longer than a chunk is a single line.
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


def _whole_lines(source: Iterator[Chunk]) -> Iterator[tuple[bytes, Indices]]:
    """Pieces of the file, each with the offsets between which its lines lie.

    A line that spans chunks is a piece of its own. So is the start of one that is too long.
    """
    unfinished = bytearray()
    for data, ends in source:
        if not len(ends):
            unfinished += data
            if len(unfinished) > LONGEST_LINE:
                break
            continue
        if unfinished:
            unfinished += data[: ends[0]]
            yield bytes(unfinished), np.array([0, len(unfinished)])
        yield data, ends if unfinished else np.concatenate([[0], ends])
        unfinished = bytearray(data[ends[-1] :])
    if unfinished:
        yield bytes(unfinished), np.array([0, len(unfinished)])


def _blank_lines(text: bytes, bounds: Indices) -> list[int]:
    first_bytes = np.frombuffer(text, np.uint8).take(bounds[:-1])
    (candidates,) = ((first_bytes <= ord(" ")) | (first_bytes == _BYTE_ORDER_MARK[0])).nonzero()
    return [n for n in candidates.tolist() if _BLANK.fullmatch(text, bounds[n], bounds[n + 1])]


def _check_first_line(text: bytes, end: int, name: str) -> None:
    encoding = json.detect_encoding(text)
    if not encoding.startswith("utf-8") and any(text[:4]):  # Zeros would pass for UTF-32.
        raise ValueError(
            f"{name} is in {encoding.upper()}, but JSON Lines must be in UTF-8. Save it as UTF-8, "
            "for example with `iconv`."
        )
    if text.find(b"}\r{", 0, end) >= 0 or text.find(b"]\r[", 0, end) >= 0:  # No value holds these.
        raise ValueError(
            f"{name} ends its lines with carriage returns alone, but JSON Lines needs newlines. "
            "Convert it, for example with `tr '\\r' '\\n'`."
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
