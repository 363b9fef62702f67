"""Indexes all of a dataset's shards."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from feedline.datasets._storage import File
from feedline.datasets._tar import cache, dali
from feedline.datasets._tar.decoders import Decoding
from feedline.datasets._tar.fields import Selection, select
from feedline.datasets._tar.table import Part, Table, compact

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst")
_THREADS = 8


def build(
    shards: Sequence[File],
    indexes: Sequence[File] | None,
    fields: dict[str, list[str]] | None,
    missing: str,
    decoding: Decoding,
) -> Table:
    def part(number: int) -> Part:
        shard = shards[number]
        index = dali.load(indexes[number], shard) if indexes else cache.index_of(shard)
        selection = select(index, fields, missing, shard.name)
        _check_sizes(selection, decoding, shard.name)
        return compact(selection)

    # Ranks that start at once begin at different shards, and find the rest in the cache.
    first = int.from_bytes(os.urandom(4), "big") % len(shards)
    order = [*range(first, len(shards)), *range(first)]
    # Threads overlap waiting and decompressing. On plain local files they'd only fight for the GIL.
    waits = any(shard.remote or not shard.name.endswith(".tar") for shard in shards)
    with ThreadPoolExecutor(_THREADS if waits else 1) as pool:
        parts = dict(zip(order, pool.map(part, order), strict=True))
    table = Table([parts[number] for number in range(len(shards))])
    if table.ends[-1]:
        decoding.check_dtypes_apply(table.kinds)
    elif fields and missing == "skip":
        raise ValueError(f"no sample has all of the fields {list(fields)}")
    else:
        others = " or the other shards" * (len(shards) > 1)
        warnings.warn(
            f"There are no samples in {shards[0].name}{others}. A sample's members are named by "
            "key and extension, such as 0001.jpg and 0001.cls.",
            stacklevel=3,
        )
    return table


def _check_sizes(selection: Selection, decoding: Decoding, shard: str) -> None:
    index = selection.members
    dtypes = [decoding.dtype(kind) for kind in selection.kinds]
    widths = np.array([1 if dtype is None else dtype.itemsize for dtype in dtypes], np.int64)
    if len(uneven := np.flatnonzero(index.sizes % widths[index.kinds])):
        member, kind = uneven[0], index.kinds[uneven[0]]
        sample = int(np.searchsorted(index.counts.cumsum(), member, "right"))
        raise ValueError(
            f"the {selection.kinds[kind].extension!r} of sample {index.key(sample)} in {shard} (at "
            f"offset {index.offsets[member]}) has {index.sizes[member]} bytes, which is not a "
            f"whole number of {dtypes[kind]}"
        )
