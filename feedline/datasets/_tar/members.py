"""Lists the files in one shard, whatever their names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from feedline.datasets._storage import File, compression
from feedline.datasets._storage.sequential import SequentialReader
from feedline.datasets._tar.headers import BLOCK, Member, is_header, shown, walk
from feedline.datasets._tar.names import normal

_MOST_LINKS_IN_A_CHAIN = 40


class Listing(NamedTuple):
    """A member still has a `link` only if that leads to no file in the shard."""

    compression: str | None
    members: list[Member]


def list_members(file: File) -> Listing:
    """Read the shard's headers."""
    reader = SequentialReader(file)
    module = compression_of(reader)
    members = list(walk(reader.read_at, file.name) if module is None else _unpack(file, module))
    if any(member.link is not None for member in members):
        members = list(_follow_links(members))
    return Listing(module, members)


def compression_of(reader: SequentialReader) -> str | None:
    start = reader.read_at(0, BLOCK)
    is_plain = len(start) == BLOCK and is_header(start)  # A member's name may begin like a magic.
    return None if is_plain else compression.detect(start, reader.name)


def _unpack(file: File, module: str) -> Iterator[Member]:
    stream = compression.Stream(file, module)
    for member in walk(stream.read_at, file.name):
        stream.context = f", after the header of {shown(member.name)}"
        yield member


def _follow_links(members: list[Member]) -> Iterator[Member]:
    # A name means the latest member so far that has it, or else the first one to come.
    named = {normal(member.name): member for member in reversed(members)}
    for member in members:
        target: Member | None = member
        for _ in range(_MOST_LINKS_IN_A_CHAIN):
            if target is not None and target.link is not None:
                target = named.get(normal(target.link))
        if target is not None and target.link is None:
            named[normal(member.name)] = member = target._replace(name=member.name)
        yield member
