"""Indexes all of a dataset's shards."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from feedline.datasets._storage import File, descriptors
from feedline.datasets._storage.index_cache import index_each
from feedline.datasets._tar import cache, dali
from feedline.datasets._tar.decoders import Decoding
from feedline.datasets._tar.fields import Kind, select
from feedline.datasets._tar.headers import shown
from feedline.datasets._tar.index import ShardIndex, Visible, group_by_key, visible
from feedline.datasets._tar.names import KeyFunction
from feedline.datasets._tar.shard_warnings import ShardWarnings
from feedline.datasets._tar.table import Part, Table, compact

SUFFIXES = (
    *(".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz"),
    *(".tar.zst", ".tar.zstd", ".tzst"),
)
_THREADS = 8


def build(
    shards: Sequence[File],
    indexes: Sequence[File] | None,
    key: KeyFunction | None,
    fields: dict[str, list[str]] | None,
    missing: str,
    decoding: Decoding,
) -> tuple[Table, int]:
    """The table, and how many more samples it would have if hidden folders counted."""
    hidden_samples: list[int] = []
    shard_warnings = ShardWarnings(has_key_function=key is not None)

    def part(shard: File, found: Visible) -> Part:
        shard_warnings.note(shard.name, found)
        index, kinds = select(found.samples, fields, missing, shard.name)
        _check_sizes(index, kinds, decoding, shard.name)
        return compact(index, kinds)

    def indexed_part(number: int) -> Part:
        shard = shards[number]
        index = dali.load(indexes[number], shard) if indexes else cache.index_of(shard)
        found = visible(index)
        made = part(shard, found)
        if found.hidden:
            every, _ = select(index, fields, "empty" if missing == "empty" else "skip", shard.name)
            hidden_samples.append(len(every.counts) - len(made.counts))
        return made

    # Threads overlap waiting and decompressing. On plain local files they'd only fight for the GIL.
    waits = any(shard.remote or not shard.name.endswith(".tar") for shard in shards)
    threads = min(_THREADS, descriptors.share(descriptors.FILES_BEING_READ)) if waits else 1
    try:
        with ThreadPoolExecutor(threads) as pool:
            if key is not None:
                parts = [part(shard, found) for shard, found in _by_key(shards, key, pool)]
            else:
                parts = index_each(indexed_part, len(shards), pool)
    finally:  # A repeated name or a hidden folder may be the cause of an error.
        for message in shard_warnings.messages():
            warnings.warn(message, stacklevel=3)
    table = Table(parts)
    if table.ends[-1]:
        decoding.check_dtypes_apply(table.kinds)
    elif fields and missing == "skip":
        raise ValueError(
            f"no sample has all of the fields {list(fields)}. Leave out fields= and print a sample "
            "to see the extensions that the shards have."
        )
    else:
        others = " or the other shards" * (len(shards) > 1)
        warnings.warn(
            f"There are no samples in {shards[0].name}{others}. A sample's members are named by "
            "key and extension, such as 0001.jpg and 0001.cls.",
            stacklevel=3,
        )
    return table, sum(hidden_samples)


def _by_key(
    shards: Sequence[File], key: KeyFunction, pool: ThreadPoolExecutor
) -> Iterator[tuple[File, Visible]]:
    """Calls `key` in order and on this thread, as the user's function may keep state."""
    for start in range(0, len(shards), _THREADS):  # Listings are large, so few are held at once.
        some = shards[start : start + _THREADS]
        for shard, listing in zip(some, pool.map(cache.listing_of, some), strict=True):
            yield shard, group_by_key(listing, key, shard.name)


def _check_sizes(index: ShardIndex, kinds: list[Kind], decoding: Decoding, shard: str) -> None:
    dtypes = [decoding.dtype(kind) for kind in kinds]
    widths = np.array([1 if dtype is None else dtype.itemsize for dtype in dtypes], np.int64)
    if len(uneven := np.flatnonzero(index.sizes % widths[index.kinds])):
        member, kind = uneven[0], index.kinds[uneven[0]]
        key = shown(index.key(index.sample_of(member)))
        raise ValueError(
            f"the {kinds[kind].extension!r} of sample {key} in {shard} (at offset "
            f"{index.offsets[member]}) has {index.sizes[member]} bytes, which is not a whole "
            f"number of {dtypes[kind]}"
        )
