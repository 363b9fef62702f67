"""Tar shards of photos, and the loaders that the tar and storage benchmarks race over them."""

from __future__ import annotations

import io
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench import corpus
from feedline import _cli

SHARDS, PER_SHARD, BATCH = 16, 704, 64
SAMPLES = SHARDS * PER_SHARD

Batch = tuple[Any, Any]  # images, labels


def shards() -> list[Path]:
    """Over 1 GB, written by the webdataset package, with indexes. A label is a sample's number."""

    def write(folder: Path) -> None:
        import webdataset

        photos = [path.read_bytes() for path in corpus.photos()]
        with webdataset.ShardWriter(f"{folder}/train-%03d.tar", PER_SHARD, verbose=0) as writer:
            for n in range(SAMPLES):
                writer.write({"__key__": f"{n:08}", "jpg": photos[n % len(photos)], "cls": n})
        if _cli.main(["index", str(folder)]):
            raise RuntimeError("the shards could not be indexed")

    return sorted(corpus.cached(f"shards-{SHARDS}x{PER_SHARD}", write).glob("*.tar"))


def cache_pages() -> None:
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


def webdataset_loader(urls: Sequence[str], workers: int, decode: bool = False) -> Iterable[Batch]:
    """As its guide advises: shuffle shards and a buffer, and batch inside the workers."""
    import torch
    import webdataset

    dataset = webdataset.WebDataset(list(urls), shardshuffle=len(urls), empty_check=False)
    dataset = dataset.shuffle(1000).to_tuple("jpg", "cls")
    if decode:  # This is faster than its own decode("pil"), which also converts.
        dataset = dataset.map_tuple(_decode, int)
    return torch.utils.data.DataLoader(
        dataset.batched(BATCH, collation_fn=None if not decode else _stacked),
        batch_size=None,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=_unchanged if decode else _columns,
    )


def _columns(samples: Sequence[tuple[bytes, bytes]]) -> Batch:
    return [image for image, _ in samples], [label for _, label in samples]


def _stacked(samples: Sequence[tuple[np.ndarray, int]]) -> Batch:
    """Tensors, since torch sends those through shared memory and arrays through a pipe."""
    import torch

    images, labels = _columns(samples)
    return torch.from_numpy(np.stack(images)), torch.tensor(labels)


def forever(epoch: Callable[[], Iterable[Batch]]) -> Iterator[Batch]:
    return itertools.chain.from_iterable(epoch() for _ in itertools.count())


def rate(batches: Iterator[Batch], seconds: float, use: Callable[[Any], Any] = len) -> float:
    """Samples a second."""
    samples, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        images, labels = next(batches)
        use(images)
        samples += len(labels)
    return samples / elapsed
