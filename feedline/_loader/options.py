"""The loader's arguments, checked."""

from __future__ import annotations

import math
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from feedline._random.seeding import fresh_seed
from feedline._sources.base import SourceOptions
from feedline._system.checks import choice, flag, integer, optional_integer
from feedline._workers.executor import Executor
from feedline._workers.worker_status import MAX_WORKERS
from feedline.datasets._base import is_stream

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Auto(int):
    """Stands for "auto" in an attribute that trainers do arithmetic on, and copy to new loaders."""

    def __repr__(self) -> str:
        return "'auto'"

    def __eq__(self, other: object) -> bool:
        return other == "auto" if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


AUTO = Auto(2)


@dataclass(frozen=True)
class Options(SourceOptions):
    """The arguments of `feedline.DataLoader`, which describes them, and two internal settings."""

    num_workers: Any = "auto"
    worker_mode: str = "auto"
    prefetch_factor: int | None = None
    max_workers: int | None = None
    memory_limit: Any = None
    overlap_epochs: bool = False
    worker_init_fn: Callable[[int], Any] | None = None
    timeout: float = 0
    seed: int | None = None
    on_error: str = "raise"
    executor: Executor | None = None
    progress: bool = False
    spawn: bool = False  # Worker processes are fresh interpreters, even where a fork would do.
    drawn_seed: int = field(default_factory=fresh_seed)  # for a loader that was given no seed

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Options:
        """Pick the options out of a loader's arguments, and ignore the rest."""
        names = (each.name for each in fields(cls))
        return cls(**{name: arguments[name] for name in names if name in arguments})

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: optional_integer(name, getattr(self, name), minimum)
            for name, minimum in _MINIMUMS.items()
        }
        for name in ("shuffle", "drop_last", "persistent_workers", "overlap_epochs", "progress"):
            checked[name] = flag(name, getattr(self, name))
        checked["num_workers"] = _worker_count(self.num_workers)
        checked["memory_limit"] = _byte_count("memory_limit", self.memory_limit)
        vars(self).update(checked)

        choice("worker_mode", self.worker_mode, ("auto", "process", "thread"))
        choice("on_error", self.on_error, ("raise", "skip"))
        if not isinstance(self.timeout, Real) or not 0 <= float(self.timeout) < math.inf:
            raise ValueError(f"timeout must be 0 or more seconds, got {self.timeout!r}")
        for name in ("collate_fn", "worker_init_fn"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} must be callable, got {getattr(self, name)!r}")
        self._check_conflicts()
        if self.executor is not None:
            self._check_executor()

    @property
    def fixed_workers(self) -> int | None:
        return None if isinstance(self.num_workers, Auto) else int(self.num_workers)

    def check_dataset(self, dataset: Any) -> None:
        if isinstance(dataset, (str, bytes, type)) or not (
            hasattr(type(dataset), "__getitem__") or hasattr(type(dataset), "__iter__")
        ):
            raise TypeError(
                f"dataset must be an object with __getitem__ or __iter__, got {dataset!r:.80}"
            )
        if self.sampler is None and self.batch_sampler is None:
            _check_is_not_columns(dataset, self.batch_size, self.batched and not self.collate_fn)
        stream = is_stream(dataset)
        for name in ("sampler", "batch_sampler") if stream else ("lanes", "shuffle_buffer"):
            if getattr(self, name) is not None:
                needed = "a map-style" if stream else "an iterable"
                kind = type(dataset).__name__
                raise ValueError(f"{name} needs {needed} dataset, and this {kind} is not one")

    def _check_conflicts(self) -> None:
        for name in ("sampler", "batch_sampler"):
            if (sampler := getattr(self, name)) is None:
                continue
            if not (hasattr(sampler, "__iter__") or hasattr(sampler, "__getitem__")):
                raise TypeError(f"{name} must be iterable, got {sampler!r:.80}")
            if self.shuffle:
                raise ValueError(f"{name} decides the order, so it can't be used with shuffle=True")
        if self.batch_sampler is not None and (
            self.batch_size not in (1, None) or self.sampler is not None or self.drop_last
        ):
            raise ValueError(
                "batch_sampler makes the batches, so it can't be used with batch_size, sampler or "
                "drop_last"
            )
        if self.drop_last and not self.batched:
            raise ValueError("drop_last needs batches, but batch_size is None")
        if self.shuffle_buffer is not None and not self.shuffle:
            raise ValueError("shuffle_buffer needs shuffle=True")
        if self.overlap_epochs and not self.persistent_workers:
            raise ValueError("overlap_epochs needs persistent_workers=True")
        if self.timeout and 0 in (self.num_workers, self.max_workers):
            raise ValueError(
                "timeout needs at least one worker, because loading in the training process can't "
                "be interrupted. Allow a worker, or leave out timeout."
            )
        if self.max_workers is not None and (self.fixed_workers or 0) > self.max_workers:
            raise ValueError(
                f"num_workers={self.num_workers} exceeds max_workers={self.max_workers}"
            )

    def _check_executor(self) -> None:
        if not isinstance(self.executor, Executor):
            raise TypeError(
                f"executor must be a feedline.remote.RayExecutor, got {self.executor!r:.80}"
            )
        for name in ("num_workers", "max_workers"):
            if getattr(self, name) == 0:
                raise ValueError(f"executor runs workers, so it can't be used with {name}=0")
        if self.worker_mode == "thread":
            raise ValueError(
                "executor runs processes, so it can't be used with worker_mode='thread'"
            )


