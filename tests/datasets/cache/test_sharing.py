"""Each sample is read once, whichever worker, epoch or loader asks for it."""

import gc
import os
import pickle
import tempfile

import numpy as np
import pytest

import feedline
from feedline import DataLoader
from feedline._system import libc, machine
from feedline.datasets import CachedDataset, MappedDataset
from feedline.datasets._cache import store
from tests.datasets.cache.counted import Counted, picture, read_all
from tests.datasets.storage.stores import run_with_store
from tests.support import Calls, Stream, epochs

pytestmark = pytest.mark.filterwarnings("error:.*CachedDataset")

ALL = list(range(24))


def jittered(sample):
    return sample[0] + np.float32(feedline.rng().random()), sample[1]


def test_any_workers_read_each_sample_once_and_give_the_same_batches(source, path, workers):
    cached = CachedDataset(source, path=path)
    batches = epochs(MappedDataset(cached, jittered), 4, True, **workers)
    assert source.reads() == ALL
    assert batches == epochs(MappedDataset(source, jittered), 4, True, num_workers=0)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_stock_torch_loaders_workers_share_it(source, method):
    from torch.utils.data import DataLoader

    cached = CachedDataset(source)
    loader = DataLoader(cached, 4, num_workers=2 if method == "fork" else 1)
    loader.multiprocessing_context = method
    assert [label for _, labels in loader for label in labels.tolist()] == ALL
    assert read_all(cached) == read_all(Calls(24, picture))
    assert source.reads() == ALL


class InBatches(Counted):
    def __getitems__(self, indices):
        self.calls.append(list(indices))
        return [self[index] for index in indices]


def test_a_batchs_missing_samples_are_read_in_one_call_and_once_each(tmp_path):
    source = InBatches(tmp_path / "log")
    source.calls, batches = [], [[1, 2, 1], [2, 3, 4], [4, 1]]
    loader = DataLoader(CachedDataset(source), batch_sampler=batches, num_workers=0)
    assert [labels.tolist() for _, labels in loader] == batches
    assert (source.calls, source.reads()) == ([[1, 2], [3, 4]], [1, 2, 3, 4])


def test_past_max_bytes_the_same_samples_stay_and_the_rest_are_read_again(tmp_path, path):
    source = Counted(tmp_path / "log", 60)
    cached = CachedDataset(source, max_bytes=20_000, path=path)
    epochs(cached, 4, True, count=1, num_workers=2)
    source.reads()
    assert read_all(cached) == read_all(Calls(60, picture))
    missing = source.reads()
    assert 60 - 20 <= len(missing) <= 60 - 16
    epochs(cached, 4, True, count=1, num_workers=0)
    assert source.reads() == missing
    assert 19_000 < cached._status().nbytes <= 20_000


def test_by_default_it_takes_half_of_the_free_memory_and_leaves_a_quarter(monkeypatch):
    free = 40_000
    monkeypatch.setattr(machine, "available_memory", lambda: free)
    monkeypatch.setattr(store, "_SECONDS_BETWEEN_CHECKS", 0)
    first, second = (CachedDataset(Calls(60, picture)) for _ in range(2))
    read_all(first)
    assert 19_000 < first._status().nbytes <= 20_100
    free = 10_500
    read_all(second)
    assert second._status().samples == 0
    assert second._status().not_kept == [(60, "too little memory is left")]


@pytest.mark.linux
def test_the_memory_is_freed_with_the_dataset(source, leftovers):
    cached = CachedDataset(source)
    epochs(cached, 4, num_workers=2)
    assert leftovers()
    del cached
    gc.collect()
    assert not leftovers()


def test_a_pickle_that_outlives_the_memory_fills_a_cache_of_its_own(source):
    read_all(cached := CachedDataset(source))
    saved = pickle.dumps(cached)
    del cached
    read_all(other := CachedDataset(Calls(24)))  # It may get the same descriptors.
    with pytest.warns(UserWarning, match="can't reach its shared memory"):
        restored = pickle.loads(saved)
    source.reads()
    assert read_all(restored) == read_all(restored) == read_all(Calls(24, picture))
    assert source.reads() == ALL
    assert other._status().misses == 24


def test_without_memory_files_a_temporary_file_is_shared_and_then_deleted(
    source, folder, monkeypatch
):
    def refuse(name):
        raise PermissionError

    folder.mkdir()
    monkeypatch.setattr(libc, "memory_file", refuse)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    for name in ("preadv", "pwrite"):  # Windows lacks these too.
        monkeypatch.delattr(os, name, raising=False)
    cached = CachedDataset(source)
    assert read_all(pickle.loads(pickle.dumps(cached))) == read_all(Calls(24, picture))
    assert read_all(cached) == read_all(Calls(24, picture))
    assert (source.reads(), len(os.listdir(folder))) == (ALL, 2)
    del cached
    assert not os.listdir(folder)


def test_a_checkpoint_fits_with_or_without_the_cache(source):
    saved, resumed = (DataLoader(d, 4, True, seed=3) for d in (source, CachedDataset(source)))
    next(batches := iter(saved))
    resumed.load_state_dict(saved.state_dict())
    assert [b[1].tolist() for b in resumed] == [b[1].tolist() for b in batches]


def test_a_sample_that_raises_is_named_and_is_tried_again(path):
    broken = {23}
    cached = CachedDataset(Calls(24, lambda index: index // (index not in broken)), path=path)
    with pytest.raises(ZeroDivisionError, match="sample 23"):
        epochs(cached, 4, num_workers=0)
    broken.clear()
    assert cached[23] == 23


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"dataset": Stream(3)}, TypeError, "dataset must"),
        ({"dataset": "train/"}, TypeError, "dataset must"),
        ({"max_bytes": "4GB"}, TypeError, "max_bytes"),
        ({"max_bytes": -1}, ValueError, "max_bytes"),
        ({"path": True}, TypeError, "path"),
        ({"path": ""}, ValueError, "path"),
        ({"path": "s3://bucket/cache"}, ValueError, "URL"),
        ({"path": __file__}, NotADirectoryError, "test_sharing.py"),
    ],
)
def test_bad_arguments_are_named(arguments, error, named):
    with pytest.raises(error, match=named):
        CachedDataset(**{"dataset": [1], **arguments})


@pytest.mark.linux
def test_tar_shards_in_object_storage():
    run_with_store("tests/datasets/cache/in_stores.py")
