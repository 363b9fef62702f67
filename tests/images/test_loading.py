"""The crops inside datasets and loaders."""

import pickle
import random
import sys

import numpy as np
import pytest

import feedline
from feedline.datasets import ImageFolder, MappedDataset, ParquetDataset, TarDataset
from feedline.images import CenterCrop, RandomResizedCrop, _pillow, _wheels
from tests.datasets.tar.shards import write
from tests.images.photos import encoded, photo
from tests.support import Stream, epochs

COUNT = 8
JPEG = encoded(photo().reduce(4))  # Every sample is this, so only their crops differ.
CROP = RandomResizedCrop(16, flip=0.5, mean=0.5, std=0.25)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / ".cache"))
    (tmp_path / "a").mkdir()
    for number in range(COUNT):
        (tmp_path / f"a/{number}.jpg").write_bytes(JPEG)
    return tmp_path


def shards(root, crop, jpegs=(JPEG,) * COUNT):
    members = {f"{number}.jpg": jpeg for number, jpeg in enumerate(jpegs)}
    return TarDataset(write(root / "shard.tar", members), decode={"jpg": crop})


def parquet(root, crop, jpegs=(JPEG,) * COUNT):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"jpg": list(jpegs)}), root / "table.parquet")
    return ParquetDataset(root / "table.parquet", codecs={"jpg": crop})


def distinct(batches):
    return len({np.asarray(image).tobytes() for batch in batches for image in batch})


DATASETS = {
    "folder": (ImageFolder, lambda batch: batch[0]),
    "shards": (shards, lambda batch: batch["jpg"]),
    "parquet": (parquet, lambda batch: batch["jpg"]),
    "mapped": (lambda root, crop: MappedDataset([JPEG] * COUNT, crop), np.asarray),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_each_dataset_gives_new_crops_each_epoch_and_may_use_threads(root, kind):
    make, images_of = DATASETS[kind]
    assert make(root, CROP).thread_safe
    with feedline.DataLoader(make(root, CROP), 4, seed=0) as loader:
        batches = [images_of(batch) for _ in range(2) for batch in loader]
    assert {(batch.shape, batch.dtype.name) for batch in batches} == {((4, 3, 16, 16), "float32")}
    assert distinct(batches) == 2 * COUNT

    centre = CenterCrop(16, resize=20)
    with feedline.DataLoader(make(root, centre), COUNT) as loader:
        np.testing.assert_array_equal(images_of(next(iter(loader))), [centre(JPEG)] * COUNT)


@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("mode", ["thread", "process"])
def test_crops_are_the_same_on_any_workers(root, kind, mode):
    dataset = DATASETS[kind][0](root, CROP)
    assert epochs(dataset, 2, num_workers=3, worker_mode=mode) == epochs(dataset, 2, num_workers=0)


def test_crops_are_the_same_however_processes_start(root, processes):
    dataset = pickle.loads(pickle.dumps(ImageFolder(root, CROP)))
    assert epochs(dataset, 2, count=1, **processes) == epochs(dataset, 2, count=1, num_workers=0)


def test_a_stream_of_the_users_gets_the_same_crops_on_any_workers():
    stream = Stream(COUNT, lambda _: CROP(JPEG))
    assert epochs(stream, 2, lanes=2, num_workers=2) == epochs(stream, 2, lanes=2, num_workers=0)
    assert distinct(feedline.DataLoader(stream, 2, lanes=2, num_workers=0)) == COUNT


@pytest.mark.parametrize(
    ("make", "name"), [(shards, r"1\.jpg' in .*shard\.tar"), (parquet, "column 'jpg'")]
)
def test_a_truncated_image_is_named_by_its_dataset(root, make, name):
    with pytest.raises((OSError, ValueError), match="truncated") as caught:
        list(feedline.DataLoader(make(root, CROP, [JPEG, JPEG[:-500]]), 2, num_workers=0))
    caught.match(name)


def test_image_folder_leaves_the_decoding_to_a_crop(root, monkeypatch):
    monkeypatch.setattr(_pillow, "open_image", None)
    assert ImageFolder(root, CROP)[0][0].shape == (3, 16, 16)


def test_a_subclass_with_its_own_call_is_treated_as_any_transform(root):
    class Rotated(CenterCrop):
        def __call__(self, image):
            return super().__call__(image.rotate(np.random.uniform(9)))

    dataset = ImageFolder(root, Rotated(16))
    assert dataset[0][0].shape == (3, 16, 16)
    assert not dataset.thread_safe


@pytest.mark.parametrize("missing", ["simplejpeg", "cykooz_resizer", None])
def test_the_report_says_when_pillow_stands_in(root, monkeypatch, missing):
    monkeypatch.setattr(_wheels, "_modules", {})
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with feedline.DataLoader(ImageFolder(root, CenterCrop(8)), 4, num_workers=0) as loader:
        assert len([*loader, *loader]) == 4
        report = " ".join(str(loader.report()).split())
    assert report.count("Pillow") == report.count(f"{missing} isn't installed") == bool(missing)


@pytest.mark.parametrize("kind", ["stock", "drop-in"])
@pytest.mark.parametrize("count", [0, 2])
def test_torch_loaders_repeat_no_crop_and_follow_the_scripts_seeds(root, kind, count):
    import torch

    import feedline.torch

    make = torch.utils.data.DataLoader if kind == "stock" else feedline.torch.DataLoader
    dataset = ImageFolder(root, CROP)

    def two_epochs():
        torch.manual_seed(0)
        random.seed(0)
        dataset[0]  # The trainer draws before the workers are forked.
        loader = make(dataset, 2, num_workers=count)
        return torch.stack([images for _ in range(2) for images, _ in loader])

    assert distinct(first := two_epochs()) == 2 * COUNT
    assert first.equal(two_epochs())


def test_stock_torch_workers_get_generators_of_their_own():
    import torch

    feedline.rng().random()
    dataset = MappedDataset(range(4), lambda _: feedline.rng().random())
    assert len(set(torch.utils.data.DataLoader(dataset, None, num_workers=2))) == 4


def test_paddles_own_workers_repeat_no_crop(root):
    import paddle

    loader = paddle.io.DataLoader(ImageFolder(root, CROP), batch_size=2, num_workers=2)
    assert distinct([images.numpy() for _ in range(2) for images, _ in loader]) == 2 * COUNT
