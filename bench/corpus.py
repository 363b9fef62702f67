"""Seeded stand-ins for photos and prose, written once under bench/data/."""

from __future__ import annotations

import string
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"
PHOTO_SIZE = (500, 375)


def cached(name: str, write: Callable[[Path], None]) -> Path:
    """Return the folder `name`, which `write` fills on first use: all of it or nothing."""
    folder = DATA / name
    if not folder.exists():
        DATA.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DATA) as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            write(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another process was quicker.
                    raise
    return folder


def photos(count: int = 256) -> list[Path]:
    """JPEG files that cost what photos cost to decode: detail at every scale, about 100 kB."""

    def write(folder: Path) -> None:
        from PIL import Image

        rng = np.random.default_rng(0)
        for number in range(count):
            Image.fromarray(_scene(rng)).save(folder / f"{number:05}.jpg", quality=92)

    return sorted(cached(f"photos-{count}", write).iterdir())


def _scene(rng: np.random.Generator) -> np.ndarray:
    """Noise with a natural image's 1/f spectrum, and more detail in brightness than in colour."""
    width, height = PHOTO_SIZE
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / width

    def field(falloff: float) -> np.ndarray:
        phase = np.exp(2j * np.pi * rng.random(frequency.shape))
        values = np.fft.irfft2(phase / frequency**falloff, (height, width))
        return np.asarray(values / values.std())

    brightness = 128 + 48 * field(rng.uniform(0.9, 1.2))
    warm, green = 20 * field(1.4), 10 * field(1.4)
    pixels = np.stack([brightness + warm, brightness + green, brightness - warm], axis=-1)
    return pixels.clip(0, 255).astype(np.uint8)


def prose(count: int = 2048, length: int = 512) -> tuple[list[str], list[str]]:
    """A vocabulary, and documents of `length` words that follow Zipf's law."""

    def write(folder: Path) -> None:
        rng = np.random.default_rng(0)
        letters = np.array(list(string.ascii_lowercase))
        words = ["".join(rng.choice(letters, size)) for size in rng.integers(2, 11, 30_000)]
        weights = 1 / np.arange(1, len(words) + 1)
        ranks = rng.choice(len(words), (count, length), p=weights / weights.sum())
        marks = rng.choice(["", ",", "."], (count, length), p=[0.88, 0.06, 0.06])
        documents = (
            " ".join(words[rank] + mark for rank, mark in zip(*row, strict=True)).capitalize()
            for row in zip(ranks.tolist(), marks.tolist(), strict=True)
        )
        (folder / "words.txt").write_text("\n".join(words))
        (folder / "documents.txt").write_text("\n".join(documents))

    folder = cached(f"prose-{count}x{length}", write)
    return (
        (folder / "words.txt").read_text().splitlines(),
        (folder / "documents.txt").read_text().splitlines(),
    )
