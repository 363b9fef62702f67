"""The seed alone decides the batches."""

import random

import numpy as np
import paddle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline
from feedline import DataLoader
from feedline._random.seeding import batch_entropy, derive
from tests.support import Calls, Stream, augmented, epochs, output_of


class Jitter:
    def __init__(self):
        self.generators = [np.random.default_rng(), np.random.RandomState(), random.Random()]
        self.torch = torch.Generator()

    def __call__(self, index):
        held = [generator.random() for generator in self.generators]
        held.append(torch.rand(1, generator=self.torch, dtype=torch.float64).item())
        frameworks = [torch.rand(1, dtype=torch.float64).item(), paddle.rand([1], "float64").item()]
        numpy = [np.random.rand(), np.random.randn(), feedline.rng().random()]
        return np.array([random.random(), *numpy, *frameworks, *held])


@pytest.mark.linux
@pytest.mark.parametrize("kind", [Calls, Stream])
@pytest.mark.parametrize("persistent", [False, True])
def test_every_generator_gives_the_same_bytes_under_any_worker_count(kind, persistent):
    runs = [
        epochs(kind(30, Jitter()), 3, True, num_workers=count, persistent_workers=persistent)
        for count in (0, 1, 3, "auto")
    ]
    assert runs[1:] == runs[:1] * 3


def test_no_two_batches_epochs_ranks_or_generators_share_draws():
    loaders = [
        DataLoader(Calls(60, Jitter()), 3, num_workers=0, seed=0, shard=(rank, 2))
        for rank in range(2)
    ]
    draws = np.concatenate([batch for loader in loaders * 3 for batch in loader])
    assert len(np.unique(draws)) == draws.size == 1800


def test_torch_seeds_do_not_collide_in_two_million_batches():
    key = derive(5)
    seeds = {batch_entropy(key, e, n) & 0xFFFFFFFF for e in range(100) for n in range(20_000)}
    assert len(seeds) == 2_000_000


def test_fresh_interpreters_give_the_same_bytes(processes):
    dataset = Calls(20, augmented)
    assert epochs(dataset, 3, True, **processes) == epochs(dataset, 3, True, num_workers=0)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    st.sampled_from([Calls, Stream]),
    st.integers(0, 300),
    st.integers(1, 9),
    st.fixed_dictionaries(
        {
            "num_workers": st.integers(1, 4),
            "prefetch_factor": st.none() | st.integers(1, 3),
            "persistent_workers": st.booleans(),
        }
    ),
    st.integers(1, 5),
)
def test_how_it_is_loaded_never_shows(kind, length, batch_size, how, lanes):
    what = {"lanes": lanes} if kind is Stream else {}
    dataset = kind(length, augmented)
    expected = epochs(dataset, batch_size, True, num_workers=0, **what)
    assert epochs(dataset, batch_size, True, **how, **what) == expected


@pytest.mark.parametrize("count", [1, 3, "auto"])
def test_rng_is_reproducible_under_threads(count):
    dataset = Calls(200, lambda _: feedline.rng().random(), thread_safe=True)
    expected = epochs(dataset, 2, num_workers=0)
    assert epochs(dataset, 2, num_workers=count, worker_mode="thread") == expected
    assert expected[0] != expected[1]


def test_collate_fn_draws_are_seeded_too():
    def mixup(samples):
        return np.array(samples) * np.random.rand()

    runs = [epochs(range(1, 50), 4, collate_fn=mixup, num_workers=n) for n in (0, 2, "auto")]
    assert runs[1:] == runs[:1] * 2


def test_a_drawn_seed_can_be_read_and_used_again():
    first, second = (DataLoader(range(50), 50, shuffle=True) for _ in range(2))
    order = next(iter(first)).tolist()
    assert next(iter(second)).tolist() != order
    assert next(iter(DataLoader(range(50), 50, shuffle=True, seed=first.seed))).tolist() == order


@pytest.mark.linux
@pytest.mark.parametrize("count", [0, 2])
def test_the_trainers_generators_are_left_alone(count):
    jitter = Jitter()

    def draws(steps):
        for seed in (random.seed, np.random.seed, torch.manual_seed, paddle.seed):
            seed(3)
        jitter.generators[2].seed(3)
        held = jitter.generators[2].random
        sources = [lambda: random.gauss(0, 1), np.random.randn, held]
        sources += [lambda: torch.rand(1).item(), lambda: paddle.rand([1]).item()]
        return [source() for _ in steps for source in sources]

    assert draws(DataLoader(Calls(5, jitter), num_workers=count)) == draws(range(5))


def test_a_framework_first_imported_by_a_sample_is_seeded():
    source = """
        import feedline
        from tests.support import Calls

        def draw(index):
            import torch
            return torch.rand(1).item()

        for workers in (1, 0):
            print(list(feedline.DataLoader(Calls(3, draw), None, num_workers=workers, seed=1)))
    """
    first, second = output_of(source).splitlines()
    assert first == second
