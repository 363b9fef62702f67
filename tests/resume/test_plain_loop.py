import itertools
import json
import random
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import DataLoader, PadCollate, datasets, samplers
from tests.resume.checks import (
    check_resume,
    check_resume_on_other_worlds,
    plain,
    play,
    rows,
    saved,
)
from tests.samplers import guests

N = 11
KEYS = range(N)


def augment(sample):
    return sample, random.random(), np.random.normal(), feedline.rng().random()


class Augmented:
    def __init__(self, length=N):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return augment(index)


class Stream:
    """Shuffles itself, divides itself over lanes and augments, but keeps no state."""

    def __iter__(self):
        info = feedline.get_worker_info()
        keys = list(KEYS[info.id :: info.num_workers] if info else KEYS)
        random.shuffle(keys)
        return map(augment, keys)


class StatefulStream:
    at = 0

    def __iter__(self):
        info = feedline.get_worker_info()
        for key in (KEYS[info.id :: info.num_workers] if info else KEYS)[self.at :]:
            self.at += 1
            yield augment(key)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def torchs_sampler():
    import torch

    return torch.utils.data.RandomSampler(KEYS, generator=torch.Generator().manual_seed(0))


def paddles_sampler():
    import paddle

    return paddle.io.DistributedBatchSampler(KEYS, 2, 2, 1, shuffle=True)


def hugging_faces_stream():
    import datasets

    return datasets.Dataset.from_dict({"key": KEYS}).to_iterable_dataset(num_shards=2)


def single(make):
    return lambda: {"batch_size": 3, "sampler": make()}


def batched(make):
    return lambda: {"batch_sampler": make()}


ORDERS = {
    "in order": lambda: {"batch_size": 3},
    "shuffled": lambda: {"batch_size": 3, "shuffle": True},
    "sequential": single(lambda: samplers.SequentialSampler(KEYS)),
    "random": single(lambda: samplers.RandomSampler(KEYS, num_samples=14)),
    "replacement": single(lambda: samplers.RandomSampler(KEYS, True)),
    "subset": single(lambda: samplers.SubsetRandomSampler(KEYS[4:], seed=3)),
    "weighted": single(lambda: samplers.WeightedRandomSampler(KEYS)),
    "weighted once": single(lambda: samplers.WeightedRandomSampler(KEYS, 7, False)),
    "batch": batched(lambda: samplers.BatchSampler(samplers.RandomSampler(KEYS), 3)),
    "distributed": batched(lambda: samplers.DistributedBatchSampler(KEYS, 3, shuffle=True)),
    "bucket": batched(lambda: samplers.BucketBatchSampler(KEYS, max_tokens=24)),
}
OTHERS = {
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "drop_last": lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "steps_per_epoch": lambda: {"batch_size": 4, "shuffle": True, "steps_per_epoch": 4},
    "resetting": single(lambda: guests.Resetting(N)),
    "skipping": single(lambda: guests.Skipping(N)),
    "stateful iterator": single(lambda: guests.StatefulIterator(N)),
}
REPLAYED = {
    "global generator": single(lambda: guests.Shuffling(N)),
    "torch": single(torchs_sampler),
    "list of batches": batched(lambda: [[3, 1], [4], [1, 5, 9]]),
    "restarted": lambda: {"batch_size": 4, "sampler": guests.Shuffling(6), "steps_per_epoch": 3},
    "one-shot": lambda: {"batch_size": 2, "sampler": itertools.count(), "steps_per_epoch": 3},
}
SAMPLING = {**ORDERS, **OTHERS, **REPLAYED}


@pytest.mark.parametrize("shard", [None, (1, 2)], ids=["alone", "sharded"])
@pytest.mark.parametrize("name", SAMPLING)
def test_every_sampler_resumes_exactly(name, shard):
    check_resume(
        lambda **workers: DataLoader(Augmented(), shard=shard, **SAMPLING[name](), **workers),
        replayed=name in REPLAYED,
    )


def test_paddles_distributed_sampler_resumes_exactly():
    check_resume(
        lambda **workers: DataLoader(Augmented(), batch_sampler=paddles_sampler(), **workers),
        replayed=True,
    )


@pytest.mark.parametrize("shard", [None, (1, 2)], ids=["alone", "sharded"])
def test_endless_batches_resume_exactly(shard):
    def build(**workers):
        sampler = samplers.InfiniteBatchSampler(KEYS, 4)
        return DataLoader(Augmented(), batch_sampler=sampler, shard=shard, **workers)

    check_resume(build, endless=True)


DATASETS = {
    "array": lambda: datasets.ArrayDataset(x=np.eye(N), y=np.arange(N)),
    "subset": lambda: datasets.Subset(Augmented(), KEYS[::-2]),
    "concat": lambda: datasets.ConcatDataset([Augmented(3), Augmented(7)]),
    "mixed": lambda: datasets.MixedDataset([Augmented(2), Augmented(30)], [1, 2], length=N),
    "shared list": lambda: datasets.SharedList(map(str, KEYS)),
}


@pytest.mark.parametrize("name", DATASETS)
def test_every_dataset_resumes_exactly(name):
    check_resume(lambda **workers: DataLoader(DATASETS[name](), 4, True, **workers))


