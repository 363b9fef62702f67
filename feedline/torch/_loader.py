"""The subclass of torch's `DataLoader`, which passes its work to an `Engine`."""

from __future__ import annotations

import functools
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils import data

from feedline._api import lightning
from feedline._api.base import iterate
from feedline._batches.collate import is_plain
from feedline._compat.base import DropInLoader, Settings
from feedline._compat.plan import StockPlan
from feedline._devices.converters import make_converter, placed
from feedline._loader.engine import Engine
from feedline._loader.options import AUTO, Auto, count_or_auto
from feedline._system.libraries.torch import dataloader_helper
from feedline._system.ranks import ShardArgument
from feedline.datasets._base import is_stream
from feedline.datasets._traits import traits
from feedline.torch._collate import collation, is_default
from feedline.torch._rebuilding import (
    NoSampler,
    batches_to_skip,
    leave_epoch_if_skipped,
    settings_under_lightning,
)
from feedline.torch._rules import TorchRules, batch_arrays, is_datapipe

if TYPE_CHECKING:
    import typing_extensions

    from feedline._workers.executor import Executor

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)

SWAPPED = (
    "accelerate is replacing this feedline loader with torch's own. To keep feedline, call "
    "feedline.torch.adopt(accelerator) before accelerator.prepare()."
)

_WATCHED = (
    *("_feedline_settings", "dataset", "sampler", "batch_sampler", "collate_fn", "generator"),
    *("in_order", "num_workers", "prefetch_factor", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "pin_memory", "_feedline_trainers_seed"),
)


class DataLoader(DropInLoader, data.DataLoader[T_co]):  # type: ignore[misc]
    """A subclass of `torch.utils.data.DataLoader` that can tune itself, report and resume.

    It takes torch's arguments, with torch's defaults, and every argument of `feedline.DataLoader`.
    Those that only torch has are described here. See `feedline.DataLoader` for all the others.

    By default it follows torch's rules. With a fixed `num_workers`, a seeded script then gets
    exactly the batches that torch would give it. With `num_workers="auto"`, the order is still
    torch's, but augmentation is seeded for each batch and not for each worker.

    It follows feedline's rules, and gives the batches of `feedline.DataLoader`, if you pass `seed`,
    `shard`, `lanes`, `steps_per_epoch`, `shuffle_buffer` or another `framework`. It also does so
    for a dataset that torch can't read, such as a table.

    Args:
        multiprocessing_context: How workers are started, as a name or a `multiprocessing` context.
            With "spawn" or "forkserver", they are fresh interpreters that get the dataset by
            cloudpickle. None uses the start method that `multiprocessing` has been given, if any.
        generator: The `torch.Generator` that shuffles and that seeds the workers. None uses
            torch's global one. It is an error under feedline's rules, where `seed` does that job.
        pin_memory_device: This has no effect. torch has deprecated it.
        in_order: Pass False to get each batch as soon as it is ready, so that a slow batch doesn't
            hold up later ones. The order then differs from run to run.

    Examples:
        >>> from feedline.torch import DataLoader
        >>> loader = DataLoader(range(10), batch_size=4, num_workers="auto")
        >>> list(loader)
        [tensor([0, 1, 2, 3]), tensor([4, 5, 6, 7]), tensor([8, 9])]
    """

    _feedline_pins_nothing = False
    _feedline_trainers_seed: int | None = None  # `adopt` sets it for Hugging Face's Trainer.

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        worker_mode: Literal["auto", "process", "thread"] = "auto",
        max_workers: int | None = None,
        memory_limit: int | str | None = None,
        lanes: int | None = None,
        shuffle_buffer: int | None = None,
        steps_per_epoch: int | None = None,
        overlap_epochs: bool = False,
        seed: int | None = None,
        framework: Literal["numpy", "torch", "paddle", "jax"] = "torch",
        device: Any = None,
        shard: ShardArgument = None,
        on_error: Literal["raise", "skip"] = "raise",
        executor: Executor | None = None,
        progress: bool = False,
    ) -> None:
        if device is not None and framework == "torch":
            device = torch.device(device)
        settings = Settings.of(
            {**locals(), "shuffle": shuffle or False}, "torch", data.IterableDataset
        )
        if type(original := lightning.loader_being_rebuilt()) is type(self):
            settings = settings_under_lightning(original._feedline_settings, sampler, batch_sampler)
        if not settings.is_stock:
            shuffle = None  # The engine shuffles, and torch would refuse to for a stream.
            if is_stream(dataset) and not isinstance(dataset, data.IterableDataset):
                sampler = NoSampler() if batch_sampler is None else None
        workers = count_or_auto(num_workers)
        if isinstance(workers, Auto) and prefetch_factor is None:
            prefetch_factor = AUTO
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order = in_order  # Older versions of torch don't take it.
        self._feedline_configure(settings)

    def __iter__(self) -> Iterator[Any]:
        # torch leaves these checks until now, and raises the same errors.
        if not self.num_workers and self.timeout:
            raise AssertionError("timeout must be 0 when num_workers is 0")
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self.check_worker_number_rationality()
        engine = self._feedline_current_engine()
        if not self._feedline_settings.is_stock:
            if steps := batches_to_skip(self):
                engine.skip(steps)
            return iterate(self, engine, engine.__len__)
        if self.pin_memory and self._feedline_pins_nothing:
            warnings.warn(
                "'pin_memory' argument is set as true but no accelerator is found that can use it",
                stacklevel=2,
            )
        return iterate(self, engine, functools.partial(len, self._index_sampler))

    def __len__(self) -> int:
        if self._feedline_settings.is_stock:
            return int(super().__len__())
        return len(self._feedline_engine)

    def check_worker_number_rationality(self) -> None:
        """Warn if there are more workers than cores, as torch does. "auto" never warns."""
        if not isinstance(self.num_workers, Auto):
            super().check_worker_number_rationality()

    if not TYPE_CHECKING:  # A type checker would take these to allow any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "_iterator" and value is None and self.persistent_workers:
                self.close()  # This is how trainers dismiss persistent workers.
            super().__setattr__(name, value)

        @property
        def timeout(self) -> float:
            """The seconds to wait for a batch. 0 means no limit."""
            # accelerate reads this as it copies the loader, and gives no other sign of doing so.
            if self._feedline_built is not None:
                leave_epoch_if_skipped(self._feedline_built[1])
            return vars(self).get("timeout", 0)

        @timeout.setter
        def timeout(self, seconds: float) -> None:
            vars(self)["timeout"] = seconds

        def __getattr__(self, name: str) -> Any:
            if name == "_is_accelerate_prepared":  # accelerate reads it before it replaces us.
                warnings.warn(SWAPPED, stacklevel=2)
            return object.__getattribute__(self, name)

    def _feedline_inputs(self) -> list[Any]:
        inputs = [getattr(self, name, None) for name in _WATCHED]
        if self._feedline_settings.is_stock:  # These can change without an assignment.
            inputs += _stream_batch_size(self), is_default(self.collate_fn), _is_round_robin(self)
        return inputs

    def _feedline_new_engine(self) -> Engine:
        options = self._feedline_settings.options
        if self._feedline_settings.is_stock:
            return _stock_engine(self)
        if self.generator is not None:
            raise ValueError(
                "generator can't be used here. This loader takes its order from seed=, because "
                "it has an option such as seed= or shard=, or a dataset that torch can't read. "
                "Leave out generator=, and pass seed= in its place."
            )
        converter = make_converter(options["framework"], options["device"], self.pin_memory)
        return self._feedline_own_engine(converter, **_worker_options(self, round_robin=False))


