"""All shards' indexes as a few compact arrays, which workers share rather than copy."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.datasets._tar.fields import Kind
from feedline.datasets._tar.headers import BLOCK
from feedline.datasets._tar.index import ShardIndex

Numbers = NDArray[Any]


class Part(NamedTuple):
    """One shard's part of the table. Its types are already small, to save memory meanwhile."""

    compression: str | None
    prefix: bytes  # of all its keys
    keys: Numbers
    key_sizes: Numbers
    counts: Numbers
    kinds: list[Kind]
    codes: Numbers
    blocks: Numbers
    sizes: Numbers


def compact(index: ShardIndex, kinds: list[Kind]) -> Part:
    keys, starts = np.frombuffer(index.keys, np.uint8), index.key_sizes.cumsum() - index.key_sizes
    unique = np.ones(len(keys), bool)
    shared, shortest = 0, index.key_sizes.min() if len(starts) else 0
    while shared < shortest and (keys[starts + shared] == keys[shared]).all():
        unique[starts + shared] = False
        shared += 1
    return Part(
        index.compression,
        index.keys[:shared],
        keys[unique],
        _narrow(index.key_sizes - shared),
        _narrow(index.counts),
        kinds,
        _narrow(index.kinds),
        _narrow(index.offsets // BLOCK),
        _narrow(index.sizes),
    )


class Table:
    """Sample i has members `first_member[i]` up to `first_member[i + 1]`; keys go likewise."""

    def __init__(self, parts: Sequence[Part]) -> None:
        known: dict[Kind, int] = {}
        codes = []
        for part in parts:
            renumbered = [known.setdefault(kind, len(known)) for kind in part.kinds]
            codes.append(_narrow(np.array(renumbered, np.int64))[part.codes])
        self.kinds = list(known)
        self.compression = [part.compression for part in parts]
        self.prefixes = [part.prefix for part in parts]
        self.lengths = np.array([len(part.counts) for part in parts], np.int64)
        self.ends: list[int] = self.lengths.cumsum().tolist()
        self.keys = np.concatenate([part.keys for part in parts])
        self.first_key_byte = _starts([part.key_sizes for part in parts])
        self.first_member = _starts([part.counts for part in parts])
        self.codes = np.concatenate(codes)
        self.blocks = np.concatenate([part.blocks for part in parts])
        self.sizes = np.concatenate([part.sizes for part in parts])
        self.checksum = 0
        for part in parts:  # the same wherever the shards are kept, and however they were indexed
            for data in (part.prefix, part.keys.tobytes(), part.key_sizes.astype("<i8").tobytes()):
                self.checksum = zlib.crc32(data, self.checksum)


def _narrow(numbers: Numbers) -> Numbers:
    return numbers.astype(np.min_scalar_type(int(numbers.max(initial=0))))


def _starts(sizes: list[Numbers]) -> Numbers:
    joined = np.concatenate([np.zeros(1, np.uint8), *sizes])
    return joined.cumsum(dtype=np.min_scalar_type(int(joined.sum(dtype=np.int64))))
