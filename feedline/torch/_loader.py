"""torch's `DataLoader`, run by our engine."""

from __future__ import annotations

import functools
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data
from torch.utils.data import dataloader as stock

from feedline._api import lightning
from feedline._batches.collate import is_plain
from feedline._compat.base import AUTO, Auto, Batches, Facade, count_or_auto
from feedline._compat.plan import StockPlan, Unreplayable
from feedline._compat.rules import Driver
from feedline._devices.converters import placed
from feedline._loader.epoch import BatchIterator
from feedline._loader.options import Options
from feedline.datasets._traits import traits
from feedline.torch import _rules

T_co = TypeVar("T_co", covariant=True)

SWAPPED = (
    "accelerate is replacing this feedline loader with torch's own. To keep feedline, call "
    "feedline.torch.adopt(accelerator) before accelerator.prepare()."
)


class DataLoader(Facade, data.DataLoader[T_co]):  # type: ignore[misc]
    """`torch.utils.data.DataLoader`, with its arguments, attributes and batches.

    With a fixed `num_workers`, a seeded script gets bit for bit what torch would give it.

    Args:
        num_workers: Also "auto", which tunes the count while the loop runs. The order is still
            torch's, and augmentation is seeded for each batch.
        max_workers: The most that "auto" may start.
        memory_limit: Caps the tuner's workers and prefetched batches: bytes, or "4 GB".
        device: The device that the batches' tensors arrive on.
        executor: Runs the workers elsewhere, as `feedline.remote.RayExecutor` does.
    """

    _OPTIONS = (
        *("dataset", "sampler", "batch_sampler", "collate_fn", "generator", "in_order"),
        *("num_workers", "prefetch_factor", "timeout", "worker_init_fn"),
        *("max_workers", "memory_limit"),
        *("multiprocessing_context", "pin_memory", "device", "executor", "_stream_batch_size"),
        "_shortcuts",
    )
    _shortcuts: tuple[bool, bool] | None = None  # as they were decided for the latest pass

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
        device: Any = None,
        executor: Any = None,
        max_workers: int | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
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
        self.device = None if device is None else torch.device(device)
        self.executor = executor
        self._set_caps(max_workers, memory_limit)

    def __iter__(self) -> Iterator[Any]:
        self._decide_shortcuts()
        self._check_options()
        driver = self._driver()
        if (fetcher := lightning.iterating_fetcher()) is None:
            return Batches(self._start(driver), self._index_sampler)
        if state := lightning.withheld_state(self):
            self._resume_or_warn(state, epoch_over=True)
        try:
            batches = self._start(driver)
        except Unreplayable as error:
            _warn_of_fresh_start(error)
            driver.start_afresh()
            batches = self._start(driver)
        return lightning.FetchedBatches(batches, self._index_sampler, driver, fetcher)

    # Lightning calls the next two unasked, so they mustn't end a run that torch's loader wouldn't.

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain JSON values."""
        try:
            return super().state_dict()
        except TypeError as error:
            if not lightning.is_saving():
                raise
            warnings.warn(f"The checkpoint leaves out the loader's position: {error}", stacklevel=2)
            return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from that position."""
        if (trainer := lightning.restoring_trainer()) is None:
            return super().load_state_dict(state)
        stream = isinstance(self.dataset, data.IterableDataset)
        return self._resume_or_warn(state, lightning.skips_rest_of_epoch(trainer, stream))

    def _resume_or_warn(self, state: Mapping[str, Any], epoch_over: bool) -> None:
        try:
            self._driver().load_state_dict(state, epoch_over)
        except ValueError as error:
            _warn_of_fresh_start(error if state else "The checkpoint has no position for it")

    def check_worker_number_rationality(self) -> None:
        """Warn of more workers than cores, as torch does, unless the count is tuned."""
        if not isinstance(self.num_workers, Auto):
            super().check_worker_number_rationality()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_iterator" and value is None and self.persistent_workers:
            self.close()  # How trainers dismiss persistent workers.
        super().__setattr__(name, count_or_auto(value) if name == "num_workers" else value)

    def __getattr__(self, name: str) -> Any:
        if name == "_is_accelerate_prepared":  # Asked just before this loader is replaced.
            warnings.warn(SWAPPED, stacklevel=2)
        return object.__getattribute__(self, name)

    @property
    def _stream_batch_size(self) -> int | None:
        batched = isinstance(self.dataset, data.IterableDataset) and self._auto_collation
        return self.batch_sampler.batch_size if batched else None

    def _start(self, driver: Driver) -> BatchIterator:
        reused = self.persistent_workers and driver.seeded
        if isinstance(self.dataset, data.IterDataPipe):
            self._shuffle_datapipe()
        if not self.num_workers and _is_datapipe(self.dataset):
            data.graph_settings.apply_sharding(self.dataset, *stock._get_distributed_settings())
        return driver.start(None if reused else functools.partial(self._draw_base_seed, driver))

    def _driver(self) -> Driver:
        if self._shortcuts is None:
            self._decide_shortcuts()
        return super()._driver()

    def _decide_shortcuts(self) -> None:
        """The dataset and torch's collation rules may have changed since the last pass."""
        is_stock = _rules.is_stock(self.collate_fn)
        is_fixed = self.num_workers and not isinstance(self.num_workers, Auto)
        shortcuts = is_stock, bool(is_stock and is_fixed and self._draws_nothing_late())
        if shortcuts != self._shortcuts:
            self.__dict__["_shortcuts"] = shortcuts

    def _make_driver(self) -> Driver:
        dataset, batched, workers = self.dataset, self._auto_collation, self.num_workers
        stream, tuned = isinstance(dataset, data.IterableDataset), isinstance(workers, Auto)
        collate, host = _rules.collation(self.collate_fn)
        if stream:
            plan, size = None, self._stream_batch_size
            order = {"batch_size": size, "drop_last": self.drop_last}
            order["lanes"] = None if tuned else workers or 1
        else:
            plan = StockPlan(dataset, self._index_sampler, batched, _rules.shortcut, workers > 0)
            order = {"batch_size": None, "batch_sampler" if batched else "sampler": plan.sampler}

        init = self.worker_init_fn if workers else None
        if workers and _is_datapipe(dataset):
            settings = stock._get_distributed_settings()
            init = functools.partial(stock._sharding_worker_init_fn, init, *settings)
        context = self.multiprocessing_context or multiprocessing
        method = context.get_start_method(allow_none=True)
        in_step = not tuned and not (is_plain(collate) and self._draws_nothing_late())
        # torch's get_worker_info() has nothing to show in a thread.
        any_kind = tuned and not (init or self.multiprocessing_context)
        prefetch = self.prefetch_factor
        if isinstance(prefetch, Auto) or (prefetch == 2 and not in_step) or not workers:
            prefetch = None
        options = Options(
            **order,
            collate_fn=collate,
            num_workers="auto" if tuned else workers,
            worker_mode="auto" if any_kind else "process",
            executor=self.executor,
            **self._caps(),
            prefetch_factor=prefetch,
            # A datapipe gets each epoch's shuffle seed as it is sent to new workers.
            persistent_workers=self.persistent_workers and not _is_datapipe(dataset),
            worker_init_fn=init,
            timeout=self.timeout,
            in_order=self.in_order,
            in_turn=in_step and self.in_order,
            spawn=method not in (None, "fork"),
            own_globals=False,
        )
        converter = placed(host, "torch", self.device, self.pin_memory)
        self._pins_nothing = self.pin_memory and converter is host
        origin = (self.generator or torch.default_generator).initial_seed
        return Driver(dataset, options, converter, plan, _rules.seed_worker, self.generator, origin)

    def _draws_nothing_late(self) -> bool:
        """Then nobody can tell which worker loads a batch, or how far ahead."""
        return (
            not traits(self.dataset).draws
            and _rules.shortcut(self.batch_sampler) is not None
            and getattr(self.batch_sampler.sampler, "generator", None) is None
        )

    def _draw_base_seed(self, driver: Driver) -> int:
        seed = _rules.draw_seed(self.generator)
        if self.num_workers:  # torch starts over once its workers are up.
            driver.rewind()
            if isinstance(self.dataset, data.IterDataPipe):
                _rules.draw_seed(self.generator)
        return seed

    def _shuffle_datapipe(self) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        group = torch.distributed.new_group(backend="gloo") if distributed else None
        shared = torch.Generator().manual_seed(stock._share_dist_seed(self.generator, group))
        data.graph_settings.apply_random_seed(self.dataset, shared)

    def _check_options(self) -> None:
        """What torch leaves until iter()."""
        if not self.num_workers and self.timeout:
            raise AssertionError("timeout must be 0 when num_workers is 0")
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self.check_worker_number_rationality()
        self._driver()
        if self._pins_nothing:
            warnings.warn(
                "'pin_memory' argument is set as true but no accelerator is found that can use it",
                stacklevel=3,
            )


def _warn_of_fresh_start(reason: object) -> None:
    warnings.warn(f"The loader starts its epoch afresh. {reason}", stacklevel=3)


def _is_datapipe(dataset: Any) -> bool:
    return isinstance(dataset, (data.IterDataPipe, data.MapDataPipe))
