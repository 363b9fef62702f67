"""What the processes that build one global JAX array have to agree on."""

from __future__ import annotations

import itertools
import sys
import warnings
from collections import defaultdict, deque
from typing import Any

import jax

from feedline._system.ranks import ALONE, Shard, resolve

_KEPT_KEYS = 256  # How far behind a process may be, and still have its shapes compared.

_loaders = itertools.count()


def agree_on_split(shardings: list[Any], shard: Any, seed: Any) -> tuple[Any, Any]:
    """`shard` and `seed` such that processes load the same rows just where they hold the same."""
    rows = max(map(_share_of_rows, shardings), key=lambda share: share.world)
    if shard is None and rows.world > 1:
        warnings.warn(
            f"The sharding joins the batches of {rows.world} processes, but each is loading its "
            'whole dataset. Pass shard="auto", or shard=(0, 1) if the data is split already.',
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


class ShapeCheck:
    """JAX infers a global shape from the local one, and never asks whether the others agree.

    The first process to reach a batch leaves its shapes with JAX's coordinator, and the rest
    compare. No process waits for another, and no device is involved.
    """

    def __init__(self) -> None:
        self._loader, self._pass, self._batch = next(_loaders), 0, 0
        self._written: deque[str] = deque()

    def begin_pass(self) -> None:
        self._pass, self._batch = self._pass + 1, 0

    def compare(self, batch: Any) -> None:
        if (client := sys.modules["jax._src.distributed"].global_state.client) is None:
            return
        key = f"feedline/{self._loader}/{self._pass}/{self._batch}"
        self._batch += 1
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
            theirs = client.blocking_key_value_get(key, 60_000)
        else:
            self._written.append(key)
            if len(self._written) > _KEPT_KEYS:
                client.key_value_delete(self._written.popleft())
            return
        if theirs != ours:
            raise ValueError(
                f"The processes disagree on a batch's global shapes: {ours} here, but {theirs} in "
                'another. Use shard="auto" or drop_last=True, and pad samples to a fixed length.'
            )
