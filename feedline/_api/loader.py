"""The public `DataLoader`."""

from __future__ import annotations

import inspect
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
    """Loads batches from a dataset, in as many workers as the training loop needs.

    Each `for` loop over the loader is the next epoch. The batches depend on the dataset and on
    `seed`, and not on the number or the kind of workers.

    Args:
        dataset: A map-style dataset, which has `__len__` and `__getitem__`, or a stream, which has
            `__iter__`. The datasets of torch, Paddle and Hugging Face work as they are.
        batch_size: The number of samples in a batch, on each rank. With None, the loader yields
            the samples one at a time, through `collate_fn` if there is one.
        shuffle: Whether each epoch has a new random order. A stream is shuffled only within a
            buffer of `shuffle_buffer` samples.
        sampler: An iterable of indices, which decides the order of a map-style dataset. It can't
            be combined with `shuffle=True`.
        batch_sampler: An iterable that gives a list of indices for each batch. It can't be
            combined with `batch_size`, `shuffle`, `sampler` or `drop_last`.
        collate_fn: A function that turns a list of samples into a batch. The default is
            `feedline.default_collate`.
        drop_last: Whether to leave out an epoch's last batch if it isn't full.
        num_workers: The number of workers, up to 4,096. With "auto", the loader chooses the number
            and adjusts it while your loop runs. With 0, it loads in the training process.
        worker_mode: Whether workers are processes or threads. With "auto", the loader chooses, and
            considers threads only for a dataset that is known to be thread-safe, such as one that
            has the attribute `thread_safe = True`.
        prefetch_factor: The number of batches that are loaded ahead for each worker. With None,
            the loader chooses it.
        max_workers: The most workers that `num_workers="auto"` may start.
        memory_limit: The most memory that the loader should spend on workers and on batches loaded
            ahead, in bytes or as text such as "4 GB". The loader keeps at least one worker, and
            never lowers a fixed `num_workers`.
        lanes: The number of copies of a stream that are read in parallel. They give a batch each
            in turn. Each copy has to call `feedline.get_worker_info()` and yield only its share.
            The default is 1, or up to 4 for the streams of Hugging Face and webdataset.
        shuffle_buffer: The number of samples in the buffer that shuffles each lane of a stream.
            The default is 1,000. It needs `shuffle=True`.
        steps_per_epoch: The exact number of batches in every epoch. If the data runs out sooner,
            the loader starts it again. With the default sampler, each epoch of a map-style dataset
            goes on where the last one ended. Each epoch of a stream reads it from its start.
        persistent_workers: Whether to keep the workers between epochs. This saves the time of
            starting them, but worker processes then don't see what your loop changes in the
            dataset. They do get the calls of its `set_epoch`.
        worker_init_fn: A function that is called in each worker, with the worker's number, before
            its first batch. For a stream it is called for each lane, with the lane's number.
        timeout: How many seconds to wait for a batch before raising `TimeoutError`. With 0, the
            loader waits without limit. A timeout needs at least one worker.
        seed: The seed of the shuffle, and of the random numbers that the dataset draws. With None,
            the loader picks a seed at random, and `loader.seed` tells you which. With `shard=`,
            None means 0, because all ranks must use the same seed.
        framework: The library whose arrays or tensors the batches hold.
        device: The device on which batches arrive, such as "cuda". For JAX it may also be a
            sharding. It needs a `framework` other than "numpy".
        pin_memory: Whether to put batches in pinned memory, from which you can copy them to a GPU
            faster. It isn't needed with `device=`.
        shard: Which share of the data this process loads, in a job of several ranks. With "auto",
            the loader asks the framework or the launcher. You can also pass `(rank, world_size)`,
            or the torch `ProcessGroup` or one-dimensional `DeviceMesh` of the data-parallel ranks.
            With None, the loader doesn't divide the data.
        on_error: What to do when a sample raises an exception. With "raise", your loop gets the
            exception. With "skip", the sample is left out and listed in the report, unless more
            than a quarter of the samples fail.
        executor: A `feedline.remote.RayExecutor`, which runs the workers on a cluster.
        progress: Whether to show a progress bar for each epoch.
        overlap_epochs: Whether workers may start on the next epoch before this one has ended. Pass
            True only if no sample changes between epochs. It needs `persistent_workers=True`.

    Examples:
        >>> samples = [{"x": np.full(3, i), "name": f"row {i}"} for i in range(5)]
        >>> loader = feedline.DataLoader(samples, batch_size=2)
        >>> len(loader)
        3
        >>> batch = next(iter(loader))
        >>> batch["x"].shape, batch["name"]
        ((2, 3), ['row 0', 'row 1'])

        A stream that divides itself between two lanes:

        >>> class Numbers:
        ...     def __iter__(self):
        ...         lane = feedline.get_worker_info()
        ...         return iter(range(lane.id, 8, lane.num_workers))
        >>> [batch.tolist() for batch in feedline.DataLoader(Numbers(), batch_size=2, lanes=2)]
        [[0, 2], [1, 3], [4, 6], [5, 7]]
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
        """The dataset that the loader was given."""
        return self._feedline_engine.dataset

    @attribute
    def batch_size(self) -> int | None:
        """The samples in a batch. It is None without batching, and with a `batch_sampler`."""
        options = self._feedline_engine.options
        return options.batch_size if options.batch_sampler is None else None

    @attribute
    def seed(self) -> int:
        """The seed in use. Pass it to another loader to get the same batches."""
        return self._feedline_engine.seed

    @attribute
    def num_workers(self) -> int:
        """The number of workers that you asked for. `report().num_workers` is the number in use.

        For "auto", it is an integer that equals both "auto" and 2, since libraries such as
        Lightning do arithmetic on it.
        """
        return self._feedline_engine.options.num_workers  # type: ignore[no-any-return]

    @attribute
    def sampler(self) -> Any:
        """Your sampler, or the one made for `shuffle`. It is None for a stream or a table."""
        if lightning.wants_to_replace_sampler():
            raise AttributeError("sampler")
        return sampler_of(self._feedline_engine)

    @attribute
    def batch_sampler(self) -> Any:
        """Your batch sampler, or one that puts the indices of all ranks into batches."""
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
        """Return the number of batches in an epoch, or raise TypeError if it can't be known."""
        return len(self._feedline_engine)

    def __bool__(self) -> bool:
        return self._feedline_engine.source.length() != 0

    if not TYPE_CHECKING:  # A type checker would take this to allow any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if name in _READ_ONLY and not is_subclassed(self):
                advice = "Call set_epoch()" if name == "epoch" else "Make a new loader to change it"
                raise AttributeError(f"A DataLoader's {name} can't be assigned. {advice}.")
            if name in _ARGUMENTS and not is_subclassed(self):
                warnings.warn(
                    f"Assigning {name} has no effect. Make a new DataLoader to change it.",
                    stacklevel=2,
                )
            super().__setattr__(name, value)


_ARGUMENTS = frozenset(inspect.signature(DataLoader).parameters)


def _warn_if_ranks_get_the_same(engine: Engine) -> None:
    if (world := detect().world) > 1 and not engine.source.may_divide_ranks():
        warnings.warn(
            f"This process is one of {world} ranks, but nothing divides the loader's data among "
            'them, so each rank reads all of it. Pass shard="auto". If each rank has a dataset of '
            "its own, or should read everything, pass shard=(0, 1).",
            stacklevel=3,
        )
