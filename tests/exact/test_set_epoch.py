"""The loader calls `set_epoch` as a plain loop would, and never undoes what it did."""

import json
from pathlib import Path

import pytest
import torch

import feedline
import feedline.paddle
import feedline.torch
from feedline import DataLoader, Stepper
from feedline.datasets import MixedDataset, Subset
from tests.exact.datasets import LOADERS, Files, Pairs, Told, wrapped
from tests.support import lists

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*replayed", "ignore:.*fork")


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_frozen_checkpoints_resume_the_same_order(version):
    frozen = json.loads((Path(__file__).parent / f"checkpoints_v{version}.json").read_text())
    for name, saved in frozen.items():
        for moment, done in (("between", 0), ("within", 1)):
            if (version, name, moment) == (1, "twins", "between"):
                continue  # An epoch that hasn't begun keeps twin generators in step.
            with LOADERS[name]() as loader:
                loader.load_state_dict(saved[moment])
                loader.load_state_dict(loader.state_dict())
                assert lists(loader) == saved["epoch"][done:], (name, moment)


def test_a_migrated_checkpoint_gains_the_fingerprints_of_wrapped_datasets():
    old = json.loads((Path(__file__).parent / "checkpoints_v1.json").read_text())["wrapped"]
    (loader := wrapped()).load_state_dict(old["within"])
    with pytest.raises(ValueError, match=r"datasets\[0\].mixture_weights was"):
        wrapped(weights=(2, 1)).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("make", [Pairs, Files])
def test_epochs_out_of_order_resume_again_and_again(make):
    def build(state=None):
        loader = DataLoader(make(), 3, seed=1, num_workers=1, persistent_workers=True)
        if state:
            loader.load_state_dict(state)
        return loader

    loader = build()
    for epoch in (4, 4, 1, 2):
        loader.set_epoch(epoch)
        batches = iter(loader)
        next(batches)
        del batches
    batches = iter(loader)
    next(batches)
    resumed = build(build(loader.state_dict()).state_dict())
    resumed.set_epoch(3)
    assert [lists(resumed), lists(resumed)] == [lists(batches), lists(loader)]


def test_a_checkpoint_does_not_grow_with_the_epochs():
    loader = DataLoader(Pairs(), 12, seed=1, num_workers=0)
    for _ in range(50):
        list(loader)
    assert json.loads(loader.state_dict()["position"])["set_epoch_calls"] == [[1, 0, 50]]


def test_going_back_in_the_same_dataset_warns():
    loader = DataLoader(Pairs(), 3, num_workers=0)
    next(iter(loader))
    state = loader.state_dict()
    list(loader)
    with pytest.warns(UserWarning, match="new loader with a new dataset"):
        loader.load_state_dict(state)


def test_what_the_loop_changes_in_a_stream_is_kept_and_seen(workers):
    class Weights:
        def __iter__(self):
            return iter([self.weights[0]] * 2)

    dataset = Weights()
    dataset.weights = [9, 1]
    stepper = Stepper(DataLoader(dataset, None, **workers))
    stepper.next_batch(), stepper.next_batch()
    dataset.weights.reverse()
    assert (stepper.next_batch(), dataset.weights) == (1, [1, 9])


def test_validation_in_mid_epoch_leaves_training_in_its_own_epoch(workers):
    dataset = Told()
    train = DataLoader(Subset(dataset, range(36)), 2, **workers)
    validation = DataLoader(Subset(dataset, range(36, 40)), 4, num_workers=0)
    train.set_epoch(5)
    seen = [(batch[0], lists(validation)[0][0]) for batch in train]
    assert seen == [(5, step) for step in range(18)]


def test_validation_before_resuming_leaves_training_in_its_own_epoch():
    def build():
        dataset = Told()
        return [DataLoader(Subset(dataset, range(4)), 2, num_workers=0) for _ in range(2)]

    (first, _), (train, validation) = build(), build()
    first.set_epoch(5)
    next(iter(first))
    train.load_state_dict(first.state_dict())
    list(validation)
    assert lists(train) == [[5, 5]]


def test_a_look_at_the_next_epoch_leaves_this_one_whole(workers):
    loader = DataLoader(Pairs(), 1, **workers)
    batches = iter(loader)
    seen = next(batches).tolist()
    next(iter(loader))
    assert sorted(seen + [batch[0] for batch in batches]) == list(range(12))


def mixture():
    return MixedDataset([range(100), range(100, 110)], [1, 1], length=8)


def plain(epoch):
    (dataset := mixture()).set_epoch(epoch)
    return [dataset[index] for index in range(8)]


def whole(loader):
    return [int(value) for batch in loader for value in batch]


DROP_INS = pytest.mark.parametrize("kind", [feedline.torch.DataLoader, feedline.paddle.DataLoader])


@DROP_INS
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_mixture_moves_on_in_torch_and_paddle_unless_it_is_told_its_epoch(kind, options):
    loader = kind(dataset := mixture(), batch_size=4, **options)
    seen = [whole(loader), whole(loader)]
    for _ in range(2):
        dataset.set_epoch(7)
        seen.append(whole(loader))
    assert [*seen, whole(loader)] == list(map(plain, [0, 1, 7, 7, 8]))
    next(iter(loader))
    resumed = kind(mixture(), batch_size=4, **options)
    resumed.load_state_dict(loader.state_dict())
    assert [whole(resumed), whole(resumed)] == [plain(9)[4:], plain(10)]


@pytest.mark.parametrize("kind", [DataLoader, feedline.torch.DataLoader])
def test_a_mixture_moves_on_inside_torchs_wrappers(kind):
    loader = kind(torch.utils.data.Subset(mixture(), range(8)), 4)
    assert [whole(loader), whole(loader)] == [plain(0), plain(1)]


def test_a_mixture_that_is_never_told_its_epoch_is_named():
    class Wrapper:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return self.inner[index]

    dataset = Wrapper()
    dataset.inner = mixture()
    list(loader := DataLoader(dataset, 4, num_workers=0))
    with pytest.warns(UserWarning, match=r"dataset\.inner is a MixedDataset"):
        list(loader)


@DROP_INS
def test_torch_and_paddle_leave_the_users_set_epoch_alone(kind):
    dataset = Told()
    dataset.set_epoch(3)
    assert whole(kind(Subset(dataset, [0]))) == [3]


def test_a_mixture_under_torch_leaves_its_parts_epochs_alone_and_outlives_the_loader():
    (part := Told()).set_epoch(10)
    dataset = MixedDataset([part, range(100)], [1, 1], length=2)
    first, second = (whole(feedline.torch.DataLoader(dataset)) for _ in range(2))
    assert first[0] == second[0] == 10
    assert first[1] != second[1]


@pytest.mark.linux
def test_persistent_workers_do_not_shuffle_shared_memory_again():
    class Shared(Told):
        def set_epoch(self, epoch):
            self.order.copy_(self.order.roll(1))

        def __getitem__(self, index):
            return self.order[index]

    dataset = Shared()
    dataset.order = torch.arange(40).share_memory_()
    with DataLoader(dataset, 4, num_workers=2, persistent_workers=True) as loader:
        assert [whole(loader)[0] for _ in range(3)] == [39, 38, 37]
