"""Reads the header of an ordinary JPEG. Pillow's own reader would make a crop 5% slower."""

from __future__ import annotations

import struct
from typing import NamedTuple

from feedline.images._geometry import Size

_START_OF_IMAGE = b"\xff\xd8"
_START_OF_SCAN, _RESTART_INTERVAL, _METADATA, _PROGRESSIVE = 0xFFDA, 0xFFDD, 0xFFE1, 0xFFC2
_FRAMES = (0xFFC0, 0xFFC1, _PROGRESSIVE)  # baseline, extended and progressive
_TABLES, _COMMENT, _APPLICATIONS = (0xFFC4, 0xFFDB), 0xFFFE, range(0xFFE0, 0xFFF0)
_KNOWN = frozenset([*_FRAMES, *_TABLES, *_APPLICATIONS, _COMMENT, _RESTART_INTERVAL])

_SEGMENT = struct.Struct(">HH")  # its marker, and its length without the marker
_FRAME = struct.Struct(">BHHB")  # bits per sample, height, width, channels


class Header(NamedTuple):
    size: Size
    height_at: int  # the offset of the two bytes that hold the height
    is_one_run: bool  # The rows follow from top to bottom, with no marker among them.
    has_metadata: bool  # EXIF or XMP, either of which may hold an orientation


def read_header(data: bytes) -> Header | None:
    """Return None for anything but a well-formed, 8-bit JPEG of one or three channels."""
    if not data.startswith(_START_OF_IMAGE):
        return None
    at = len(_START_OF_IMAGE)
    offsets: dict[int, int] = {}
    while at + _SEGMENT.size + _FRAME.size <= len(data):
        marker, length = _SEGMENT.unpack_from(data, at)
        if marker == _START_OF_SCAN:
            return _header(data, offsets)
        if marker not in _KNOWN or length < 2:
            break
        offsets[marker] = at + _SEGMENT.size
        at += 2 + length
    return None


def _header(data: bytes, offsets: dict[int, int]) -> Header | None:
    """`offsets` says where the contents of each kind of segment start."""
    frames = [offsets[kind] for kind in _FRAMES if kind in offsets]
    if len(frames) != 1:
        return None
    bits, height, width, channels = _FRAME.unpack_from(data, frames[0])
    if bits != 8 or channels not in (1, 3):
        return None
    is_one_run = _PROGRESSIVE not in offsets and _RESTART_INTERVAL not in offsets
    return Header(Size(width, height), frames[0] + 1, is_one_run, _METADATA in offsets)
