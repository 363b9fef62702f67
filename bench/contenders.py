"""Each loader, built as `contender(dataset, batch_size, **options)`.

What comes back gives one shuffled epoch, in the sampler's order, each time it is iterated.
Frameworks are imported on use, so that a run's process holds only its own.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np


def feedline_loader(dataset: Any, batch_size: int, **options: Any) -> Iterable[Any]:
    import feedline

    loader: Iterable[Any] = feedline.DataLoader(dataset, batch_size, shuffle=True, **options)
    return loader


def torch_loader(dataset: Any, batch_size: int, **options: Any) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    loader: Iterable[Any] = DataLoader(dataset, batch_size, shuffle=True, **options)
    return loader


def torch_numpy_loader(dataset: Any, batch_size: int, **options: Any) -> Iterable[Any]:
    """torch's loader with a hand-written collate that stacks in NumPy and converts once."""
    import torch

    def collate(samples: list[Any]) -> Any:
        return stack(samples, torch.from_numpy)

    return torch_loader(dataset, batch_size, collate_fn=collate, **options)


def paddle_loader(dataset: Any, batch_size: int, **options: Any) -> Iterable[Any]:
    from paddle.io import DataLoader

    loader: Iterable[Any] = DataLoader(dataset, batch_size=batch_size, shuffle=True, **options)
    return loader


def grain_loader(
    dataset: Any,
    batch_size: int,
    num_workers: int = 0,
    threads: bool = False,
    persistent_workers: bool = False,
    prefetch_factor: int = 2,
) -> Iterable[Any]:
    """Batches are made before the prefetch, so that a thread or process does a whole one."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain's workers read absl's flags.

    def stream(seed: int, epochs: int | None) -> Generator[Any]:
        source = grain.MapDataset.source(dataset).shuffle(seed).repeat(epochs).batch(batch_size)
        readers = num_workers if threads else 0
        batches = source.to_iter_dataset(grain.ReadOptions(readers, readers * prefetch_factor))
        if num_workers and not threads:
            batches = batches.mp_prefetch(
                grain.MultiprocessingOptions(num_workers, per_worker_buffer_size=prefetch_factor)
            )
        yield from iter(batches)  # Closing this generator closes Grain's iterator.

    return Epochs(stream, len(dataset) // batch_size, persistent_workers)


def spdl_loader(
    dataset: Any,
    batch_size: int,
    num_workers: int = 1,
    threads: bool = False,
    persistent_workers: bool = False,
    prefetch_factor: int = 2,
    thread_queue: bool = False,
) -> Iterable[Any]:
    """One task a batch: a task for each sample would spend its time in the event loop."""
    from spdl.pipeline import PipelineBuilder

    global _dataset
    _dataset = dataset

    def indices(seed: int, epochs: int | None) -> Iterator[list[int]]:
        rng = np.random.default_rng(seed)
        for _ in itertools.islice(itertools.count(), epochs):
            for batch in rng.permutation(len(dataset)).reshape(-1, batch_size):
                yield batch.tolist()

    def stream(seed: int, epochs: int | None) -> Generator[Any]:
        fork = multiprocessing.get_context("fork")
        pool = None if threads else ProcessPoolExecutor(num_workers, fork)
        builder: Any = PipelineBuilder()
        pipeline = (
            builder.add_source(indices(seed, epochs))
            .pipe(_load, concurrency=num_workers, executor=pool, output_order="input")
            .add_sink(num_workers * prefetch_factor)
            .build(num_threads=num_workers + thread_queue, use_thread_output_queue=thread_queue)
        )
        pipeline.start()
        try:
            yield from pipeline.get_iterator()
        finally:
            # In mid-epoch SPDL waits 3 s before it drains its queues, unless given less.
            with contextlib.suppress(TimeoutError):
                pipeline.stop(timeout=0.4)
            if pool:
                pool.shutdown(cancel_futures=True)

    return Epochs(stream, len(dataset) // batch_size, persistent_workers)


_dataset: Any = None  # SPDL's worker processes inherit it, so that no task has to carry it.


def _load(indices: list[int]) -> Any:
    return stack([_dataset[index] for index in indices])


def stack(samples: list[Any], convert: Callable[[np.ndarray], Any] = np.asarray) -> Any:
    """Collate flat tuples or dicts."""
    if isinstance(samples[0], dict):
        return {key: convert(np.array([each[key] for each in samples])) for key in samples[0]}
    return [convert(np.array(column)) for column in zip(*samples, strict=True)]


class Epochs:
    """Epochs from a pipeline: a new pipeline for each, or slices of one that never ends."""

    def __init__(
        self, stream: Callable[[int, int | None], Generator[Any]], length: int, persistent: bool
    ) -> None:
        self._stream = stream
        self._length = length
        self._persistent = persistent
        self._seeds = itertools.count()
        self._current = stream(next(self._seeds), None)

    def __iter__(self) -> Iterator[Any]:
        if self._persistent:
            return itertools.islice(self._current, self._length)
        self._current = self._stream(next(self._seeds), 1)
        return self._current

    def close(self) -> None:
        self._current.close()


CONTENDERS: dict[str, Callable[..., Iterable[Any]]] = {
    "feedline": feedline_loader,
    "torch": torch_loader,
    "torch-numpy": torch_numpy_loader,
    "paddle": paddle_loader,
    "grain": grain_loader,
    "spdl": spdl_loader,
}
