"""A cache of tar shards that are behind a server. `test_sharing.py` runs this on loopback."""

import pytest

from feedline.datasets import CachedDataset, TarDataset
from tests.datasets.tar.shards import numbered, write, write_numbered
from tests.support import epochs

pytestmark = pytest.mark.filterwarnings("error:CachedDataset")


def label(sample):
    return sample["cls"]


def test_a_second_epoch_makes_no_request_and_a_replaced_shard_is_noticed(store, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    write_numbered(shards, [40, 40])
    store.put_folder(shards)

    def remote():
        return TarDataset(store.url(), transform=label, storage_options=store.options())

    expected = epochs(remote(), 16, True, count=1, num_workers=0)
    cached = CachedDataset(remote(), path=tmp_path / "cache")
    assert epochs(cached, 16, True, count=1, num_workers=2) == expected
    assert store.proxy.requests
    store.proxy.reset()
    assert epochs(cached, 16, True, count=1, num_workers=2) == expected
    assert not store.proxy.requests

    assert CachedDataset(remote(), path=tmp_path / "cache")._status().samples == 80
    write(min(shards.iterdir()), numbered(range(40)) | {"000005.cls": b"9"})
    store.put_folder(shards)
    with pytest.raises(ValueError, match="size or date of a file"):
        CachedDataset(remote(), path=tmp_path / "cache")
