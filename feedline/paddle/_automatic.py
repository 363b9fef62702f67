"""Handles Paddle's autotune switch and auto data-parallel mode, in place of its constructor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.io import reader

# Older versions have no auto data-parallel mode.
_auto_dp: Any = getattr(
    paddle.distributed.auto_parallel, "auto_dp_utils", SimpleNamespace(in_auto_dp_mode=bool)
)


@contextmanager
def switched_off() -> Iterator[None]:
    """Hide both switches from Paddle's constructor.

    Its tuner would iterate the loader, and its way of finding the rank fails with recent NumPy.
    """
    before = reader.USE_AUTOTUNE, _auto_dp.in_auto_dp_mode
    reader.USE_AUTOTUNE, _auto_dp.in_auto_dp_mode = False, bool
    try:
        yield
    finally:
        reader.USE_AUTOTUNE, _auto_dp.in_auto_dp_mode = before


def tuning_steps() -> int | None:
    """What `paddle.incubate.autotune.set_config` has asked for."""
    return reader.TUNING_STEPS if reader.USE_AUTOTUNE else None


def divide_over_mesh(loader: Any) -> None:
    """In auto data-parallel mode, give this rank its share of each batch, as Paddle would."""
    if not _auto_dp.in_auto_dp_mode():
        return
    distributed, whole = paddle.distributed, loader.batch_sampler
    if (mesh := distributed.fleet.auto.get_mesh()) is None:
        mesh = distributed.ProcessMesh(list(range(distributed.get_world_size())), ["dp"])
    if "dp" not in mesh.dim_names:
        raise ValueError("Auto-DP mode requires the mesh to include a 'dp' dimension.")
    if not len(places := np.argwhere(mesh.mesh == distributed.get_rank())):
        raise ValueError(f"Auto-DP mode needs rank {distributed.get_rank()} to be in the mesh")
    ranks = mesh.get_dim_size("dp")
    if (size := getattr(whole, "batch_size", None)) is None or size < ranks:
        raise ValueError(f"Auto-DP mode needs a batch_size of at least {ranks}, got {size}")
    loader.batch_size = size // ranks
    loader.batch_sampler = paddle.io.DistributedBatchSampler(
        loader.dataset,
        loader.batch_size,
        num_replicas=ranks,
        rank=int(places[0][mesh.dim_names.index("dp")]),
        shuffle=getattr(whole, "shuffle", False),
        drop_last=getattr(whole, "drop_last", False),
    )
