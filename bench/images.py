"""Race feedline.images on the ImageNet recipe: `python -m bench.images`.

Every loader shuffles JPEGs that are in the page cache, takes an antialiased random resized crop to
224, flips it, and delivers normalised float32 batches of 64. Each peer counts at its best setting.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import tarfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import feedline
from bench import corpus, pillow_crops
from bench.consumer import batch_rate
from bench.pillow_crops import MEAN, STD
from bench.race import rounded, table
from bench.ratios import Ratio
from bench.search import cores, machine
from feedline.datasets import ImageFolder, TarDataset
from feedline.images import RandomResizedCrop

BATCH, SIZE, SHARDS = 64, 224, 12
WARM_UP_SECONDS = 1.5
CROP = RandomResizedCrop(SIZE, flip=0.5, mean=MEAN, std=STD)

Batches = Iterator[Any]  # of images, without end


class Photos(NamedTuple):
    """JPEGs at quality 90, as a folder, as one tar file and as shards."""

    width: int
    height: int
    count: int

    @property
    def root(self) -> Path:
        return corpus.cached(f"photos-{self.width}x{self.height}-{self.count}", self._write)

    @property
    def shards(self) -> list[str]:
        return sorted(map(str, self.root.glob("shard-*.tar")))

    def _write(self, root: Path) -> None:
        jpegs = list(itertools.islice(itertools.cycle(self._distinct_jpegs()), self.count))
        (root / "files/photo").mkdir(parents=True)
        for number, jpeg in enumerate(jpegs):
            (root / f"files/photo/{number:05}.jpg").write_bytes(jpeg)
        _write_tar(root / "all.tar", enumerate(jpegs))
        for shard in range(SHARDS):
            _write_tar(root / f"shard-{shard:02}.tar", list(enumerate(jpegs))[shard::SHARDS])

    def _distinct_jpegs(self) -> Iterator[bytes]:
        """Parts of scikit-learn's two photographs, which are tiled to make large ones."""
        from sklearn.datasets import load_sample_images

        rng = np.random.default_rng(0)
        for photo in load_sample_images().images * 64:
            top, left = rng.integers(50), rng.integers(140)
            tiled = np.pad(photo, [(0, self.height), (0, self.width), (0, 0)], "symmetric")
            part, file = tiled[top : top + self.height, left : left + self.width], BytesIO()
            Image.fromarray(part).save(file, "JPEG", quality=90)
            yield file.getvalue()


def _write_tar(path: Path, jpegs: Iterable[tuple[int, bytes]]) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, jpeg in jpegs:
            for extension, data in (("jpg", jpeg), ("cls", b"0")):
                member = tarfile.TarInfo(f"{number:05}.{extension}")
                member.size = len(data)
                tar.addfile(member, BytesIO(data))


def _for_ever(loader: Iterable[Any], field: int | str = 0) -> Batches:
    return (batch[field] for _ in itertools.count() for batch in loader)


def _feedline(dataset: Any) -> feedline.DataLoader:
    return feedline.DataLoader(dataset, BATCH, shuffle=True)


@contextmanager
def from_files(photos: Photos) -> Iterator[Batches]:
    with _feedline(ImageFolder(photos.root / "files", CROP)) as loader:
        yield _for_ever(loader)


@contextmanager
def from_shards(photos: Photos) -> Iterator[Batches]:
    with _feedline(TarDataset(photos.shards, ["jpg", "cls"], decode={"jpg": CROP})) as loader:
        yield _for_ever(loader, "jpg")


def _with_pillow(file: str | bytes) -> Any:
    return pillow_crops.random_resized_crop(pillow_crops.decode(file), SIZE)


@contextmanager
def torch_with_pillow(photos: Photos, workers: int) -> Iterator[Batches]:
    dataset = ImageFolder(photos.root / "files", loader=_with_pillow)
    options = {"num_workers": workers, "persistent_workers": True}
    yield _for_ever(torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, **options))


@contextmanager
def webdataset(photos: Photos, workers: int) -> Iterator[Batches]:
    from webdataset import WebDataset

    dataset = WebDataset(photos.shards, shardshuffle=SHARDS).shuffle(100)
    dataset = dataset.to_tuple("jpg", "cls").map_tuple(_with_pillow, int)
    options = {"num_workers": workers, "persistent_workers": True}
    yield _for_ever(torch.utils.data.DataLoader(dataset, BATCH, **options))


