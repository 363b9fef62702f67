"""Which samples come in which batch."""

import itertools
import threading
import time

import numpy as np
import pytest

from feedline import DataLoader, Stepper, get_worker_info
from tests.support import Calls, Stream, lists


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [0, 6, 7])
def test_batches_come_in_order(workers, length, drop_last):
    expected = [[0, 1, 2], [3, 4, 5], [6]][: length // 3 if drop_last else -(-length // 3)]
    loader = DataLoader(Calls(length), 3, drop_last=drop_last, **workers)
    assert lists(loader) == expected
    assert len(loader) == len(expected)
    assert lists(DataLoader(Stream(length), 3, drop_last=drop_last, **workers)) == expected


@pytest.mark.parametrize("kind", [Calls, Stream])
def test_without_a_batch_size_samples_come_as_they_are(workers, kind):
    dataset = kind(3, lambda i: {"id": i, "words": ["a"] * i})
    assert list(DataLoader(dataset, None, **workers)) == [dataset.function(i) for i in range(3)]
    assert list(DataLoader(kind(3), None, collate_fn=str, **workers)) == ["0", "1", "2"]


def test_any_iterable_of_keys_is_a_sampler(workers):
    table = {"a": 1, ("b", 2): 2, 3.5: 3}
    assert lists(DataLoader(table, 2, sampler=list(table), **workers)) == [[1, 2], [3]]
    by_lists = DataLoader(table, batch_sampler=[["a"], [3.5, "a"]], **workers)
    assert lists(by_lists) == [[1], [3, 1]]
    endless = DataLoader(table, 2, sampler=itertools.cycle(table), **workers)
    assert lists(itertools.islice(endless, 3)) == [[1, 2], [3, 1], [2, 3]]
    with pytest.raises(TypeError, match="no len"):
        len(endless)


def test_getitems_gets_a_whole_batch_of_python_integers(workers):
    class Batched(Calls):
        def __getitems__(self, indices):
            return [(len(indices), type(index) is int) for index in indices]

    sizes, plain = next(iter(DataLoader(Batched(9), 3, shuffle=True, **workers)))
    assert sizes.tolist() == [3, 3, 3]
    assert plain.all()


def test_index_lists_larger_than_a_socket_buffer_get_through(processes):
    batches = list(DataLoader(Calls(600_000), 100_000, **processes))
    np.testing.assert_array_equal(np.concatenate(batches), np.arange(600_000))


@pytest.mark.parametrize("persistent", [False, True])
def test_iterators_of_one_loader_are_separate_epochs(workers, persistent):
    options = {"shuffle": True, "seed": 1, "persistent_workers": persistent}
    reference = DataLoader(Calls(12), 2, num_workers=0, **options)
    loader = DataLoader(Calls(12), 2, **options, **workers)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [lists(first), lists(second), lists(loader)] == [lists(reference) for _ in range(3)]


def test_a_change_to_the_dataset_reaches_the_next_epoch(workers):
    dataset = Calls(2)
    loader = DataLoader(dataset, 4, **workers)
    assert lists(loader) == [[0, 1]]
    dataset.length, dataset.function = 3, float
    assert lists(loader) == [[0.0, 1.0, 2.0]]


def test_an_epoch_started_early_gives_way_to_set_epoch():
    options = {"shuffle": True, "seed": 1}
    reference = DataLoader(Calls(40), 4, num_workers=0, **options)
    orders = [lists(reference) for _ in range(6)]
    with DataLoader(Calls(40), 4, num_workers=2, persistent_workers=True, **options) as loader:
        for epoch in (0, 1, 5, 5, 2, 3):
            loader.set_epoch(epoch)
            assert lists(loader) == orders[epoch]
        next(iter(loader))
        assert lists(loader) == orders[5]


@pytest.mark.parametrize("kind", [Calls, Stream])
def test_set_epoch_reaches_the_dataset_in_persistent_workers(workers, kind):
    class Told(kind):
        def set_epoch(self, epoch):
            self.function = lambda _: epoch

    with DataLoader(Told(4), 2, persistent_workers=True, **workers) as loader:
        assert lists(loader) == [[0, 0]] * 2
        assert lists(loader) == [[1, 1]] * 2
        loader.set_epoch(9)
        assert lists(loader) == [[9, 9]] * 2


def test_workers_know_who_they_are_after_worker_init_fn(processes):
    def init(number):
        get_worker_info().dataset.function = lambda _: (number, *describe())

    def describe():
        return get_worker_info().id, get_worker_info().num_workers

    seen = set(DataLoader(Calls(20), None, worker_init_fn=init, **processes))
    assert seen <= {(0, 0, 2), (1, 1, 2)}
    assert seen
    assert list(DataLoader(Calls(1, lambda _: get_worker_info()), None, num_workers=0)) == [None]


def test_auto_keeps_an_unknown_dataset_out_of_the_trainer():
    touched = []
    assert len(list(DataLoader(Calls(5000, lambda i: touched.append(i) or i), 10))) == 500
    assert not touched


def test_auto_loads_inline_what_cannot_be_sent_and_says_why(monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    dataset = Calls(4)
    dataset.lock = threading.Lock()
    loader = DataLoader(dataset, 2)
    assert lists(loader) == [[0, 1], [2, 3]]
    assert "dataset.lock" in str(loader.report())


def test_progress_counts_the_batches(capsys):
    list(DataLoader(range(10), 2, progress=True))
    assert "5/5" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [Calls, Stream])
def test_a_stepper_runs_on_through_epochs(workers, kind):
    stepper = Stepper(DataLoader(kind(4), 2, drop_last=True, **workers))
    pulled = [(stepper.next_batch().tolist(), stepper.last_batch()) for _ in range(3)]
    assert pulled == [([0, 1], False), ([2, 3], True), ([0, 1], False)]
    stepper.set_epoch(0)
    assert stepper.next_batch().tolist() == [0, 1]


def test_a_stepper_leaves_the_checkpoint_at_the_batch_it_returned():
    loader, resumed = (DataLoader(Calls(6), 2, num_workers=1) for _ in range(2))
    stepper = Stepper(loader)
    stepper.next_batch()
    assert (stepper.last_batch(), stepper.steps_per_epoch) == (False, 3)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == [[2, 3], [4, 5]]
    with pytest.raises(ValueError, match="no batches"):
        Stepper(DataLoader([])).next_batch()


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.0},
        {"batch_size": True},
        {"shuffle": "yes"},
        {"sampler": 3},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"collate_fn": "stack"},
        {"drop_last": True, "batch_size": None},
        {"num_workers": -1},
        {"num_workers": "many"},
        {"num_workers": 10**6},
        {"worker_mode": "fiber"},
        {"prefetch_factor": 0},
        {"max_workers": 1, "num_workers": 2},
        {"memory_limit": "lots"},
        {"lanes": 2},
        {"shuffle_buffer": 5, "shuffle": True},
        {"steps_per_epoch": 0},
        {"worker_init_fn": 1},
        {"timeout": -1},
        {"timeout": float("nan")},
        {"timeout": 1, "num_workers": 0},
        {"seed": "1"},
        {"framework": "tensorflow"},
        {"shard": (2, 2)},
        {"on_error": "ignore"},
        {"dataset": 5},
        {"dataset": "images/"},
        {"sampler": [0], "dataset": Stream(1)},
    ],
    ids=" ".join,
)
def test_a_wrong_argument_is_named_by_the_constructor(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DataLoader(**{"dataset": [1, 2], **options})


def test_each_batch_may_be_asked_for_by_a_new_thread():
    batches, got = iter(DataLoader(Calls(6), 2, num_workers=0)), []
    for _ in range(3):
        thread = threading.Thread(target=lambda: got.append(next(batches)))
        thread.start()
        thread.join()
        time.sleep(0.05)  # for the system's thread to be gone too
    assert lists(got) == [[0, 1], [2, 3], [4, 5]]