def _stock_engine(loader: DataLoader[Any]) -> Engine:
    """Return an engine that follows torch's rules."""
    dataset, workers, round_robin = loader.dataset, loader.num_workers, _is_round_robin(loader)
    options = _worker_options(loader, round_robin)
    if isinstance(dataset, data.IterableDataset):
        plan, lanes = None, None if isinstance(workers, Auto) else workers or 1
        options.update(batch_size=_stream_batch_size(loader), drop_last=loader.drop_last)
        options.update(lanes=lanes)
    else:
        batched, sampler = loader._auto_collation, loader._index_sampler
        plan = StockPlan(dataset, sampler, batched, batch_arrays, eager=workers > 0)
        options.update({"batch_size": None, "batch_sampler" if batched else "sampler": sampler})

    if not workers:
        options["worker_init_fn"] = None
    elif is_datapipe(dataset):
        ranks = dataloader_helper("_get_distributed_settings")()
        shard_and_init = dataloader_helper("_sharding_worker_init_fn")
        options["worker_init_fn"] = functools.partial(shard_and_init, loader.worker_init_fn, *ranks)
        # A datapipe gets each epoch's shuffle seed as it is sent to new workers.
        options["persistent_workers"] = False
    # torch's get_worker_info() has nothing to show in a thread.
    if options["worker_init_fn"] or not isinstance(workers, Auto):
        options["worker_mode"] = "process"

    options["collate_fn"], host = collation(loader.collate_fn)
    device = loader._feedline_settings.options["device"]
    converter = placed(host, "torch", device, loader.pin_memory)
    vars(loader)["_feedline_pins_nothing"] = converter is host
    rules = TorchRules(loader, plan, round_robin and loader.in_order)
    rules.trainers_seed = loader._feedline_trainers_seed
    rules.ignores_persistence = is_datapipe(dataset)
    if plan is not None and isinstance(workers, Auto) and rules.trainers_seed is not None:
        plan.skipped = getattr(plan.sampler, "skip_batches", 0)
    return Engine(dataset, loader._feedline_options(**options), converter, rules)


def _worker_options(loader: DataLoader[Any], round_robin: bool) -> dict[str, Any]:
    """Translate the attributes that mean the same under both sets of rules."""
    context, prefetch = loader.multiprocessing_context, loader.prefetch_factor
    # At its default, the prefetch is left to the tuner wherever it can't change the batches.
    is_tuned = isinstance(prefetch, Auto) or (prefetch == 2 and not round_robin)
    return {
        "num_workers": loader.num_workers,
        "worker_mode": "process" if context else "auto",
        "prefetch_factor": None if is_tuned or not loader.num_workers else prefetch,
        "persistent_workers": loader.persistent_workers,
        "worker_init_fn": loader.worker_init_fn,
        "timeout": loader.timeout,
        "in_order": loader.in_order,
        "spawn": (context or multiprocessing).get_start_method(True) not in (None, "fork"),
    }


def _is_round_robin(loader: DataLoader[Any]) -> bool:
    """Whether a batch could depend on which worker loads it, or on how far ahead it is loaded."""
    return not isinstance(loader.num_workers, Auto) and (
        not (is_default(loader.collate_fn) or is_plain(loader.collate_fn))
        or traits(loader.dataset).draws
        or batch_arrays(loader.batch_sampler) is None
        or getattr(loader.batch_sampler.sampler, "generator", None) is not None
    )


def _stream_batch_size(loader: DataLoader[Any]) -> int | None:
    batched = isinstance(loader.dataset, data.IterableDataset) and loader._auto_collation
    return loader.batch_sampler.batch_size if batched else None
