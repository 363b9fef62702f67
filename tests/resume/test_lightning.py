"""Lightning ends epochs by counts of its own, which its options and a change of shape disturb."""

import functools
import random

import pytest
import torch
from torch.utils import data

import feedline
from feedline.torch import DataLoader
from tests.resume.checks import check_every_step
from tests.resume.trainers import under_lightning

pytestmark = pytest.mark.filterwarnings("ignore:.*replayed", "ignore:::lightning", "error:.*afresh")

KEYS = range(12)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(KEYS, len(KEYS)))


class SizedStream(Stream):
    def __len__(self):
        return len(KEYS)


def native(dataset, size, **options):
    return feedline.DataLoader(dataset, size, seed=0, num_workers=0, framework="torch", **options)


LOADERS = {
    "native": lambda size: native(KEYS, size, shuffle=True),
    "list": lambda size: native(KEYS, size, sampler=list(KEYS)),
    "stream": lambda size: native(Stream(), size),
    "sized stream": lambda size: native(SizedStream(), size),
    "generator": lambda size: DataLoader(
        KEYS, size, True, generator=torch.Generator().manual_seed(1)
    ),
    "global generator": lambda size: DataLoader(KEYS, size, True),
    "distributed": lambda size: DataLoader(KEYS, size, sampler=data.DistributedSampler(KEYS, 1, 0)),
    "torch's stream": lambda size: DataLoader(Stream(), size),
}


def seeded(name, size=4):
    def build():
        torch.manual_seed(0)
        random.seed(0)
        return LOADERS[name](size)

    return build


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("native", {"val_check_interval": 1}),
        ("native", {"val_check_interval": 1, "max_steps": 9}),
        ("native", {"max_steps": 9}),
        ("native", {"reload_dataloaders_every_n_epochs": 1}),
        ("stream", {"val_check_interval": 1}),
        ("stream", {"reload_dataloaders_every_n_epochs": 1}),
        ("generator", {"val_check_interval": 1}),
        ("generator", {"max_steps": 9}),
        ("global generator", {}),
        ("distributed", {"max_steps": 9}),
        ("torch's stream", {}),
    ],
    ids=str,
)
def test_a_run_resumes_from_every_checkpoint_whatever_ends_its_epochs(name, options, tmp_path):
    check_every_step(functools.partial(under_lightning, **options), seeded(name), tmp_path)


@pytest.mark.parametrize("name", ["native", "distributed"])
def test_a_run_that_max_steps_ended_within_an_epoch_goes_on_from_there(name, tmp_path):
    _, checkpoints = under_lightning(seeded(name), tmp_path, None, max_steps=2)
    path = next(path for _, path in checkpoints if path.name.startswith("epoch"))
    rest, _ = under_lightning(seeded(name), tmp_path, path, max_steps=9)
    assert rest == under_lightning(seeded(name), tmp_path / "whole", None)[0][2:]


def test_max_time_ends_the_epoch_only_for_the_checkpoint_at_the_epochs_end(tmp_path, monkeypatch):
    from lightning.pytorch.callbacks import Timer

    def build():
        return native(KEYS, 4, shuffle=True, collate_fn=count_a_second)

    def count_a_second(samples):
        seconds.append(1)
        return torch.tensor(samples)

    seconds = []
    monkeypatch.setattr(Timer, "time_elapsed", lambda *_: len(seconds))
    seen, checkpoints = under_lightning(build, tmp_path, None, max_time={"seconds": 2})
    at_end, at_step = (path for steps, path in checkpoints if steps == len(seen) == 2)
    whole, _ = under_lightning(build, tmp_path / "whole", None)
    assert under_lightning(build, tmp_path, at_step)[0] == whole[2:]
    assert under_lightning(build, tmp_path, at_end)[0] == whole[3:]
    assert under_lightning(build, tmp_path, at_end, max_steps=9)[0] == whole[2:]


@pytest.mark.parametrize("name", ["native", "list", "sized stream", "global generator"])
def test_another_batch_size_gives_the_same_samples(name, tmp_path):
    whole, checkpoints = under_lightning(seeded(name, 3), tmp_path, None)
    for steps, size in [(2, 2), (2, 5), (4, 2)]:  # The fourth step is the epoch's last.
        rest, _ = under_lightning(seeded(name, size), tmp_path, dict(checkpoints)[steps])
        assert [key for batch in rest for key in batch] == [
            key for batch in whole[steps:] for key in batch
        ]
