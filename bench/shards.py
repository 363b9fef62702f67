"""Tar shards of photos, and the loaders that the tar and storage benchmarks race over them."""

from __future__ import annotations

import io
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

import feedline
from bench import corpus
from feedline import _cli
from feedline.datasets import TarDataset

SHARDS, PER_SHARD, BATCH = 16, 704, 64
SAMPLES = SHARDS * PER_SHARD

Batch = tuple[Any, Any]  # images, labels
Contender = Callable[[], AbstractContextManager[Iterator[Batch]]]


def shards() -> list[Path]:
    """Over 1 GB, written by the webdataset package, with indexes. A label is a sample's number."""

    def write(folder: Path) -> None:
        from webdataset import ShardWriter

        photos = [path.read_bytes() for path in corpus.photos()]
        with ShardWriter(f"{folder}/train-%03d.tar", PER_SHARD, verbose=0) as writer:
            for n in range(SAMPLES):
                writer.write({"__key__": f"{n:08}", "jpg": photos[n % len(photos)], "cls": n})
        with redirect_stdout(sys.stderr):
            if _cli.main(["index", str(folder)]):
                raise RuntimeError("the shards could not be indexed")

    return sorted(corpus.cached(f"shards-{SHARDS}x{PER_SHARD}", write).glob("*.tar"))


def _cache_pages() -> None:
    """Before each trial, since some machines evict idle pages even with memory to spare."""
    buffer = bytearray(1 << 20)
    for shard in shards():
        with shard.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def resized(image: Any) -> np.ndarray:
    from PIL import Image

    return np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR))


def _decode(data: bytes) -> np.ndarray:
    from PIL import Image

    return resized(Image.open(io.BytesIO(data)))


def _unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def ours(paths: Any, **options: Any) -> Iterator[Iterator[Batch]]:
    dataset = TarDataset(paths, ["jpg", "cls"], **options)
    with feedline.DataLoader(dataset, BATCH, shuffle=True) as loader:
        yield ((batch["jpg"], batch["cls"]) for _ in itertools.count() for batch in loader)


@contextmanager
def webdataset(paths: Any, workers: int, decode: bool = False) -> Iterator[Iterator[Batch]]:
    """Batched inside its workers. A larger shuffle buffer would slow it while that fills."""
    import torch
    from webdataset import WebDataset

    dataset = WebDataset(list(map(str, paths)), shardshuffle=len(paths))
    dataset = dataset.shuffle(100).to_tuple("jpg", "cls")
    if decode:  # This is faster than its own decode("pil"), which also converts.
        dataset = dataset.map_tuple(_decode, int)
    loader = torch.utils.data.DataLoader(
        dataset.batched(BATCH, collation_fn=_stacked if decode else _columns),
        batch_size=None,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=_unchanged,
    )
    yield (batch for _ in itertools.count() for batch in loader)


def _columns(samples: Sequence[tuple[bytes, bytes]]) -> Batch:
    return [image for image, _ in samples], [label for _, label in samples]


def _stacked(samples: Sequence[tuple[np.ndarray, int]]) -> Batch:
    """Tensors, since torch sends those through shared memory and arrays through a pipe."""
    import torch

    images, labels = _columns(samples)
    return torch.from_numpy(np.stack(images)), torch.tensor(labels)


def race(
    contenders: Mapping[tuple[str, str], Contender],
    rounds: int,
    seconds: float,
    use: Callable[[Any], Any] = len,
) -> dict[str, tuple[list[float], str]]:
    """Contenders are keyed by name and setting. Gives each name's best rates, and their setting."""
    rates: dict[tuple[str, str], list[float]] = {key: [] for key in contenders}
    for _ in range(rounds):
        for key, contender in contenders.items():
            _cache_pages()
            with contender() as batches:
                next(batches)
                _rate(batches, seconds / 3, use)
                rates[key].append(_rate(batches, seconds, use))
            del batches  # which ends torch's workers
            print(*key, f"{rates[key][-1]:,.0f}", file=sys.stderr)
    ranked = sorted(rates, key=lambda key: statistics.median(rates[key]))
    best = {name: (rates[name, setting], setting) for name, setting in ranked}
    return {name: best[name] for name, _ in rates}


def _rate(batches: Iterator[Batch], seconds: float, use: Callable[[Any], Any]) -> float:
    samples, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        images, labels = next(batches)
        use(images)
        samples += len(labels)
    return samples / elapsed