@contextmanager
def dali(photos: Photos, workers: int) -> Iterator[Batches]:
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(BATCH, num_threads=workers, device_id=None)
    with pipeline:
        jpegs, labels = fn.readers.file(
            file_root=str(photos.root / "files"), shuffle_after_epoch=True
        )
        images = fn.decoders.image_random_crop(jpegs, random_area=[0.08, 1])
        images = fn.resize(images, size=[SIZE, SIZE], antialias=True)
        images = fn.crop_mirror_normalize(
            images,
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            mirror=fn.random.coin_flip(),
        )
        pipeline.set_outputs(images, labels)
    pipeline.build()
    yield (images.as_tensor() for images, _ in iter(pipeline.run, None))


@contextmanager
def turboloader(photos: Photos, workers: int) -> Iterator[Batches]:
    """It reads only tar files."""
    from turboloader import DataLoader, ImageNetNormalize

    with DataLoader(
        str(photos.root / "all.tar"),
        BATCH,
        workers,
        shuffle=True,
        transform=ImageNetNormalize(),
        image_size=SIZE,
        output_format="pytorch",
        train_aug=True,
        antialias=True,
    ) as loader:
        yield _for_ever(loader)


PEERS = {
    "DALI": dali,
    "TurboLoader": turboloader,
    "torch with Pillow": torch_with_pillow,
    "webdataset": webdataset,
}
SMALL, LARGE = Photos(500, 375, 4608), Photos(2000, 1500, 1152)


class Case(NamedTuple):
    photos: Photos
    ours: Callable[[Photos], AbstractContextManager[Batches]]
    targets: dict[str, float]  # how many times as fast as each peer feedline should be


CASES = {
    "files": Case(SMALL, from_files, {"DALI": 1.6, "TurboLoader": 1.6, "torch with Pillow": 3}),
    "shards": Case(SMALL, from_shards, {"webdataset": 2.5, "TurboLoader": 1}),
    # torch with Pillow is left out. It is by far the slowest here, and its trials take too long.
    "large": Case(LARGE, from_files, {"DALI": 1.2, "TurboLoader": 1.2}),
}


def rate(batches: Batches, seconds: float) -> float:
    """Images a second, once the workers have started and have touched their memory."""
    first = np.asarray(next(batches))
    is_normalised = first.min() < -1 and 1 < first.max() < 3
    if first.shape != (BATCH, 3, SIZE, SIZE) or first.dtype != np.float32 or not is_normalised:
        raise ValueError(f"The batch isn't the recipe's: it is {first.dtype} of {first.shape}")
    arrivals = [time.perf_counter()]

    def take(seconds: float, count: int) -> None:
        end, least = time.perf_counter() + seconds, len(arrivals) + count
        while arrivals[-1] < end or len(arrivals) < least:
            next(batches)
            arrivals.append(time.perf_counter())

    take(WARM_UP_SECONDS, count=4)
    warm = len(arrivals)
    take(seconds, count=6)
    return BATCH * batch_rate(arrivals, warm)


def race(case: Case, rounds: int, seconds: float) -> dict[str, tuple[list[float], str]]:
    """Each loader's rates, and its setting. The loaders take turns.

    The first round tries every setting. The later ones keep each loader's best.
    """
    contenders = {("feedline", "auto"): partial(case.ours, case.photos)}
    for name, workers in itertools.product(case.targets, (cores(), cores() + 1)):
        contenders[name, f"{workers} workers"] = partial(PEERS[name], case.photos, workers)
    rates: dict[tuple[str, str], list[float]] = {key: [] for key in contenders}
    for _ in range(rounds):
        _cache_pages(case.photos.root)
        for key, contender in contenders.items():
            with contender() as batches:
                rates[key].append(rate(batches, seconds))
            del batches  # which ends torch's workers
            print(*key, f"{rates[key][-1]:,.0f}", file=sys.stderr)
        best = {key[0]: key for key in sorted(contenders, key=lambda key: rates[key][0])}
        contenders = {key: start for key, start in contenders.items() if key in best.values()}
    return {key[0]: (rates[key], key[1]) for key in contenders}


def _cache_pages(root: Path) -> None:
    for path in root.rglob("*.*"):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.5, help="the length of each trial")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    rows = []
    for title in options.cases:
        case = CASES[title]
        best = race(case, options.rounds, options.seconds)
        for name, (rates, setting) in best.items():
            ratio, target = Ratio.of(best["feedline"][0], rates), case.targets.get(name)
            judged = ratio.at_least(target) if target else ["", ""]
            rows.append([title, f"{name}, {setting}", rounded(statistics.median(rates)), *judged])
    print(table(["Case", "Loader", "Images/s", "feedline's ratio", "Target"], rows))
    print(f"\nThe median of {options.rounds} runs; {machine()}.")


if __name__ == "__main__":
    main()