def test_an_image_folder_resumes_exactly(tmp_path):
    for key in range(7):
        (tmp_path / str(key % 2)).mkdir(exist_ok=True)
        Image.new("L", (2, 2), key).save(tmp_path / str(key % 2) / f"{key}.png")

    def build(**workers):
        folder = datasets.ImageFolder(tmp_path, lambda image: augment(np.asarray(image)))
        return DataLoader(folder, 2, True, **workers)

    check_resume(build)


def test_padded_buckets_resume_exactly():
    def build(**workers):
        sampler = samplers.BucketBatchSampler(KEYS, 3)
        texts = [[key] * key for key in KEYS]
        return DataLoader(texts, batch_sampler=sampler, collate_fn=PadCollate(), **workers)

    check_resume(build)


STREAMS = {
    "plain": (Stream, True),
    "stateful": (StatefulStream, False),
    "mixed": (lambda: datasets.MixedDataset([Stream(), Augmented(3)], [2, 1], length=N), True),
    "mixed stateful": (
        lambda: datasets.MixedDataset([StatefulStream(), Augmented(3)], [3, 1]),
        False,
    ),
    "hugging face": (hugging_faces_stream, False),
}
SHAPES = {
    "default": {},
    "lanes": {"lanes": 2},
    "sharded": {"shard": (1, 2)},
    "shuffled": {"shuffle": True, "shuffle_buffer": 4},
    "steps_per_epoch": {"steps_per_epoch": 5},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", STREAMS)
def test_every_stream_resumes_exactly(name, shape):
    make, replayed = STREAMS[name]
    check_resume(
        lambda **workers: DataLoader(make(), 4, **SHAPES[shape], **workers),
        replayed=replayed or shape == "shuffled",
    )


@pytest.mark.parametrize("name", ORDERS)
def test_our_orders_resume_on_any_world_size(name):
    check_resume_on_other_worlds(lambda **rank: DataLoader(KEYS, **ORDERS[name](), **rank))


def test_endless_batches_resume_on_any_world_size():
    def job(world):
        return [
            DataLoader(KEYS, batch_sampler=samplers.InfiniteBatchSampler(KEYS, 2), shard=(r, world))
            for r in range(world)
        ]

    state, resumed = checkpoint(job(2)[0], 3), job(3)
    for loader in resumed:
        loader.load_state_dict(state)
    assert rows(resumed, 4) == rows(job(2), 9)[12:]


def checkpoint(loader, steps=1):
    with loader:
        batches = iter(loader)
        for _ in range(steps):
            next(batches)
        return saved(loader)


def mixture(weights, part=KEYS):
    return {"dataset": datasets.MixedDataset([part, part], weights)}


def weighted(weights):
    return {"sampler": samplers.WeightedRandomSampler(weights)}


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"dataset": range(12)}, "dataset_length was 11 and is now 12"),
        ({}, {"shuffle": True}, "order"),
        ({}, {"drop_last": True}, "drop_last"),
        ({"seed": 1}, {"seed": 2}, "seed"),
        (weighted([1, 2]), weighted([2, 1]), "weights"),
        (mixture([1, 2]), mixture([2, 1]), "mixture_weights"),
        (mixture([1, 2], Stream()), mixture([2, 1], Stream()), "mixture_weights"),
        ({"dataset": Stream()}, {"dataset": Stream(), "lanes": 2}, "lanes"),
    ],
)
def test_a_checkpoint_of_another_order_is_refused_by_name(before, after, named):
    state = checkpoint(DataLoader(**{"dataset": KEYS, **before}))
    with pytest.raises(ValueError, match=named):
        DataLoader(**{"dataset": KEYS, **after}).load_state_dict(state)


def test_resuming_at_one_billion_loads_nothing_that_it_skips():
    # One step of a job with ten million ranks passes a billion samples.
    state = checkpoint(DataLoader(range(2 * 10**9), 100, shard=(0, 10**7)))
    dataset = Augmented(2 * 10**9)
    loader = DataLoader(dataset, 100, num_workers=0)
    loader.load_state_dict(state)
    assert next(iter(loader))[0][0] == min(dataset.read) == 10**9


def test_a_new_process_goes_on_from_the_json():
    loader = DataLoader(Augmented(), 3, True, num_workers=1)
    whole = play(DataLoader(Augmented(), 3, True, num_workers=0, seed=loader.seed))
    script = """
import json, sys
from tests.resume.test_plain_loop import Augmented, DataLoader, play
loader = DataLoader(Augmented(), 3, True, num_workers=2)
loader.load_state_dict(json.load(sys.stdin))
print(json.dumps(play(loader)))
"""
    state = json.dumps(checkpoint(loader, 2))
    output = subprocess.check_output([sys.executable, "-c", script], input=state, text=True)
    assert output.strip() == json.dumps(whole[2:])


def test_set_epoch_after_loading_keeps_the_place():
    def build():
        sampler = samplers.DistributedBatchSampler(KEYS, 2, 2, 0, shuffle=True)
        return DataLoader(KEYS, batch_sampler=sampler, num_workers=0), sampler

    loader, sampler = build()
    sampler.set_epoch(4)
    state = checkpoint(loader)
    expected = list(sampler)[1:]
    for owner in range(2):
        pair = build()
        pair[0].load_state_dict(state)
        pair[owner].set_epoch(4)
        assert plain(list(pair[0])) == expected
