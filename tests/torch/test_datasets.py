"""Hugging Face datasets and webdataset pipelines, from local data."""

import datasets
import pytest
import webdataset

from feedline.torch import DataLoader
from tests.torch.scripts import epochs
from tests.torch.test_differential import both

pytestmark = pytest.mark.filterwarnings("ignore:The stream")


def table(folder):
    return datasets.Dataset.from_dict({"n": range(40), "text": list("abcd") * 10})


def shards(folder):
    with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=10, verbose=0) as writer:
        for n in range(40):
            writer.write({"__key__": str(n), "cls": n})
    paths = sorted(map(str, folder.glob("*.tar")))
    return webdataset.WebDataset(paths, shardshuffle=False).decode().rename(n="cls", keep=False)


SOURCES = {
    "table": lambda folder: table(folder).with_format("torch"),
    "streaming": lambda folder: table(folder).to_iterable_dataset(4),
    "shuffled": lambda folder: table(folder).to_iterable_dataset(4).shuffle(0, buffer_size=8),
    "webdataset": shards,
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", SOURCES)
def test_the_batches_are_torchs(source, workers, tmp_path):
    def script(loader_class):
        loader = loader_class(dataset := SOURCES[source](tmp_path), 3, num_workers=workers)
        seen = epochs(loader, 1)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(1)
        return seen + epochs(loader, 1)

    theirs, ours = both(script)
    assert ours == theirs


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("source", SOURCES)
def test_every_sample_comes_once_across_a_checkpoint(source, workers, tmp_path):
    loader, resumed = (DataLoader(SOURCES[source](tmp_path), 3, num_workers=workers) for _ in "ab")
    batches = iter(loader)
    before = [next(batches) for _ in range(3)]
    resumed.load_state_dict(loader.state_dict())
    assert sorted(n for batch in [*before, *resumed] for n in batch["n"].tolist()) == [*range(40)]


@pytest.mark.parametrize("workers", [2, "auto"])
def test_set_epoch_reshuffles_a_stream_in_persistent_workers(workers, tmp_path):
    def second_epoch(**options):
        dataset = SOURCES["shuffled"](tmp_path)
        loader = DataLoader(dataset, 40, num_workers=workers, **options)
        first = [batch["n"].tolist() for batch in loader]
        dataset.set_epoch(1)
        second = [batch["n"].tolist() for batch in loader]
        assert second != first
        return second

    assert second_epoch(persistent_workers=True) == second_epoch()
