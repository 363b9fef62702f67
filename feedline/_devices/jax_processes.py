"""What the processes that build one global JAX array have to agree on."""

from __future__ import annotations

import warnings
from collections import defaultdict, deque
from typing import Any

import jax

from feedline._system.libraries.jax import coordinator
from feedline._system.ranks import ALONE, Shard, resolve

_KEPT_KEYS = 256  # How far behind a process may be, and still have its shapes compared.


def agree_on_split(shardings: list[Any], shard: Any, seed: Any) -> tuple[Any, Any]:
    """Return a `shard` and a `seed` with which processes that hold the same rows load the same."""
    rows = max(map(_share_of_rows, shardings), key=lambda share: share.world)
    if shard is None and rows.world > 1:
        warnings.warn(
            f"The sharding joins the batches of {rows.world} processes, but each is loading its "
            'whole dataset. Pass shard="auto", or shard=(0, 1) if the data is divided already.',
            stacklevel=4,
        )
    if isinstance(shard, str) and shard == "auto":
        shard = rows
    elif (asked := resolve(shard)) != ALONE and asked.world > rows.world < jax.process_count():
        raise ValueError(
            f"shard={shard!r} would give different rows to processes that hold the same part of "
            f'the array: the sharding splits the batch {rows.world} ways. Pass shard="auto".'
        )
    return shard, 0 if seed is None and rows.world < jax.process_count() else seed


def _share_of_rows(sharding: Any) -> Shard:
    """This process's place among the groups of processes that hold the same rows."""
    shape = (len(sharding.device_set),) * max(1, len(getattr(sharding, "spec", ())))
    starts = defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        starts[device.process_index].add(index[0].start or 0)
    groups = sorted({tuple(sorted(group)) for group in starts.values()})
    return Shard(groups.index(tuple(sorted(starts[jax.process_index()]))), len(groups))


def compare_shapes(batch: Any, key: str, written: deque[str]) -> None:
    """Raise ValueError if another process has other shapes for the batch that `key` names.

    JAX infers a global shape from the local one, and never asks whether the others agree. So the
    first process to reach a batch leaves its shapes with JAX's coordinator, and the rest compare.
    No process waits for another. `written` holds the keys that this process has yet to delete.
    """
    if (client := coordinator()) is None:
        return
    ours = ", ".join(
        f"batch{jax.tree_util.keystr(path)} {leaf.shape}"
        for path, leaf in jax.tree_util.tree_leaves_with_path(batch)
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
    )
    try:
        client.key_value_set(key, ours)
    except RuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
        if (theirs := client.blocking_key_value_get(key, 60_000)) != ours:
            raise ValueError(
                f"The processes disagree on a batch's global shapes: {ours} here, but {theirs} in "
                'another. Use shard="auto" or drop_last=True, and pad samples to a fixed length.'
            ) from None
    else:
        written.append(key)
        if len(written) > _KEPT_KEYS:
            client.key_value_delete(written.popleft())