_MINIMUMS = {
    "batch_size": 1,
    "prefetch_factor": 1,
    "max_workers": 0,
    "lanes": 1,
    "shuffle_buffer": 1,
    "steps_per_epoch": 1,
    "seed": 0,
}


def _check_is_not_columns(dataset: Any, batch_size: int | None, is_stacked: bool) -> None:
    """Refuse a frame or a dict of columns, since indexing one gives a column and not a sample."""
    kind, wrap = type(dataset), "Pass feedline.datasets.{} to load its rows."
    frames = [("pandas", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")]
    frames += [("polars", "DataFrame")] * is_stacked  # Its rows would be stacked under one type.
    for module, name in frames:
        frame: Any = getattr(sys.modules.get(module), name, ())
        if issubclass(kind, frame) and kind.__getitem__ is frame.__getitem__:
            raise TypeError(f"dataset is a {name}. {wrap.format('TableDataset(frame)')}")
    if kind is dict and dataset and all(isinstance(key, str) for key in dataset):
        raise TypeError(f"dataset is a dict of columns. {wrap.format('ArrayDataset(columns)')}")
    if kind is tuple and len(dataset) < (batch_size or 0):
        lengths = {part.shape[0] if getattr(part, "ndim", 0) else 0 for part in dataset}
        if len(lengths) == 1 and min(lengths) > len(dataset):
            advice = wrap.format("ArrayDataset(*arrays)")
            warnings.warn(
                f"dataset is a tuple, so each array is one sample. {advice}", stacklevel=6
            )


def count_or_auto(num_workers: Any) -> Any:
    """Replace "auto" with `AUTO`, and leave anything else but text as it is."""
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers must be "auto" or an integer, got {num_workers!r}')
    return AUTO


def _worker_count(value: Any) -> int:
    if isinstance(value := count_or_auto(value), Auto):
        return value
    if (count := integer("num_workers", value)) > MAX_WORKERS:
        raise ValueError(f"num_workers must be at most {MAX_WORKERS}, got {count}")
    return count


def _byte_count(name: str, value: Any) -> int | None:
    """Bytes, or text such as "512 MB" or "1.5GiB"."""
    if isinstance(value, str):
        if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?)b?", value.strip().lower())):
            raise ValueError(f'{name} must be bytes, or a size such as "4 GB", got {value!r}')
        value = float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]
    if isinstance(value, float) and 1 <= value < math.inf:
        value = int(value)
    return optional_integer(name, value, 1)
