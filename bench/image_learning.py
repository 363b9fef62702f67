"""Check that a model learns as well from our crops as from Pillow's.

Run it as `python -m bench.image_learning`.

The same small network is trained on each, from several seeds. Three in ten images are held out. The
default images are scikit-learn's handwritten digits. All are enlarged and saved as JPEGs, so that
most crops are decoded at a reduced scale, which is where the two ways differ most.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import feedline
from bench import pillow_crops
from bench.pillow_crops import MEAN, STD
from bench.race import table
from examples.imagenet import accuracy, small_network, train_epoch
from feedline.datasets import ImageFolder
from feedline.images import CenterCrop, RandomResizedCrop

SIZE, RESIZE, STORED_SIDE, BATCH = 32, 36, 160, 32
LEAST_AREA = 0.5  # A smaller part of a digit or of a face may not tell which it is.


def digits() -> Iterable[tuple[Image.Image, int]]:
    from sklearn.datasets import load_digits

    for pixels, label in zip(load_digits().images, load_digits().target, strict=True):
        yield Image.fromarray((pixels * 255 / 16).astype("uint8")), label


def write_splits(samples: Iterable[tuple[Image.Image, int]], root: Path) -> None:
    for number, (image, label) in enumerate(samples):
        folder = root / ("val" if number % 10 < 3 else "train") / f"{label:04}"
        folder.mkdir(parents=True, exist_ok=True)
        size = [side * STORED_SIDE // min(image.size) for side in image.size]
        image.resize(size).save(folder / f"{number}.jpg", quality=90)


TRANSFORMS = {
    "feedline.images": (
        RandomResizedCrop(SIZE, scale=(LEAST_AREA, 1), mean=MEAN, std=STD),
        CenterCrop(SIZE, resize=RESIZE, mean=MEAN, std=STD),
    ),
    "Pillow": (
        partial(pillow_crops.random_resized_crop, size=SIZE, least=LEAST_AREA, flip=0),
        partial(pillow_crops.center_crop, size=SIZE, resize=RESIZE),
    ),
}


def trained(dataset: ImageFolder, epochs: int, seed: int) -> Any:
    torch.manual_seed(seed)
    model = small_network(len(dataset.classes))
    loader = _loader(dataset, shuffle=True, drop_last=True, seed=seed)
    optimizer = torch.optim.AdamW(model.parameters())
    steps = epochs * len(loader)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=steps)
    for _ in range(epochs):
        train_epoch(model, loader, optimizer, schedule)
    return model


def _loader(dataset: ImageFolder, **options: Any) -> feedline.DataLoader:
    return feedline.DataLoader(dataset, BATCH, num_workers=0, framework="torch", **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder with a folder for each class")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("--seeds must be at least 2")
    torch.set_num_threads(1)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_splits(
            ImageFolder(options.images, Image.Image.copy) if options.images else digits(), root
        )
        held_out = [_loader(ImageFolder(root / "val", crop)) for _, crop in TRANSFORMS.values()]
        for name, (crop, _) in TRANSFORMS.items():
            runs = []
            for seed in range(options.seeds):
                model = trained(ImageFolder(root / "train", crop), options.epochs, seed)
                runs.append([accuracy(model, loader) for loader in held_out])
                print(name, runs[-1], file=sys.stderr)
            columns = zip(*runs, strict=True)
            cells = (f"{statistics.mean(c):.1%} ± {statistics.stdev(c):.1%}" for c in columns)
            rows.append([name, *cells])
    print(table(["Trained with", *(f"Validated with {name}" for name in TRANSFORMS)], rows))
    print(f"\nThe mean accuracy of {options.seeds} seeds, and its standard deviation.")


if __name__ == "__main__":
    main()
