"""`DataLoader`'s keyword arguments as types, for what passes them on. Only editors read these."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypedDict

from feedline._system.ranks import ShardArgument
from feedline._workers.executor import Executor


class _Shared(TypedDict, total=False):
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Iterable[Any]] | None
    collate_fn: Callable[[Any], Any] | None
    drop_last: bool
    worker_mode: Literal["auto", "process", "thread"]
    prefetch_factor: int | None
    max_workers: int | None
    memory_limit: int | str | None
    lanes: int | None
    shuffle_buffer: int | None
    steps_per_epoch: int | None
    persistent_workers: bool
    overlap_epochs: bool
    worker_init_fn: Callable[[int], Any] | None
    timeout: float
    seed: int | None
    pin_memory: bool
    shard: ShardArgument
    on_error: Literal["raise", "skip"]


class ForJax(_Shared, total=False):
    num_workers: int | Literal["auto"]
    executor: Executor | None
    progress: bool


class ForTune(_Shared, total=False):
    shuffle: bool
    framework: Literal["numpy", "torch", "paddle", "jax"]
    device: Any
