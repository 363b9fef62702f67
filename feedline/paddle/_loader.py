"""The subclass of Paddle's `DataLoader`, which passes its work to an `Engine`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import paddle
from paddle.io import reader as stock

from feedline._api.base import attribute, iterate
from feedline._compat.base import DropInLoader, Settings
from feedline._compat.plan import StockPlan
from feedline._devices.converters import Converter, make_converter, placed
from feedline._loader.engine import Engine
from feedline._loader.options import Auto, count_or_auto
from feedline._system.libraries.paddle import dynamic_mode, is_host, use_the_trainers_place
from feedline._system.ranks import ShardArgument
from feedline._tune.config import subset_steps
from feedline.paddle import _automatic
from feedline.paddle._collate import as_tensors, collation
from feedline.paddle._iterators import DynamicBatches, StaticBatches
from feedline.paddle._rules import PaddleRules, batch_arrays

if TYPE_CHECKING:
    from feedline._workers.executor import Executor

_WATCHED = (
    *("_feedline_settings", "dataset", "batch_sampler", "drop_last", "collate_fn", "places"),
    *("pin_memory", "num_workers", "prefetch_factor", "timeout", "worker_init_fn"),
    *("use_buffer_reader", "reader_buffer_size"),
)


class DataLoader(DropInLoader, stock.DataLoader):  # type: ignore[misc]
    """A subclass of `paddle.io.DataLoader` that can tune itself, report and resume.

    It takes Paddle's arguments, with Paddle's defaults, and every argument of
    `feedline.DataLoader`. Those that only Paddle has are described here. See `feedline.DataLoader`
    for all the others. As in Paddle, `batch_size` is not the second argument, so pass it by name.

    By default it follows Paddle's rules. With a fixed `num_workers`, a seeded script then gets
    exactly the batches that Paddle would give it. With `num_workers="auto"`, the order is still
    Paddle's, but augmentation is seeded for each batch and not for each worker.

    It follows feedline's rules, and gives the batches of `feedline.DataLoader`, if you pass `seed`,
    `shard`, `lanes`, `steps_per_epoch`, `shuffle_buffer`, `sampler` or another `framework`. It also
    does so for a dataset that Paddle can't read, such as a table.

    Args:
        feed_list: In a static graph, the variables from `paddle.static.data` that a batch's arrays
            are fed to, in order. It is needed if `return_list` is False.
        places: The place, or list of places, that batches arrive on. None uses Paddle's current
            place. In a static graph, each step has one batch for each place. You can't pass both
            this and `device`.
        return_list: Pass False, in a static graph, to get each batch as a dict whose keys are the
            names in `feed_list`.
        use_buffer_reader: Whether batches for an accelerator are put in pinned memory or on that
            place. If it is False, they stay in ordinary memory on the CPU.
        reader_buffer_size: With `num_workers=0` and `use_buffer_reader`, this many batches are
            loaded ahead in addition to `prefetch_factor`. It has no effect otherwise.
        use_shared_memory: This has no effect. feedline has shared memory of its own, and doesn't
            use /dev/shm.

    Examples:
        >>> from feedline.paddle import DataLoader
        >>> dataset = [(np.full(8, index, "float32"), index) for index in range(10)]
        >>> loader = DataLoader(dataset, batch_size=4, num_workers="auto")
        >>> [labels.tolist() for features, labels in loader()]
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    """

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
        sampler: Iterable[Any] | None = None,
        pin_memory: bool | None = None,
        worker_mode: Literal["auto", "process", "thread"] = "auto",
        max_workers: int | None = None,
        memory_limit: int | str | None = None,
        lanes: int | None = None,
        shuffle_buffer: int | None = None,
        steps_per_epoch: int | None = None,
        overlap_epochs: bool = False,
        seed: int | None = None,
        framework: Literal["numpy", "torch", "paddle", "jax"] = "paddle",
        device: Any = None,
        shard: ShardArgument = None,
        on_error: Literal["raise", "skip"] = "raise",
        executor: Executor | None = None,
        progress: bool = False,
    ) -> None:
        if isinstance(feed_list, int):
            raise TypeError(
                "The second argument is feed_list, as in Paddle. Pass batch_size by name."
            )
        if device is not None and places is not None:
            raise ValueError("Pass device or places, not both. Each says where the batches arrive.")
        settings = Settings.of(locals(), "paddle", paddle.io.IterableDataset)
        if sampler is not None:
            settings = settings.with_data(**locals())
        with _automatic.switched_off():
            super().__init__(
                *(dataset, feed_list, places, return_list, batch_sampler, batch_size),
                shuffle and settings.is_stock,  # Paddle would refuse to shuffle a stream.
                *(drop_last, collate_fn, 0, use_buffer_reader),
                prefetch_factor=prefetch_factor,
                timeout=timeout,
                worker_init_fn=worker_init_fn,
                persistent_workers=persistent_workers,
            )
        if (workers := count_or_auto(num_workers)) < 0:
            raise AssertionError("num_workers should be a non-negative value")
        self.num_workers = workers  # Only now, or Paddle would refuse workers outside Linux.
        self.use_shared_memory = use_shared_memory and workers > 0
        self.reader_buffer_size = reader_buffer_size  # Older versions don't take it.
        if pin_memory is not None:
            self.pin_memory = pin_memory
        self._feedline_tuning_steps = _automatic.tuning_steps()
        self._feedline_configure(settings)
        _automatic.divide_over_mesh(self)

    @attribute
    def sampler(self) -> Any:
        """The sampler whose indices are batched. It is None for an iterable dataset or a table."""
        data = self._feedline_settings.data
        given = None if data is None else data["sampler"]
        return getattr(self.batch_sampler, "sampler", None) if given is None else given

    def __iter__(self) -> Iterator[Any]:
        engine, steps = self._feedline_current_engine(), self._feedline_tuning_steps
        is_stock = self._feedline_settings.is_stock
        length = functools.partial(len, self.batch_sampler if is_stock else engine)
        if paddle.in_dynamic_mode():
            return iterate(self, engine, length, steps, functools.partial(DynamicBatches, self))
        # Paddle's worker processes run a dataset in dynamic mode, and its thread doesn't.
        mode = contextlib.nullcontext if engine.options.worker_mode == "thread" else dynamic_mode
        with mode():
            return iterate(
                self, engine, length, steps, functools.partial(StaticBatches, self, mode)
            )

    def __len__(self) -> int:
        if self._feedline_settings.is_stock:
            return super().__len__()  # type: ignore[no-any-return]
        return len(self._feedline_engine)

    def _feedline_inputs(self) -> list[Any]:
        inputs = [getattr(self, name, None) for name in _WATCHED]
        return [*inputs, paddle.in_dynamic_mode(), _stream_batch_size(self)]

    def _feedline_new_engine(self) -> Engine:
        if self._feedline_settings.is_stock:
            return _stock_engine(self)
        return self._feedline_own_engine(_converter(self), **_worker_options(self))


def _stock_engine(loader: DataLoader) -> Engine:
    """Return an engine that follows Paddle's rules."""
    dataset, batched, workers = loader.dataset, loader.auto_collate_batch, loader.num_workers
    options, is_tuned = _worker_options(loader), isinstance(workers, Auto)
    options["persistent_workers"] = persistent = bool(options["persistent_workers"] and workers)
    options["collate_fn"] = collation(loader.collate_fn, batched)
    if isinstance(dataset, paddle.io.IterableDataset):
        plan, lanes = None, None if is_tuned else workers or 1
        options.update(batch_size=_stream_batch_size(loader), lanes=lanes)
        options.update(drop_last=loader.drop_last and batched)
    else:
        sampler = loader.batch_sampler if batched else paddle.io.SequenceSampler(dataset)
        plan = StockPlan(dataset, sampler, batched, batch_arrays, eager=True)
        plan.rotates = persistent and not is_tuned
        options.update({"batch_size": None, "batch_sampler" if batched else "sampler": sampler})

    will_be_timed = plan is not None and (loader._feedline_tuning_steps or subset_steps())
    round_robin = False
    if is_tuned:  # Paddle's get_worker_info() needs a process.
        options["worker_mode"] = "process" if loader.worker_init_fn else "auto"
    elif workers or will_be_timed or loader._feedline_settings.options["executor"]:
        options.update(worker_mode="process", prefetch_factor=loader.prefetch_factor)
        round_robin = True
    else:  # Without workers, Paddle still loads ahead of the loop, on one thread.
        ahead = loader.prefetch_factor + loader.reader_buffer_size * bool(loader.use_buffer_reader)
        is_default = loader.prefetch_factor == 2 and ahead == 4
        options.update(num_workers=1, worker_mode="thread", worker_init_fn=use_the_trainers_place)
        options.update(prefetch_factor=None if is_default else ahead)
    rules = PaddleRules(loader, plan, round_robin)
    rules.ignores_persistence = rules.thread_replaces_inline = not workers
    return Engine(dataset, loader._feedline_options(**options), _converter(loader), rules)


