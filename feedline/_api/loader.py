"""The public `DataLoader`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from feedline._devices.converters import FRAMEWORKS, make_converter
from feedline._loader.engine import Engine
from feedline._loader.options import Options, flag
from feedline._system.checks import choice, integer

if TYPE_CHECKING:
    from feedline._report import Report
    from feedline._workers.executor import Executor

_Self = TypeVar("_Self", bound="DataLoader")


class DataLoader:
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
        shard: "auto" or (rank, world_size): yield this rank's share of the data.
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
        shard: Literal["auto"] | tuple[int, int] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        executor: Executor | None = None,
        progress: bool = False,
        overlap_epochs: bool = False,
    ) -> None:
        choice("framework", framework, FRAMEWORKS)
        converter = make_converter(framework, device, flag("pin_memory", pin_memory))
        shard, seed = converter.split(shard, seed)
        options = Options(
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            collate_fn=collate_fn,
            drop_last=drop_last,
            num_workers=num_workers,
            worker_mode=worker_mode,
            prefetch_factor=prefetch_factor,
            max_workers=max_workers,
            memory_limit=memory_limit,
            lanes=lanes,
            shuffle_buffer=shuffle_buffer,
            steps_per_epoch=steps_per_epoch,
            persistent_workers=persistent_workers,
            overlap_epochs=overlap_epochs,
            worker_init_fn=worker_init_fn,
            timeout=timeout,
            seed=seed,
            shard=shard,
            on_error=on_error,
            executor=executor,
            progress=progress,
        )
        self._engine = Engine(dataset, options, converter)

    @property
    def dataset(self) -> Any:
        return self._engine.dataset

    @property
    def batch_size(self) -> int | None:
        """None if batching is off or up to a batch sampler."""
        options = self._engine.options
        return options.batch_size if options.batch_sampler is None else None

    @property
    def seed(self) -> int:
        """The seed in use. Pass it to another loader to get the same batches."""
        return self._engine.seed

    @property
    def epoch(self) -> int:
        """The epoch of the next pass. After `load_state_dict`, the one that it will resume."""
        requested = self._engine.requested_epoch()
        return self._engine.epoch if requested is None else requested

    @property
    def padding(self) -> int:
        """How many of the latest batch's last rows are repeats that keep the ranks in step."""
        return self._engine.padding

    def __iter__(self) -> Iterator[Any]:
        self._engine.converter.begin_pass()
        return self._engine.start()

    def __len__(self) -> int:
        """Batches per epoch. TypeError where that can't be known."""
        return len(self._engine)

    def __bool__(self) -> bool:
        return self._engine.source.length() != 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded checkpoint of the same epoch keeps its place."""
        self._engine.set_epoch(integer("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain JSON values."""
        return self._engine.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from that position, with whatever workers this loader has."""
        self._engine.load_state_dict(state)

    def report(self) -> Report:
        """Whether the loop waits for data, why, and what the tuner has done about it."""
        return self._engine.monitor.recorder.report()

    def close(self) -> None:
        """End all workers and live iterators, and free their memory. Kept batches stay valid."""
        self._engine.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
