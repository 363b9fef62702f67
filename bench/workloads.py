"""The datasets that every contender loads.

Each is a plain class with `__len__` and `__getitem__`. A sample is a pure function of its index
and ends with that index, as its label, so that what a loader delivers can be checked.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench import corpus

Labelled = tuple[np.ndarray, int]


class Tiny:
    """16 floats and a label."""

    def __init__(self, length: int = 1_024_000) -> None:
        self.rows = np.random.default_rng(0).random((length, 16), dtype=np.float32)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Labelled:
        return self.rows[index], index


class Large:
    """A ready image, out of a pool (308 MB) that no CPU cache holds."""

    def __init__(self, length: int = 128_000, pool: int = 512) -> None:
        self.length = length
        self.images = np.random.default_rng(0).random((pool, 3, 224, 224), dtype=np.float32)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Labelled:
        return self.images[index % len(self.images)], index


class Jpeg:
    """Read and decode a photo, crop it, resize it to 224 and scale it to float32."""

    def __init__(self, length: int = 128_000) -> None:
        self.length = length
        self.paths = [str(path) for path in corpus.photos()]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Labelled:
        from PIL import Image

        left, top = index % 173, index % 53
        with Image.open(self.paths[index % len(self.paths)]) as photo:
            crop = photo.convert("RGB").crop((left, top, left + 320, top + 320))
        pixels = np.asarray(crop.resize((224, 224), Image.Resampling.BILINEAR))
        image = np.ascontiguousarray(pixels.transpose(2, 0, 1), dtype=np.float32)
        image /= 255
        return image, index


class Text:
    """Tokenise 512 words in pure Python."""

    def __init__(self, length: int = 128_000) -> None:
        self.length = length
        words, self.documents = corpus.prose()
        self.vocabulary = {word: number for number, word in enumerate(words, start=1)}

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        words = self.documents[index % len(self.documents)].lower().split()
        ids = np.array([self.vocabulary.get(word.strip(",."), 0) for word in words], np.int64)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "label": index}


class Remote(Tiny):
    """Wait for storage, then return a small sample."""

    def __init__(self, length: int = 256_000, latency: float = 0.010) -> None:
        super().__init__(length)
        self.latency = latency

    def __getitem__(self, index: int) -> Labelled:
        time.sleep(self.latency)
        return self.rows[index], index


class ThreadSafeRemote(Remote):
    """The same, from a dataset that allows threads."""

    thread_safe = True


class Stragglers(Tiny):
    """One sample in 400 waits 300 ms."""

    def __init__(self, length: int = 128_000) -> None:
        super().__init__(length)

    def __getitem__(self, index: int) -> Labelled:
        if index % 400 == 0:
            time.sleep(0.3)
        return self.rows[index], index


class Short(Tiny):
    """About 0.1 ms of Python a sample, in epochs so short that starting them is the cost."""

    def __init__(self, length: int = 640) -> None:
        super().__init__(length)

    def __getitem__(self, index: int) -> Labelled:
        total = 0
        for number in range(2500):  # Counted work: a timed spin would go on while descheduled.
            total += number * number
        return self.rows[index], index


@dataclass(frozen=True)
class Workload:
    """A dataset and the loop that consumes it. Times are in seconds."""

    dataset: Callable[[], Any]
    batch_size: int
    step: float = 0.0
    warmup: float = 1.0
    seconds: float = 2.0
    cpu_bound: bool = True


# Waiting workloads deliver in slow bursts, which take a longer window to average.
WORKLOADS = {
    "tiny": Workload(Tiny, 64),
    "large": Workload(Large, 64),
    "jpeg": Workload(Jpeg, 32),
    "text": Workload(Text, 32),
    "remote": Workload(Remote, 32, warmup=3, seconds=3, cpu_bound=False),
    "remote-threads": Workload(ThreadSafeRemote, 32, warmup=3, seconds=3, cpu_bound=False),
    "stragglers": Workload(Stragglers, 32, step=0.005, warmup=3, seconds=4, cpu_bound=False),
    "short": Workload(Short, 32),
}
