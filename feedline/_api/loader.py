"""The public `DataLoader`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from feedline._api import lightning
from feedline._api.base import BaseLoader, attribute, is_subclassed, iterate, sampler_of
from feedline._devices.converters import FRAMEWORKS, make_converter
from feedline._loader.engine import Engine
from feedline._loader.options import Options
from feedline._system.checks import choice, flag
from feedline._system.ranks import ShardArgument, detect, from_group
from feedline.samplers import BatchSampler

if TYPE_CHECKING:
    from feedline._workers.executor import Executor

_READ_ONLY = ("dataset", "batch_size", "seed", "epoch", "padding")


class DataLoader(BaseLoader):
    """Batches from a dataset, loaded in parallel by as many workers as the loop needs.

    Each pass is the next epoch. The batches depend on `seed`, and never on the workers.

    Args:
        dataset: Has `__len__` and `__getitem__` (and perhaps `__getitems__`), or `__iter__`.
        batch_size: Samples per batch, on each rank. None yields samples as they are.
        shuffle: A new order each epoch. A stream is shuffled within `shuffle_buffer` samples.
        sampler: Any iterable of indices.
        batch_sampler: Any iterable of lists of indices.
        collate_fn: Turns a list of samples into a batch, in place of `default_collate`.
        drop_last: Leave out a last batch that isn't full.
        num_workers: "auto" tunes the count while the loop runs. 0 loads in the calling process.
        worker_mode: "auto" uses threads only for datasets that declare `thread_safe = True`.
        prefetch_factor: Batches loaded ahead per worker. None tunes it.
        max_workers: The most that the tuner may start.
        memory_limit: Caps the tuner's workers and prefetched batches: bytes, or "4 GB".
        lanes: How many copies of a stream are interleaved. `get_worker_info()` tells each which.
        shuffle_buffer: Samples in each lane's shuffle buffer; 1000 by default.
        steps_per_epoch: Makes every epoch this many batches, starting over if the data runs out.
        persistent_workers: Keep workers, and their copies of the dataset, between epochs.
        overlap_epochs: Let persistent workers start on the next epoch before this one ends. Pass
            it only if no sample changes between epochs.
        worker_init_fn: Called with its number in each worker, or in each lane of a stream.
        timeout: Seconds to wait for a batch before raising TimeoutError. 0 waits for ever.
        seed: Decides the order and all random draws. None draws one, readable as `.seed`.
        framework: Whose arrays the batches hold.
        device: The framework's device, or a JAX sharding, that batches arrive on.
        pin_memory: Put batches in page-locked memory.
        shard: Yield this rank's share of the data. It is "auto", (rank, world_size), or the torch
            `ProcessGroup` or one-dimensional `DeviceMesh` of the data-parallel ranks.
        on_error: "skip" leaves out samples that raise, up to a quarter of them.
        executor: Runs the workers on a cluster: a `feedline.remote.RayExecutor`.
        progress: Show a progress bar for each epoch.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        num_workers: int | Literal["auto"] = "auto",
        worker_mode: Literal["auto", "process", "thread"] = "auto",
        prefetch_factor: int | None = None,
        max_workers: int | None = None,
        memory_limit: int | str | None = None,
        lanes: int | None = None,
        shuffle_buffer: int | None = None,
        steps_per_epoch: int | None = None,
        persistent_workers: bool = False,
        worker_init_fn: Callable[[int], Any] | None = None,
        timeout: float = 0,
        seed: int | None = None,
        framework: Literal["numpy", "torch", "paddle", "jax"] = "numpy",
        device: Any = None,
        pin_memory: bool = False,
        shard: ShardArgument = None,
        on_error: Literal["raise", "skip"] = "raise",
        executor: Executor | None = None,
        progress: bool = False,
        overlap_epochs: bool = False,
    ) -> None:
        choice("framework", framework, FRAMEWORKS)
        converter = make_converter(framework, device, flag("pin_memory", pin_memory))
        shard, seed = converter.split(from_group(shard), seed)
        self._feedline_engine = Engine(dataset, Options.from_arguments(locals()), converter)

    @attribute
    def dataset(self) -> Any:
        return self._feedline_engine.dataset

    @attribute
    def batch_size(self) -> int | None:
        """None if batching is off or up to a batch sampler."""
        options = self._feedline_engine.options
        return options.batch_size if options.batch_sampler is None else None

    @attribute
    def seed(self) -> int:
        """The seed in use. Pass it to another loader to get the same batches."""
        return self._feedline_engine.seed

    @attribute
    def num_workers(self) -> int:
        """The number that was given. "auto" gives an integer that equals both "auto" and 2."""
        return self._feedline_engine.options.num_workers  # type: ignore[no-any-return]

    @attribute
    def sampler(self) -> Any:
        """Your sampler, or the one that stands for `shuffle`. None for a stream or a table."""
        if lightning.wants_to_replace_sampler():
            raise AttributeError("sampler")
        return sampler_of(self._feedline_engine)

    @attribute
    def batch_sampler(self) -> Any:
        """Your batch sampler, or one that groups the keys of `sampler`, for all ranks together."""
        options, sampler = self._feedline_engine.options, sampler_of(self._feedline_engine)
        if options.batch_sampler is not None or sampler is None or options.batch_size is None:
            return options.batch_sampler
        return BatchSampler(sampler, options.batch_size, options.drop_last)

    def __iter__(self) -> Iterator[Any]:
        engine = self._feedline_engine
        if not engine.passes and engine.options.shard is None:
            _warn_if_ranks_get_the_same(engine)
        return iterate(self, engine, engine.__len__)

    def __len__(self) -> int:
        """Batches per epoch. TypeError where that can't be known."""
        return len(self._feedline_engine)

    def __bool__(self) -> bool:
        return self._feedline_engine.source.length() != 0

    if not TYPE_CHECKING:  # A type checker would take this to allow any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if name in _READ_ONLY and not is_subclassed(self):
                raise AttributeError(f"A DataLoader's {name} can't be assigned")
            super().__setattr__(name, value)


def _warn_if_ranks_get_the_same(engine: Engine) -> None:
    if (world := detect().world) > 1 and not engine.source.may_divide_ranks():
        warnings.warn(
            f"This process is one of {world} ranks, but nothing divides the loader's data among "
            'them, so each rank reads all of it. Pass shard="auto". If each rank has a dataset of '
            "its own, or should read everything, pass shard=(0, 1).",
            stacklevel=3,
        )
