"""Each loader, under each trainer and with each kind of dataset, resumes from every step."""

import random

import paddle
import pytest
import torch
from torch.utils import data

import feedline
import feedline.paddle
import feedline.torch
from feedline.datasets import MappedDataset, MixedDataset, TableDataset, TarDataset
from tests.datasets.tables.files import Runs
from tests.datasets.tar.shards import write_numbered
from tests.resume import trainers
from tests.resume.checks import check_every_step
from tests.support import Calls

pytestmark = pytest.mark.filterwarnings("ignore:.*replayed", "ignore:::lightning", "error:.*afresh")


def row(index):
    return {"id": int(index), "draw": random.randrange(1000)}


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(row, random.sample(range(10), 10))


class StatefulStream(Stream):
    at = 0

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield row(self.at)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    shards = write_numbered(tmp_path_factory.mktemp("tar"), [4, 6], size=8)
    return {
        "indexed": lambda: Calls(10, row),
        "mixture": lambda: MixedDataset([Calls(3, row), Calls(20, row)], [1, 2], length=10),
        "tar": lambda: MappedDataset(TarDataset(shards), lambda sample: row(sample["cls"])),
        "table": lambda: MappedDataset(TableDataset(Runs([3, 7])), lambda each: row(each["id"])),
        "stream": Stream,
        "stateful stream": StatefulStream,
    }


KINDS = ["indexed", "mixture", "tar", "table", "stream", "stateful stream"]


def builder(loader, make, kind):
    shuffle = "stream" not in kind
    seeded = {"batch_size": 4, "shuffle": shuffle, "seed": 1, "num_workers": 0}
    if loader == "native":
        return lambda: feedline.DataLoader(make(), framework="torch", **seeded)
    if loader == "paddle":
        return lambda: feedline.paddle.DataLoader(make(), **seeded)
    if loader == "torch":
        return lambda: feedline.torch.DataLoader(make(), **seeded)

    def under_torchs_rules():
        generator = None if kind == "table" else torch.Generator().manual_seed(1)
        seed = 1 if kind == "table" else None
        return feedline.torch.DataLoader(
            make(), 4, shuffle, num_workers="auto", max_workers=0, generator=generator, seed=seed
        )

    return under_torchs_rules


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loader", ["native", "torch", "torch's rules", "paddle"])
def test_a_plain_loop_resumes(loader, kind, datasets, tmp_path):
    check_every_step(trainers.plain_loop, builder(loader, datasets[kind], kind), tmp_path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loader", ["native", "torch", "torch's rules"])
def test_lightning_resumes(loader, kind, datasets, tmp_path):
    check_every_step(trainers.under_lightning, builder(loader, datasets[kind], kind), tmp_path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loader", ["torch", "torch's rules"])
def test_accelerate_resumes_from_save_state(loader, kind, datasets, tmp_path):
    check_every_step(trainers.under_accelerate, builder(loader, datasets[kind], kind), tmp_path)


@pytest.mark.parametrize("kind", ["indexed", "mixture", "tar", "table"])
def test_hugging_faces_trainer_resumes_with_the_same_augmentation(kind, datasets, tmp_path):
    check_every_step(trainers.under_hugging_face, datasets[kind], tmp_path)


DISTRIBUTED = {
    "torch": lambda keys, *job: {"sampler": data.DistributedSampler(keys, *job), "batch_size": 2},
    "ours": lambda keys, *job: {
        "batch_sampler": feedline.samplers.DistributedBatchSampler(keys, 2, *job, shuffle=True)
    },
    "paddle": lambda keys, *job: {
        "batch_sampler": paddle.io.DistributedBatchSampler(keys, 2, *job, shuffle=True)
    },
}


@pytest.mark.parametrize("sampler", DISTRIBUTED)
def test_the_first_ranks_checkpoint_resumes_every_rank(sampler, tmp_path):
    cls, keys = (feedline.paddle if sampler == "paddle" else feedline.torch).DataLoader, range(11)

    def run(rank, checkpoint):
        build = lambda: cls(list(keys), **DISTRIBUTED[sampler](keys, 2, rank))  # noqa: E731
        return trainers.plain_loop(build, tmp_path, checkpoint)

    (_, checkpoints), (whole, _) = run(0, None), run(1, None)
    for done, checkpoint in checkpoints:
        assert run(1, checkpoint)[0] == whole[done:]
