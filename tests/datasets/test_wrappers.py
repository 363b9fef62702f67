"""Any nesting of the wrappers keeps what the loader knows about the dataset inside."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import DataLoader, IterableDataset
from feedline.datasets import (
    CachedDataset,
    ConcatDataset,
    MappedDataset,
    MixedDataset,
    Subset,
    TableDataset,
    TarDataset,
)
from tests.datasets.tables.files import Runs
from tests.datasets.tar.shards import numbered, write, write_numbered

pytestmark = pytest.mark.filterwarnings("ignore:.*(replayed|has a set_epoch)")


def unchanged(sample):
    return sample


# Each of these gives every sample of the dataset once in an epoch.
WRAPPERS = {
    "subset": lambda dataset: Subset(dataset, range(len(dataset))),
    "concat": lambda dataset: ConcatDataset([dataset]),
    "cached": CachedDataset,
    "mixed": lambda dataset: MixedDataset([dataset], [1]),
    "mapped": lambda dataset: MappedDataset(dataset, unchanged),
    "batched": lambda dataset: MappedDataset(dataset, unchanged, batched=True),
}
FOR_STREAMS = ["mixed", "mapped", "batched"]


def nested(dataset, names):
    for name in names:
        dataset = WRAPPERS[name](dataset)
    return dataset


class Told:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"id": index, "epoch": self.epoch}


class ToldStream(IterableDataset):
    set_epoch = Told.set_epoch

    def __iter__(self):
        return ({"id": index, "epoch": self.epoch} for index in range(24))


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """For each kind, a function that makes a dataset of the ids 0 to 23, or of other data."""
    ours, other = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("other")
    write_numbered(ours, [8, 8, 8])
    write(other / "s.tar", numbered(range(1, 25)))

    def tar(is_other=False):
        folder = other if is_other else ours
        return TarDataset(folder, transform=lambda s: {"id": s["cls"]}, shuffle_window=4)

    def table(is_other=False, **options):
        return TableDataset(Runs([6, 18] if is_other else [12, 12]), **options)

    return {"indexed": Told, "stream": ToldStream, "tar": tar, "table": table}


@st.composite
def nestings(draw):
    kind = draw(st.sampled_from(["indexed", "stream", "tar", "table"]))
    names = FOR_STREAMS if kind in ("stream", "table") else list(WRAPPERS)
    return kind, draw(st.lists(st.sampled_from(names), min_size=1, max_size=4))


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(nestings())
def test_any_nesting_keeps_epochs_order_ranks_and_fingerprints(datasets, nesting):
    kind, names = nesting

    def loader(names, rank=0, **made):
        if kind == "table" and names[:1] == ["mixed"]:  # It would mix whole row groups.
            made["batch_format"] = "row"
        dataset = nested(datasets[kind](**made), names)
        return DataLoader(dataset, 4, True, seed=5, shard=(rank, 2), num_workers=0)

    def second_epoch(names, rank):
        (each := loader(names, rank)).set_epoch(1)
        batches = list(each)
        assert all((np.asarray(batch.get("epoch", 1)) == 1).all() for batch in batches)
        return [int(number) for batch in batches for number in batch["id"]]

    shares = [second_epoch(names, rank) for rank in (0, 1)]
    assert sorted(shares[0] + shares[1]) == list(range(24))
    if "mixed" not in names:  # A mixture has an order of its own.
        assert shares == [second_epoch([], rank) for rank in (0, 1)]

    saved, resumed = loader(names), loader(names)
    next(batches := iter(saved))
    resumed.load_state_dict(state := saved.state_dict())
    assert [b["id"].tolist() for b in resumed] == [b["id"].tolist() for b in batches]
    if kind in ("tar", "table"):
        with pytest.raises(ValueError, match="other data"):
            loader(names, is_other=True).load_state_dict(state)


class NotForkSafe(Runs):
    fork_safe = False
    importer = os.getpid()  # A fresh interpreter imports this module again.

    def head(self, split, columns, rows):
        assert self.importer == os.getpid(), "the table is being read in a fork"
        return super().head(split, columns, rows)


@pytest.mark.parametrize("names", [["batched", "mapped"], ["mapped", "mixed", "mixed", "batched"]])
def test_a_table_that_is_not_fork_safe_is_never_read_in_a_fork(names):
    dataset = nested(TableDataset(NotForkSafe([3, 3])), names)
    (batch,) = DataLoader(dataset, 6, num_workers=1, worker_mode="process")
    assert sorted(batch["id"].tolist()) == list(range(6))
