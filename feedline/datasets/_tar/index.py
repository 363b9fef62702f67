"""Which members of one shard make which sample."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import compress, islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._random.permutation import Indices
from feedline.datasets._storage import File
from feedline.datasets._tar import names
from feedline.datasets._tar.headers import BLOCK, Member, ShardError, shown
from feedline.datasets._tar.members import Listing, list_members


class ShardIndex(NamedTuple):
    """A shard's samples as flat arrays, in which each sample's members are consecutive."""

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
        for key, count in zip(self.all_keys(), self.counts.tolist(), strict=True):
            yield key, list(islice(members, count))

    def key(self, sample: int) -> bytes:
        start = int(self.key_sizes[:sample].sum())
        return self.keys[start : start + self.key_sizes[sample]]

    def sample_of(self, member: int) -> int:
        return int(self.counts.cumsum().searchsorted(member, "right"))

    def all_keys(self) -> list[bytes]:
        keys = self.keys
        return [keys[start:end] for start, end in pairwise([0, *self.key_sizes.cumsum().tolist()])]

    def first_member(self, sample: int) -> Member:
        member = int(self.counts[:sample].sum())
        name = self.key(sample) + b"." + names.raw(self.extensions[self.kinds[member]])
        return Member(name, int(self.offsets[member]), int(self.sizes[member]))

    def only(self, kept: NDArray[np.bool_]) -> ShardIndex:
        """The index of the samples for which `kept` is true."""
        members = np.repeat(kept, self.counts)
        used, kinds = np.unique(self.kinds[members], return_inverse=True)
        return ShardIndex(
            self.compression,
            [self.extensions[kind] for kind in used],
            b"".join(compress(self.all_keys(), kept)),
            self.key_sizes[kept],
            self.counts[kept],
            kinds,
            self.offsets[members],
            self.sizes[members],
        )


class Visible(NamedTuple):
    """A shard's samples, less the members in hidden folders."""

    samples: ShardIndex
    hidden: int = 0  # how many members were left out
    first_hidden: bytes = b""
    hidden_root: bytes = b""  # a hidden folder that holds all the samples, which are then kept


def scan(file: File) -> ShardIndex:
    """Index a shard. As in the cache and in DALI's files, samples in hidden folders count."""
    module, members = list_members(file)
    if any(member.link is not None for member in members):
        root = _root(members)
        members = [
            member
            for member in members
            if member.link is None or not names.is_hidden(names.normal(member.name), root)
        ]
    return group(members, file.name, module)


def visible(index: ShardIndex) -> Visible:
    """Leave out the samples in hidden folders. A folder that holds all samples doesn't count."""
    if not names.may_be_hidden(index.keys):
        return Visible(index)
    keys = index.all_keys()
    root = names.shared_folders(keys)
    folders = [key[: key.rfind(b"/") + 1] for key in keys]
    if not (hidden := {folder for folder in set(folders) if names.is_hidden(folder, root)}):
        return Visible(index, hidden_root=_hidden_part(root))
    kept = np.array([folder not in hidden for folder in folders])
    first = index.first_member(int(kept.argmin()))
    return Visible(index.only(kept), int(index.counts[~kept].sum()), first.name, _hidden_part(root))


def group_by_key(listing: Listing, key: names.KeyFunction, shard: str) -> Visible:
    """The user's function is not asked about hidden members, so it can't bring them back."""
    members = [member for member in listing.members if names.may_hold_data(member.name)]
    root, hidden = [], []
    if names.may_be_hidden(b"".join(member.name.rpartition(b"/")[0] for member in members)):
        root = _root(members)
        normal = [names.normal(member.name) for member in members]
        is_kept = [not names.is_hidden(name, root) for name in normal]
        hidden = [name for name, kept in zip(normal, is_kept, strict=True) if not kept]
        members = list(compress(members, is_kept))
    index = group(
        members, shard, listing.compression, lambda name: names.split_with(key, name, shard)
    )
    return Visible(index, len(hidden), hidden[0] if hidden else b"", _hidden_part(root))


def first_repeat(index: ShardIndex) -> Member | None:
    """The first member whose key and extension have come before, so that it began a new sample."""
    keys = index.all_keys()
    if len(set(keys)) == len(keys):
        return None
    first: dict[bytes, int] = {}
    return index.first_member(next(n for n, key in enumerate(keys) if first.setdefault(key, n) < n))


def group(
    members: Iterable[Member],
    shard: str,
    module: str | None = None,
    split: Callable[[bytes], names.KeyAndExtension | None] = names.split_name,
) -> ShardIndex:
    """Members with one key are a sample, adjacent or not. A repeated name starts another."""
    samples: list[tuple[bytes, dict[str, tuple[int, int, int]]]] = []
    latest: dict[bytes, dict[str, tuple[int, int, int]]] = {}
    extensions: dict[str, int] = {}
    for member in members:
        if parts := split(member.name):
            if member.link is not None:
                raise ShardError(
                    f"{shard} holds {shown(member.name)} (at offset {member.offset - BLOCK}), a "
                    f"link to {shown(member.link)}, which is no file in it: pack it with "
                    "tar --dereference"
                )
            key, extension = parts[0], names.text(parts[1])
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


def _hidden_part(root: list[bytes]) -> bytes:
    """The path up to its last hidden folder. It is empty if there is none."""
    ends = [end for end, folder in enumerate(root, 1) if names.is_hidden(folder + b"/")]
    return b"/".join(root[: max(ends, default=0)])


def _root(members: list[Member]) -> list[bytes]:
    """The folders that the samples share. A README beside those doesn't change them."""
    keys = [parts[0] for member in members if (parts := names.split_name(member.name))]
    return names.shared_folders(keys or (names.normal(member.name) for member in members))
