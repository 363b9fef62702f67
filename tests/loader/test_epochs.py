"""What one epoch leaves in a dataset must not decide the next."""

import random

import numpy as np
import pytest

from feedline import DataLoader, Stepper, get_worker_info
from feedline.datasets import MixedDataset, Subset
from feedline.samplers import RandomSampler
from tests.support import lists


class Reshuffled:
    def __init__(self, container=list):
        self.items = container(range(1000, 1012))
        self.rng = np.random.default_rng()

    def set_epoch(self, epoch):
        self.rng.shuffle(self.items)
        np.random.shuffle(self.items)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.items[index]


class ShufflingStream:
    def __init__(self):
        self.files = list(range(12))

    def set_epoch(self, epoch):
        self.files.reverse()

    def __iter__(self):
        random.shuffle(self.files)
        yield from self.files


def three_epochs(dataset, **options):
    with DataLoader(dataset, 2, seed=1, **options) as loader:
        return [lists(loader) for _ in range(3)]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("container", [list, np.array])
def test_a_set_epoch_that_shuffles_does_so_alike_in_every_worker(workers, persistent, container):
    expected = three_epochs(Reshuffled(container), num_workers=0)
    assert all(sorted(np.ravel(epoch)) == list(range(1000, 1012)) for epoch in expected)
    assert expected[0] != expected[1] != expected[2]
    assert three_epochs(Reshuffled(container), persistent_workers=persistent, **workers) == expected


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [{"num_workers": 0}, {"num_workers": 1}])
def test_a_stream_that_shuffles_in_place_is_the_same_for_any_worker(kind, persistent):
    expected = three_epochs(ShufflingStream(), num_workers=1)
    assert three_epochs(ShufflingStream(), persistent_workers=persistent, **kind) == expected


@pytest.mark.filterwarnings("ignore:The stream has no")
@pytest.mark.parametrize("make", [Reshuffled, ShufflingStream])
def test_shuffling_in_place_resumes_in_a_later_epoch(make):
    loader = DataLoader(make(), 2, num_workers=0)
    lists(loader), lists(loader)
    batches = iter(loader)
    next(batches)
    resumed = DataLoader(make(), 2, num_workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == lists(batches)


def test_items_added_to_a_stream_between_epochs_are_kept():
    loader = DataLoader(stream := ShufflingStream(), None, num_workers=0)
    list(loader)
    stream.files.append(12)
    assert sorted(loader) == list(range(13))


def test_two_live_iterators_each_see_their_own_epoch_inline():
    def make():
        mixture = MixedDataset([range(100), range(100, 200)], [1, 1], length=8)
        return DataLoader(mixture, 2, num_workers=0, collate_fn=list)

    one_by_one, together = make(), make()
    expected = list(zip(list(one_by_one), list(one_by_one), strict=True))
    assert list(zip(together, together, strict=True)) == expected


@pytest.mark.parametrize("taken", [2, None])
def test_a_dataset_that_grows_in_set_epoch_resumes(taken):
    class Curriculum:
        length = 2

        def set_epoch(self, epoch):
            self.length = 4 + 2 * epoch

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            return index

    loader, resumed = (DataLoader(Curriculum(), shuffle=True, num_workers=0) for _ in range(2))
    lists(loader)
    rest = loader
    if taken:
        rest = iter(loader)
        next(rest), next(rest)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == lists(rest) != []


def test_lanes_in_threads_each_have_their_own_dataset():
    class Positioned:
        def __iter__(self):
            self.at = get_worker_info().id
            while self.at < 8:
                yield self.at
                self.at += 2

    loader = DataLoader(Positioned(), None, lanes=2, num_workers=2, worker_mode="thread")
    assert list(loader) == list(range(8))


@pytest.mark.linux
def test_a_forked_generator_is_never_repeated():
    loader = DataLoader((i for i in range(3)), None, num_workers=1)
    assert list(loader) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="another pass would repeat it"):
        iter(loader)