def _worker_options(loader: DataLoader) -> dict[str, Any]:
    """Translate the attributes that mean the same under both sets of rules."""
    return {
        "num_workers": loader.num_workers,
        "prefetch_factor": None if loader.prefetch_factor == 2 else loader.prefetch_factor,
        "persistent_workers": loader._persistent_workers,
        "worker_init_fn": loader.worker_init_fn,
        "timeout": loader.timeout if loader.num_workers else 0,
    }


def _converter(loader: DataLoader) -> Converter:
    if not paddle.in_dynamic_mode():
        return Converter()  # `StaticBatches` makes the tensors.
    options, data = loader._feedline_settings
    framework, device, place = options["framework"], options["device"], loader.places[0]
    if framework != "paddle":
        return make_converter(framework, device, pin_memory=False)
    pins = False
    if device is None and loader.use_buffer_reader and not is_host(place):
        pins = loader.pin_memory and place.is_gpu_place()
        device = None if pins else place
    host = Converter(as_tensors) if data is None else make_converter("paddle", None, False)
    return placed(host, "paddle", device, pins)


def _stream_batch_size(loader: DataLoader) -> int | None:
    batched = isinstance(loader.dataset, paddle.io.IterableDataset) and loader.auto_collate_batch
    return loader.batch_sampler.batch_size if batched else None
