"""A generator that the dataset holds is seeded for each batch, or is named in a warning."""

import collections
import functools
import random
import types

import numpy as np
import pytest

from feedline import DataLoader
from tests.support import Calls, lists

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*fork")


def rng():
    return np.random.default_rng(0)


class Holder:
    def __init__(self, held=None, find=None):
        self.held, self.find = held, find

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.find(self.held).random()


class Slotted:
    __slots__ = ("__private", "rng")

    def __init__(self):
        self.rng, self.__private = rng(), random.Random(0)

    def random(self):
        return self.rng.random() + self.__private.random()


class Lazy:
    @functools.cached_property
    def rng(self):
        return rng()


def lazily(held):
    held.rng = held.rng or rng()
    return held.rng


PLACES = {
    "class": lambda: Holder(type("Noise", (), {"rng": rng()})(), lambda held: held.rng),
    "slots": lambda: Holder(type("Child", (Slotted,), {"__slots__": ()})(), lambda held: held),
    "deque": lambda: Holder(collections.deque([rng()]), lambda held: held[0]),
    "set": lambda: Holder({rng()}, lambda held: next(iter(held))),
    "dict key": lambda: Holder({rng(): 1}, lambda held: next(iter(held))),
    "array": lambda: Holder(np.array([rng()]), lambda held: held[0]),
    "proxy": lambda: Holder(types.MappingProxyType({0: rng()}), lambda held: held[0]),
    "keyword": lambda: Holder(None, lambda _, *, held=rng(): held),  # noqa: B008
    "bits": lambda: Holder(np.random.PCG64(0), np.random.Generator),
    "cached": lambda: Holder(Lazy(), lambda held: held.rng),
    "first use": lambda: Holder(types.SimpleNamespace(rng=None), lazily),
}


def about_generators(caught):
    """Other libraries warn too, as Lance does at each fork."""
    return sum("generator" in str(warning.message) for warning in caught)


def draws(dataset, workers, epochs=2):
    loader = DataLoader(dataset, 2, seed=0, num_workers=workers)
    return [value for _ in range(epochs) for batch in lists(loader) for value in batch]


@pytest.mark.linux
@pytest.mark.parametrize("place", PLACES)
def test_a_generator_is_seeded_wherever_it_is_held(place):
    expected = draws(PLACES[place](), 0)
    assert len(set(expected)) == 16
    assert draws(PLACES[place](), 2) == expected


def test_a_generator_that_collate_fn_makes_on_first_use_is_seeded():
    def run(workers):
        collate = functools.partial(lambda held, _: held.rng.random(), Lazy())
        return list(DataLoader(range(6), collate_fn=collate, num_workers=workers, seed=0))

    assert run(2) == run(0)


@pytest.mark.parametrize("workers", [0, 2])
def test_generators_that_set_epoch_seeds_alike_stay_in_step(workers):
    class Twins(Holder):
        def set_epoch(self, epoch):
            for generator in self.held:
                generator.seed(epoch)

        def __getitem__(self, index):
            return self.held[0].random() - self.held[1].random()

    dataset = Twins([random.Random(1), random.Random(2)])
    with DataLoader(dataset, 8, num_workers=workers, persistent_workers=True) as loader:
        assert [lists(loader), lists(loader)] == [[[0] * 8]] * 2


@pytest.mark.parametrize(
    "held", [[*["name"] * 5000, rng()], {i: {"rng": rng()} for i in range(3000)}], ids=type
)
def test_generators_among_too_many_objects_are_named_once(held):
    with pytest.warns(UserWarning, match=r"dataset\.held holds random generators") as caught:
        draws(Holder(held, lambda _: random), 1)
    assert about_generators(caught) == 1


def test_a_generator_that_is_made_late_is_named_once():
    class Rare(Holder):
        def __getitem__(self, index):
            return lazily(self.held).random() if index > 4 else 0.0

    with pytest.warns(UserWarning, match=r"dataset\.held\.rng .* created while loading") as caught:
        draws(Rare(types.SimpleNamespace(rng=None)), 1)
    assert about_generators(caught) == 1


def test_a_generator_that_a_stream_makes_alike_in_each_epoch_is_named():
    class Noise(Lazy):
        def __iter__(self):
            return iter(self.rng.random(4))

    with pytest.warns(UserWarning, match=r"dataset\.rng .* same numbers in each epoch"):
        draws(Noise(), 0)


@pytest.mark.linux
def test_lanes_keep_apart_their_draws_from_a_generator_on_the_class():
    class Noise:
        rng = rng()

        def __iter__(self):
            return (self.rng.random() + random.random() for _ in range(6))

    runs = [lists(DataLoader(Noise(), 2, lanes=2, num_workers=n, seed=0)) for n in (0, 1, 2)]
    assert runs[1:] == runs[:1] * 2
    assert Noise.rng.random() == rng().random()


def test_torchs_rules_repeat_a_generator_and_say_so_unless_it_is_seeded():
    from feedline.torch import DataLoader

    def seed(worker):
        dataset.held = np.random.default_rng(worker)

    dataset = Holder(rng(), lambda held: held)
    with pytest.warns(UserWarning, match=r"dataset\.held .* same state in each worker") as caught:
        first, second = lists(DataLoader(dataset, 4, num_workers=2))
    assert (first, about_generators(caught)) == (second, 1)
    first, second = lists(DataLoader(dataset, 4, num_workers=2, worker_init_fn=seed))
    assert first != second


def test_looking_for_generators_runs_none_of_the_users_code():
    calls = []

    def spy(base):
        names = ["__iter__", "__len__", "__repr__", "__getattr__", "items", "values"]
        methods = {name: lambda *_, name=name: calls.append(name) for name in names}
        properties = {name: property(methods["items"]) for name in ("__class__", "__dict__", "rng")}
        return type("Spy", (base,), {**methods, **properties})()

    dataset = Calls(2)
    dataset.held = [spy(list), spy(dict), spy(tuple), spy(set), {spy(object): 1}]
    for workers in (0, "auto"):
        assert lists(DataLoader(dataset, 2, num_workers=workers)) == [[0, 1]]
    assert not calls
