"""DALI's index files: `v1.2 <samples>`, then a line per sample of `extension offset size name`s.

They don't say which version of a shard they describe, so they are checked against its headers.
"""

from __future__ import annotations

import codecs
import posixpath
import re
from collections.abc import Sequence

from feedline.datasets._storage import File
from feedline.datasets._storage.sequential import SequentialReader
from feedline.datasets._tar import cache
from feedline.datasets._tar.headers import BLOCK, Member, ShardError, padded, shown, size_in, walk
from feedline.datasets._tar.index import ShardIndex, group, visible
from feedline.datasets._tar.members import compression_of
from feedline.datasets._tar.names import is_hidden, normal, raw, shared_folders, split_name

SUFFIXES = (".idx", ".index")
_FIRST_LINE = re.compile(rb"\s*v1\.([12])[ \t]+(\d{1,18})\s*")
_ENDINGS = re.compile(r"(\.tar)?(\.idx|\.index|\.txt)?$", re.IGNORECASE)


def stem(path: str) -> str:
    """What the names of a shard and its index have in common."""
    return _ENDINGS.sub("", path, count=1)


def pair(shards: Sequence[File], indexes: Sequence[File]) -> list[File]:
    """Each shard's index: by name if all have one, or else in the order given."""
    for name_of in (stem, lambda path: stem(posixpath.basename(path))):
        named = {name_of(index.relative): index for index in indexes}
        wanted = [name_of(shard.relative) for shard in shards]
        distinct = len(named) == len(indexes) and len(set(wanted)) == len({s.name for s in shards})
        if distinct and all(name in named for name in wanted):
            return [named[name] for name in wanted]
    if len(shards) == len(indexes):
        return list(indexes)
    alone = next(
        (s for s, name in zip(shards, wanted, strict=True) if name not in named), shards[0]
    )
    raise ValueError(
        f"index names {len(indexes)} files for {len(shards)} shards, and none for {alone.name}. "
        "Run `feedline index` on all the shards, or leave out index=."
    )


def dumps(index: ShardIndex, shard: str) -> bytes:
    if index.compression:
        raise ShardError(f"{shard} is compressed, and DALI's index can't describe that")
    lines = [b"v1.2 %d" % len(index.counts)]
    for key, members in index.samples():
        words = []
        for extension, offset, size in members:
            name = key + b"." + raw(extension)
            if name.split() != [name]:
                raise ShardError(
                    f"{shard} holds {shown(name)}, and DALI's index can't have spaces in names"
                )
            words.append(b"%s %d %d %s" % (raw(extension), offset, size, name))
        lines.append(b" ".join(words))
    return b"\n".join([*lines, b""])


def parse(data: bytes, source: str) -> list[Member]:
    """Version 1.1 has no names, so its members have none."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    numbered = enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1)
    lines = [(number, line) for number, line in numbered if line.strip()]
    if not (lines and (first := _FIRST_LINE.fullmatch(lines[0][1]))):
        start = shown(lines[0][1][:40] if lines else b"")
        raise ShardError(f"{source} is not a DALI index: it starts {start}, not 'v1.2 <samples>'")
    if int(first[2]) != len(lines) - 1:
        raise ShardError(f"{source} should list {int(first[2])} samples but has {len(lines) - 1}")
    width, members = 2 + int(first[1]), []
    for number, line in lines[1:]:
        words = line.split()
        for at in range(0, len(words), width):
            entry = words[at : at + width]
            numeric = len(entry) == width and all(w.isdigit() and len(w) < 19 for w in entry[1:3])
            if not numeric or (width == 4 and not entry[3].endswith(b"." + entry[0])):
                form = "extension offset size" + " name" * (width == 4)
                found = shown(b" ".join(entry))
                raise ShardError(f"{source}, line {number}: expected '{form}', found {found}")
            members.append(Member(b"".join(entry[3:]), int(entry[1]), int(entry[2])))
    return members


def load(source: File, shard: File) -> ShardIndex:
    """Checks both ends of the shard now. The reader checks each member as it comes to it."""
    if source.size > 8 * shard.size + BLOCK:
        raise ShardError(f"{source.name} is too large to be an index of {shard.name}")
    members = parse(source.read(0, source.size), source.name)
    for member in members:
        if member.offset % BLOCK or not BLOCK <= member.offset <= shard.size - member.size:
            raise stale(source, shard, member, "lies outside it, or it is truncated")
    if members and not members[0].name:
        return _compare_with_headers(source, shard, members)
    reader = SequentialReader(shard)
    if compression_of(reader):
        raise ShardError(f"{shard.name} is compressed, so it can't be read with index=")
    offsets = {member.offset for member in members}
    root = shared_folders(normal(member.name) for member in members)

    def belongs_in_index(member: Member) -> bool:
        """DALI lists the members in hidden folders, and `feedline index` doesn't."""
        if member.link is not None or not split_name(member.name):
            return False
        return member.offset in offsets or not is_hidden(normal(member.name), root)

    starts = [0]
    if last := max(members, key=lambda member: member.offset, default=None):
        check(source, shard, last, reader.read_at(last.offset - BLOCK, BLOCK))
        starts.append(last.offset + padded(last.size))
    for start in starts:
        found = walk(reader.read_at, shard.name, start)
        first = next(filter(belongs_in_index, found), None)
        if first and first.offset not in offsets:
            raise stale(source, shard, first, "is not listed")
    return group(members, shard.name)


def check(source: File, shard: File, member: Member, header: bytes) -> None:
    """Raise unless `member` is really there. `header` is the block before its data."""
    stored = header[:100].partition(b"\0")[0]
    base = member.name.rpartition(b"/")[2]
    # A header alone can't vouch for a name that needed an extended one.
    unsure = len(stored) >= 99 or len(base) >= 99 or not member.name.isascii()
    try:
        if size_in(header) == member.size and (
            unsure or stored.rpartition(b"/")[2].lower() == base.lower()
        ):
            return
    except ValueError:
        pass
    # A link, or a size given in a pax header, looks wrong too. All the headers will tell.
    index = cache.index_of(shard)
    there = (index.offsets == member.offset) & (index.sizes == member.size)
    key, _ = split_name(member.name) or (b"", b"")
    if not any(index.key(index.sample_of(at)) == key for at in there.nonzero()[0]):
        raise stale(source, shard, member, "is not there")


def stale(source: File, shard: File, member: Member, problem: str) -> ShardError:
    return ShardError(
        f"{source.name} is out of date or not the index of {shard.name}: "
        f"{shown(member.name) if member.name else 'the member'} at offset {member.offset} "
        f"{problem}. Run `feedline index` again, or leave out index=."
    )


def _compare_with_headers(source: File, shard: File, members: list[Member]) -> ShardIndex:
    """An index without names has no keys to give, so the headers are needed after all."""
    index = cache.index_of(shard)
    listed = {(member.offset, member.size) for member in members}
    found, needed = _places(index), _places(visible(index).samples)
    if place := min((listed - found) | (needed - listed), default=None):
        problem = "is not there" if place in listed else "is not listed"
        raise stale(source, shard, Member(b"", *place), problem)
    return index


def _places(index: ShardIndex) -> set[tuple[int, int]]:
    return set(zip(index.offsets.tolist(), index.sizes.tolist(), strict=True))
