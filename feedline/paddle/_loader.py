"""Paddle's `DataLoader`, run by our engine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import paddle
from paddle.io import reader as stock

from feedline._compat.base import Auto, Facade, count_or_auto
from feedline._compat.plan import StockPlan
from feedline._compat.rules import Driver
from feedline._devices.converters import Converter, placed
from feedline._loader.options import Options
from feedline._tune.config import subset_steps
from feedline.paddle import _automatic, _rules
from feedline.paddle._iterators import DynamicBatches, StaticBatches, dynamic_mode


class DataLoader(Facade, stock.DataLoader):  # type: ignore[misc]
    """`paddle.io.DataLoader`, with its arguments, attributes and batches.

    Args:
        num_workers: Also "auto", which tunes the count while the loop runs. The order is still
            Paddle's, and augmentation is seeded for each batch.
        max_workers: The most that "auto" may start.
        memory_limit: Caps the tuner's workers and prefetched batches: bytes, or "4 GB".
        executor: Runs the workers elsewhere, as `feedline.remote.RayExecutor` does.
    """

    _OPTIONS = (
        *("dataset", "batch_sampler", "drop_last", "collate_fn", "places", "pin_memory"),
        *("num_workers", "prefetch_factor", "timeout", "worker_init_fn"),
        *("max_workers", "memory_limit"),
        *("use_buffer_reader", "reader_buffer_size", "executor", "_dynamic", "_stream_batch_size"),
    )

    def __init__(
        self,
        dataset: Any,
        feed_list: Sequence[Any] | None = None,
        places: Any = None,
        return_list: bool = True,
        batch_sampler: Any = None,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        use_buffer_reader: bool = True,
        reader_buffer_size: int = 2,
        prefetch_factor: int = 2,
        use_shared_memory: bool = True,
        timeout: int = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        persistent_workers: bool = False,
        *,
        executor: Any = None,
        max_workers: int | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        if isinstance(feed_list, int):
            raise TypeError(
                "The second argument is feed_list, as in Paddle; pass batch_size by name"
            )
        workers = count_or_auto(num_workers)
        with _automatic.switched_off():
            super().__init__(
                *(dataset, feed_list, places, return_list, batch_sampler, batch_size, shuffle),
                *(drop_last, collate_fn, 0, use_buffer_reader),
                prefetch_factor=prefetch_factor,
                timeout=timeout,
                worker_init_fn=worker_init_fn,
                persistent_workers=persistent_workers,
            )
        _automatic.divide_over_mesh(self)
        if workers < 0:
            raise AssertionError("num_workers should be a non-negative value")
        self.num_workers = workers  # Only now, or Paddle would refuse workers outside Linux.
        self.use_shared_memory = use_shared_memory and workers > 0
        self.reader_buffer_size = reader_buffer_size  # Older versions don't take it.
        self.executor = executor
        self._set_caps(max_workers, memory_limit)
        self._tuning_steps = _automatic.tuning_steps()

    def __iter__(self) -> Iterator[Any]:
        driver = self._driver()
        draws = self.num_workers and not (self._persistent_workers and driver.seeded)
        draw_seed = _rules.draw_seed if draws else None
        if self._dynamic:
            return DynamicBatches(driver.start(draw_seed), self)
        # Paddle's worker processes run a dataset in dynamic mode, and its thread doesn't.
        threaded = driver.engine.options.worker_mode == "thread"
        mode = contextlib.nullcontext if threaded else dynamic_mode
        with mode():
            return StaticBatches(driver.start(draw_seed), self, mode)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, count_or_auto(value) if name == "num_workers" else value)

    @property
    def _dynamic(self) -> bool:
        return bool(paddle.in_dynamic_mode())

    @property
    def _stream_batch_size(self) -> int | None:
        batched = isinstance(self.dataset, paddle.io.IterableDataset) and self.auto_collate_batch
        return self.batch_sampler.batch_size if batched else None

    def _make_driver(self) -> Driver:
        dataset, batched, workers = self.dataset, self.auto_collate_batch, self.num_workers
        tuned, persistent = isinstance(workers, Auto), bool(self._persistent_workers and workers)
        order: dict[str, Any]
        if isinstance(dataset, paddle.io.IterableDataset):
            plan, size = None, self._stream_batch_size
            order = {"batch_size": size, "drop_last": self.drop_last and batched}
            order["lanes"] = None if tuned else workers or 1
        else:
            sampler = self.batch_sampler if batched else paddle.io.SequenceSampler(dataset)
            plan = StockPlan(dataset, sampler, batched, _rules.shortcut, eager=True)
            plan.rotates = persistent and not tuned
            order = {"batch_size": None, "batch_sampler" if batched else "sampler": sampler}
        options = Options(
            **order,
            **self._staffing(may_be_timed=plan is not None),
            collate_fn=_rules.collation(self.collate_fn, batched),
            persistent_workers=persistent,
            executor=self.executor,
            own_globals=False,
            tuning_steps=self._tuning_steps,
        )
        return Driver(dataset, options, self._converter(), plan, _rules.seed_worker)

    def _staffing(self, may_be_timed: bool) -> dict[str, Any]:
        workers, init = self.num_workers, self.worker_init_fn
        # At its default, the prefetch is left to the tuner wherever it can't change the batches.
        prefetch = None if self.prefetch_factor == 2 else self.prefetch_factor
        if isinstance(workers, Auto):
            mode = "process" if init else "auto"  # Paddle's get_worker_info() needs a process.
        elif workers or self.executor or (may_be_timed and (self._tuning_steps or subset_steps())):
            mode, prefetch = "process", self.prefetch_factor
        else:  # Without workers, Paddle still loads ahead of the loop, on one thread.
            ahead = self.prefetch_factor + self.reader_buffer_size * bool(self.use_buffer_reader)
            return {
                "num_workers": 1,
                "worker_mode": "thread",
                "prefetch_factor": None if (prefetch, ahead) == (None, 4) else ahead,
                "worker_init_fn": _rules.use_the_trainers_place,
            }
        return {
            "num_workers": "auto" if isinstance(workers, Auto) else workers,
            "worker_mode": mode,
            "prefetch_factor": prefetch,
            "worker_init_fn": init,
            "timeout": self.timeout if workers else 0,
            "in_turn": not isinstance(workers, Auto),
            **self._caps(),
        }

    def _converter(self) -> Converter:
        if not self._dynamic:
            return Converter()
        host, place = _rules.AsTensors(), self.places[0]
        if _rules.is_host(place) or not self.use_buffer_reader:
            return host
        if self.pin_memory and place.is_gpu_place():
            return placed(host, "paddle", None, pin_memory=True)
        return placed(host, "paddle", place, pin_memory=False)