def test_a_generator_is_never_silently_empty():
    loader = DataLoader((i for i in range(3)), None)
    assert list(loader) == [0, 1, 2]
    with pytest.raises(ValueError, match="Can't resume after the first epoch"):
        DataLoader((i for i in range(3)), None).load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="used up"):
        assert list(loader) == []


def test_an_iterator_that_resets_itself_can_have_lanes():
    class Resets:
        def __iter__(self):
            self.rest = iter(range(get_worker_info().id, 4, 2))
            return self

        def __next__(self):
            return next(self.rest)

    assert list(DataLoader(Resets(), None, lanes=2, num_workers=0)) == [0, 1, 2, 3]


def test_the_same_epoch_set_again_on_a_sampler_repeats_its_order():
    class Rotated:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(np.roll(range(3), self.epoch).tolist())

    loader = DataLoader(range(3), 3, sampler=(sampler := Rotated()))
    seen = []
    for epoch in (0, 0, 1, 1):
        sampler.set_epoch(epoch)
        seen += lists(loader)
    assert [*seen, *lists(loader)] == [[0, 1, 2], [0, 1, 2], [2, 0, 1], [2, 0, 1], [1, 2, 0]]


def test_processes_that_are_all_rank_zero_of_one_agree():
    first, second = (DataLoader(range(50), 50, shuffle=True, shard=(0, 1)) for _ in range(2))
    assert lists(first) == lists(second)


def test_a_checkpoint_of_another_subset_is_refused():
    state = DataLoader(Subset(range(9), [1, 2])).state_dict()
    with pytest.raises(ValueError, match="subset was"):
        DataLoader(Subset(range(9), [1, 3])).load_state_dict(state)


def test_a_stepper_follows_a_checkpoint_and_goes_on_after_close():
    loader = DataLoader(range(5), None)
    stepper = Stepper(loader)
    stepper.next_batch()
    state = loader.state_dict()
    assert [stepper.next_batch(), stepper.next_batch()] == [1, 2]
    loader.load_state_dict(state)
    assert stepper.next_batch() == 1
    loader.close()
    assert stepper.next_batch() == 2


class Curriculum(Subset):
    def set_epoch(self, epoch):
        self.indices = np.arange(4) + 4 * epoch


@pytest.mark.parametrize(("workers", "kind"), [(0, "auto"), (2, "thread"), (2, "process")])
def test_gathered_rows_follow_what_set_epoch_does_to_the_dataset(workers, kind):
    dataset = Curriculum(np.arange(12), range(4))
    options = {"num_workers": workers, "worker_mode": kind, "persistent_workers": True}
    with DataLoader(dataset, 4, **options) as loader:
        assert [lists(loader) for _ in range(3)] == np.arange(12).reshape(3, 1, 4).tolist()


def test_gathered_rows_follow_what_worker_init_fn_does_to_the_dataset():
    def shift(worker):
        get_worker_info().dataset.indices = np.arange(4, 8)

    loader = DataLoader(Subset(np.arange(8), range(4)), 4, num_workers=1, worker_init_fn=shift)
    assert lists(loader) == [[4, 5, 6, 7]]


def test_a_resumed_loop_knows_its_epoch_and_is_warned_if_it_starts_over():
    loader, resumed = (DataLoader(range(6), 2, num_workers=0) for _ in range(2))
    list(loader)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.epoch, len(list(resumed)), resumed.epoch) == (1, 2, 2)
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="which is in epoch 1"):
        resumed.set_epoch(0)
    with pytest.raises(ValueError, match="Pass just what"):
        resumed.load_state_dict({"model": {}, "epoch": 1, "loader": loader.state_dict()})


def test_the_next_epoch_is_the_one_set_on_the_sampler():
    loader = DataLoader(range(6), 2, sampler=(sampler := RandomSampler(range(6))))
    sampler.set_epoch(5)
    assert (loader.epoch, len(list(loader)), loader.epoch) == (5, 3, 6)
