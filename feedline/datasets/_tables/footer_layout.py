"""Finds where each row group is described in a Parquet footer.

pyarrow can only parse a whole footer. That takes time for every column of every row group, and the
result is too large to keep for many files. With these offsets, pyarrow can be given a footer that
describes a single row group. Footers are written in Thrift's compact protocol, and this module
only steps over their values: pyarrow still interprets them.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

# The protocol's numbers for its types.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_ROW_GROUPS_FIELD = 4

LIST_OF_ONE_ROW_GROUP = bytes([1 << 4 | _STRUCT])


class FooterLayout(NamedTuple):
    """Offsets in the file."""

    start: int  # of the footer
    list_start: int  # of the list of row groups, which begins with its length
    edges: Sequence[int]  # The description of row group n runs from edges[n] to edges[n + 1].


def find_layout(footer: bytes, start: int, metadata: Any) -> FooterLayout | None:
    """`metadata` is what pyarrow parsed from the footer. None if the offsets aren't certain."""
    try:
        list_start = _find_row_groups(footer)
        count, _, first = _list_header(footer, list_start)
        markers = [_marker(metadata.row_group(group)) for group in range(count)]
        if (ends := _marker_ends(footer, first, markers)) is None:
            return None
        edges = [first, *(_skip(footer, end, _STRUCT) for end in ends)]
    except (IndexError, ValueError, RecursionError):
        return None
    return FooterLayout(start, start + list_start, array("q", (start + edge for edge in edges)))


def _marker(group: Any) -> bytes:
    """The end of a row group's last column, and the two fields that always follow it."""
    next_i64 = bytes([1 << 4 | _I64])
    return b"\0" + next_i64 + _encoded(group.total_byte_size) + next_i64 + _encoded(group.num_rows)


def _marker_ends(footer: bytes, first: int, markers: list[bytes]) -> list[int] | None:
    """Searching is far quicker than stepping over every column in Python.

    A marker's bytes may also occur by chance. A search from the front finds each marker at or
    before its true place, and one from the back finds it at or after, so agreement is proof.
    """
    places, at = [], first
    for marker in markers:
        places.append(footer.index(marker, at))
        at = places[-1] + len(marker)
    at = len(footer)
    for marker, place in zip(reversed(markers), reversed(places), strict=True):
        if (at := footer.rindex(marker, first, at)) != place:
            return None
    return [place + len(marker) for marker, place in zip(markers, places, strict=True)]


def _find_row_groups(footer: bytes) -> int:
    field, kind, at = _field_header(footer, 0, 0)
    while (field, kind) != (_ROW_GROUPS_FIELD, _LIST):
        field, kind, at = _field_header(footer, _skip(footer, at, kind), field)
    return at


def _skip(data: bytes, at: int, kind: int) -> int:
    """The offset after the value that starts here."""
    if kind in (_TRUE, _FALSE):  # A boolean field's value is in its header.
        return at
    if kind in (_I16, _I32, _I64):
        return _varint(data, at)[1]
    if kind in (_BYTE, _DOUBLE):
        return at + (1 if kind == _BYTE else 8)
    if kind == _BINARY:
        length, at = _varint(data, at)
        return at + length
    if kind in (_LIST, _SET):
        count, item, at = _list_header(data, at)
        for _ in range(count):
            at = _skip(data, at, _BYTE if item in (_TRUE, _FALSE) else item)
        return at
    if kind == _STRUCT:
        while data[at]:
            _, member, at = _field_header(data, at, 0)
            at = _skip(data, at, member)
        return at + 1
    raise ValueError(f"Parquet footers have no values of type {kind}")


def _field_header(data: bytes, at: int, previous: int) -> tuple[int, int, int]:
    """The field's number, its type and the offset of its value."""
    step, kind = divmod(data[at], 16)
    if step:
        return previous + step, kind, at + 1
    doubled, at = _varint(data, at + 1)
    return doubled >> 1, kind, at


def _list_header(data: bytes, at: int) -> tuple[int, int, int]:
    """The list's length, the type of its items and the offset of the first one."""
    count, kind = divmod(data[at], 16)
    count, at = _varint(data, at + 1) if count == 15 else (count, at + 1)
    return count, kind, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] > 127:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def _encoded(number: int) -> bytes:
    """A count as the protocol writes it: doubled, and then seven bits to a byte."""
    number, parts = number << 1, []
    while number > 127:
        parts.append(number & 127 | 128)
        number >>= 7
    return bytes([*parts, number])
