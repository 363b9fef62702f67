"""Walks the headers of a ustar, GNU or pax archive.

`tarfile` takes a damaged header for the end of the archive, which would be a short epoch.
"""

from __future__ import annotations

import posixpath
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

BLOCK = 512
LARGEST_OFFSET = 1 << 62
_LONGEST_EXTENDED_HEADER = 1 << 20
_LONGEST_NAME = 4096
_MOST_PADDING = (1 << 20) + 2 * BLOCK  # Writers pad to 10 kB. More is an unfinished download.
_ZEROS = bytes(BLOCK)

_REGULAR, _HARD_LINK, _SYMBOLIC_LINK, _SPARSE = b"0\x007", ord("1"), ord("2"), ord("S")
_WITHOUT_DATA = b"123456"
_GNU_FIELDS = {ord("L"): b"path", ord("K"): b"linkpath"}
_PAX = b"xX"

ReadAt = Callable[[int, int], bytes]  # offset, length; short only at the end


class ShardError(OSError):
    """A shard, or its index, is damaged or out of date."""


class Member(NamedTuple):
    name: bytes
    offset: int  # of the data
    size: int
    link: bytes | None = None  # the member that holds the data instead


def shown(name: bytes) -> str:
    return f"{name.decode('utf-8', 'backslashreplace')!r:.300}"


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def walk(read: ReadAt, shard: str, at: int = 0) -> Iterator[Member]:
    """The files and links from the header at `at` on. Only a whole archive ends without error."""
    previous = b""
    extended: dict[bytes, bytes] = {}

    def damaged(problem: str) -> ShardError:
        after = f", after the header of {shown(previous)}" if previous else ""
        return ShardError(f"{shard} {problem} (at offset {at}{after})")

    while (header := read(at, BLOCK)) != _ZEROS:
        if not at and 0 < len(header) < BLOCK:  # such as an index, or a Git LFS pointer
            raise damaged(f"is not a tar archive, or is truncated: it starts {shown(header[:40])}")
        if len(header) < BLOCK:
            raise damaged("is truncated" if at else "is truncated: it has no bytes")
        if not is_header(header):
            raise damaged("has a corrupt header" if at else "is not a tar archive")
        kind = header[156]
        try:
            size = size_in(header)
            if kind in _PAX or kind in _GNU_FIELDS:
                extended.update(_extended_fields(read, kind, at + BLOCK, size))
                at += BLOCK + padded(size)
                continue
            size = 0 if kind in _WITHOUT_DATA else int(extended.get(b"size") or size)
            name = extended.get(b"path") or _name_in(header)
            link = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
            if not 0 <= size < LARGEST_OFFSET - at:
                raise ValueError(f"a size of {size}")
            if max(len(name), len(link)) > _LONGEST_NAME:
                raise ValueError(f"a name of over {_LONGEST_NAME} bytes")
        except ValueError as error:
            raise damaged(f"has a corrupt header: {error!s:.200}") from None
        previous = name
        if kind == _SPARSE or any(field.startswith(b"GNU.sparse.") for field in extended):
            raise damaged("holds a sparse file: pack it again without --sparse")
        if kind == ord("M"):
            raise damaged("is one volume of a multi-volume archive")
        if kind in _REGULAR and not name.endswith(b"/"):
            yield Member(name, at + BLOCK, size)
        elif kind == _HARD_LINK:
            yield Member(name, at + BLOCK, 0, link)
        elif kind == _SYMBOLIC_LINK:
            yield Member(name, at + BLOCK, 0, posixpath.join(posixpath.dirname(name), link))
        at += BLOCK + padded(size)
        extended = {}

    rest = read(at + BLOCK, _MOST_PADDING)
    if extended or rest.strip(b"\0"):
        raise damaged("has a blank header before its end: it is corrupt, or was joined with cat")
    if len(rest) == _MOST_PADDING:
        raise damaged("ends in over 1 MiB of zeros: it was not completely written")


def is_header(block: bytes) -> bool:
    try:
        stored = _number(block[148:156])
    except ValueError:
        return False
    # Adler-32's low half is 1 plus the sum of the bytes, as long as that is small enough.
    halves = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2
    total = halves - sum(block[148:156]) + 8 * ord(" ")
    return stored == total or stored == total - 256 * sum(byte > 127 for byte in block)  # signed


def size_in(header: bytes) -> int:
    return _number(header[124:136])


def _number(field: bytes) -> int:
    if field[:1] == b"\x80":
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _name_in(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _extended_fields(read: ReadAt, kind: int, at: int, size: int) -> dict[bytes, bytes]:
    if not 0 <= size <= _LONGEST_EXTENDED_HEADER:
        raise ValueError(f"an extended header of {size} bytes, where the limit is 1 MiB")
    data = read(at, size)
    if len(data) < size:
        raise ValueError("it is truncated")
    if kind in _GNU_FIELDS:
        return {_GNU_FIELDS[kind]: data.partition(b"\0")[0]}
    fields, start = {}, 0
    while start < size and data[start]:  # each record is "<length> <field>=<value>\n"
        space = data.index(b" ", start, start + 20)
        end = start + int(data[start:space])
        if not space < end <= size or data[end - 1] != ord("\n"):
            raise ValueError("a pax record of the wrong length")
        field, _, value = data[space + 1 : end - 1].partition(b"=")
        if field in (b"path", b"linkpath", b"size") or field.startswith(b"GNU.sparse."):
            fields[field] = value
        start = end
    return fields
