"""Which members of one shard make which sample."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from feedline._keyed import Indices
from feedline.datasets._storage import File
from feedline.datasets._storage.sequential import Forward
from feedline.datasets._tar import compression
from feedline.datasets._tar.headers import BLOCK, Member, ShardError, shown, walk

_MOST_LINKS_IN_A_CHAIN = 40


class ShardIndex(NamedTuple):
    """Flat arrays. A sample's members are consecutive, and so are the bytes of its key."""

    compression: str | None
    extensions: list[str]
    keys: bytes
    key_sizes: Indices  # per sample
    counts: Indices  # of members, per sample
    kinds: Indices  # per member, its place in `extensions`
    offsets: Indices
    sizes: Indices

    def samples(self) -> Iterator[tuple[bytes, list[tuple[str, int, int]]]]:
        """Each key, with its members' extensions, offsets and sizes."""
        extensions = [self.extensions[kind] for kind in self.kinds.tolist()]
        members = zip(extensions, self.offsets.tolist(), self.sizes.tolist(), strict=True)
        at = 0
        for size, count in zip(self.key_sizes.tolist(), self.counts.tolist(), strict=True):
            yield self.keys[at : at + size], [next(members) for _ in range(count)]
            at += size

    def key(self, sample: int) -> str:
        start = int(self.key_sizes[:sample].sum())
        return shown(self.keys[start : start + self.key_sizes[sample]])


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def raw(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def split_name(name: bytes) -> tuple[bytes, bytes] | None:
    """A member's key and extension, or None if it is no part of a sample."""
    folder, slash, base = _normal(name).rpartition(b"/")
    stem, _, extension = base.partition(b".")
    top = folder.partition(b"/")[0]
    is_metadata = top == b"__MACOSX" or (len(top) >= 4 and top[:2] == top[-2:] == b"__")
    return (folder + slash + stem, extension) if stem and extension and not is_metadata else None


def scan(file: File) -> ShardIndex:
    """Read the shard's headers."""
    forward = Forward(file)
    module = compression.detect(forward.read_at(0, BLOCK), file.name)
    members = walk(forward.read_at, file.name) if module is None else _unpack(file, module)
    return group(_follow_links(list(members), file.name), module)


def group(members: Iterable[Member], module: str | None = None) -> ShardIndex:
    """Members with one key are a sample, adjacent or not. A repeated name starts another."""
    samples: list[tuple[bytes, dict[str, tuple[int, int, int]]]] = []
    latest: dict[bytes, dict[str, tuple[int, int, int]]] = {}
    extensions: dict[str, int] = {}
    for member in members:
        if parts := split_name(member.name):
            key, extension = parts[0], text(parts[1])
            sample, field = latest.get(key), extension.lower()
            if sample is None or field in sample:
                sample = latest[key] = {}
                samples.append((key, sample))
            kind = extensions.setdefault(extension, len(extensions))
            sample[field] = kind, member.offset, member.size
    rows = [row for _, sample in samples for row in sample.values()]
    kinds, offsets, sizes = np.array(rows, np.int64).reshape(-1, 3).T
    return ShardIndex(
        module,
        list(extensions),
        b"".join(key for key, _ in samples),
        np.array([len(key) for key, _ in samples], np.int64),
        np.array([len(sample) for _, sample in samples], np.int64),
        kinds,
        offsets,
        sizes,
    )


def _unpack(file: File, module: str) -> Iterator[Member]:
    stream = compression.Stream(file, module)
    for member in walk(stream.read_at, file.name):
        stream.context = f", after the header of {shown(member.name)}"
        yield member


def _normal(name: bytes) -> bytes:
    if name[:1] in b"./" or b"/." in name or b"//" in name:
        return posixpath.normpath(name).lstrip(b"/")
    return name


def _follow_links(members: list[Member], shard: str) -> Iterator[Member]:
    if all(member.link is None for member in members):
        yield from members
        return
    # A name means the latest member so far that has it, or else the first one to come.
    named = {_normal(member.name): member for member in reversed(members)}
    for member in members:
        target: Member | None = member
        for _ in range(_MOST_LINKS_IN_A_CHAIN):
            if target is not None and target.link is not None:
                target = named.get(_normal(target.link))
        if target is not None and target.link is None:
            named[_normal(member.name)] = member = target._replace(name=member.name)
            yield member
        elif split_name(member.name):
            raise ShardError(
                f"{shard} holds {shown(member.name)} (at offset {member.offset - BLOCK}), a link "
                f"to {shown(member.link or b'')}, which is no file in it: pack it "
                "with tar --dereference"
            )
