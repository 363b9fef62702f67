"""Generated datasets give what a plain Python loop gives, under every loader and kind of worker."""

import json
import random
import warnings
from itertools import chain

import numpy as np
import paddle
import pytest
import torch

import feedline
import feedline.paddle
import feedline.torch
from feedline.datasets import ArrayDataset, ConcatDataset, Subset
from tests.exact.ingredients import (
    BATCH,
    Forwarding,
    Guarded,
    Negated,
    OneBuffer,
    ReadInBatches,
    Rows,
    Shortened,
    ShuffledInPlace,
    Streamed,
    Twins,
    tell,
)

EPOCHS = 3


def generate(chance, depth):
    if not depth:
        length = chance.randint(5, 9)
        array = np.arange(length)[:, None] * [1, 1, 0, 0]
        kinds = [Rows, ShuffledInPlace, Guarded, ReadInBatches, Negated, lambda _: array]
        return chance.choice(kinds)(length)
    inner = generate(chance, depth - 1)
    keys = chance.sample(range(len(inner)), len(inner))
    return chance.choice(
        [
            lambda: Subset(inner, keys),
            lambda: Shortened(inner, [*keys, 0, 0]),
            lambda: ConcatDataset([inner, generate(chance, depth - 1)]),
            lambda: torch.utils.data.Subset(inner, keys),
            lambda: torch.utils.data.ConcatDataset([inner, generate(chance, 0)]),
            lambda: Forwarding(inner),
            lambda: Twins(inner, chance.choice([np.random.default_rng, random.Random])),
        ]
    )()


def plain_loop(dataset):
    epochs = []
    for epoch in range(EPOCHS):
        tell(dataset, epoch)
        is_stream = isinstance(dataset, Streamed)
        samples = dataset if is_stream else (dataset[index] for index in range(len(dataset)))
        epochs.append([sample.tolist() for sample in samples])
    return epochs


def rows(batches):
    """All the batches are kept before any is looked at."""
    kept = [batch for batch in batches]  # noqa: C416 (Paddle's streams refuse len.)
    return list(chain.from_iterable(np.asarray(batch).tolist() for batch in kept))


def without_draws(epochs, in_order):
    assert all(row[2] == row[3] for epoch in epochs for row in epoch)
    return [(list if in_order else sorted)(row[:2] for row in epoch) for epoch in epochs]


def recipe(seed):
    chance = random.Random(seed)
    dataset = generate(chance, chance.randint(1, 3))
    options = {"collate_fn": OneBuffer()} if chance.random() < 0.4 else {}
    if chance.random() < 0.35:
        return Streamed(dataset), {**options, "lanes": chance.randint(1, 3)}
    return dataset, options


def run(seed, **workers):
    dataset, options = recipe(seed)
    with feedline.DataLoader(dataset, BATCH, seed=1, **options, **workers) as loader:
        return [rows(loader) for _ in range(EPOCHS)]


@pytest.mark.parametrize("seed", range(30))
def test_every_kind_of_worker_gives_what_a_plain_loop_does(seed):
    dataset, options = recipe(seed)
    expected, in_order = run(seed, num_workers=0), "lanes" not in options
    assert without_draws(expected, in_order) == without_draws(plain_loop(dataset), in_order)
    assert run(seed) == expected
    assert run(seed, num_workers=2, persistent_workers=seed % 2) == expected
    threads = run(seed, num_workers=1, worker_mode="thread")  # Their generators aren't seeded.
    assert without_draws(threads, in_order) == without_draws(expected, in_order)


@pytest.mark.parametrize("seed", [0, 4])
def test_fresh_interpreters_give_the_same(seed, monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    assert run(seed, num_workers=1, persistent_workers=True) == run(seed, num_workers=0)


@pytest.mark.filterwarnings("ignore:The stream has no")
@pytest.mark.parametrize("seed", range(30))
def test_a_new_loader_resumes_in_the_last_epoch(seed):
    def build():
        dataset, options = recipe(seed)
        return feedline.DataLoader(dataset, BATCH, seed=1, num_workers=0, **options)

    loader, resumed = build(), build()
    rows(loader), rows(loader)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert [rows(resumed), rows(resumed)] == [rows(batches), rows(loader)]


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("kind", [feedline.torch.DataLoader, feedline.paddle.DataLoader])
def test_the_torch_and_paddle_loaders_give_what_a_plain_loop_does(kind, seed):
    original, options = recipe(seed)
    is_stream = options.pop("lanes", None) is not None
    expected = without_draws(plain_loop(original), not is_stream)
    for workers in (0, [2, "auto"][seed % 2]):
        dataset, epochs = recipe(seed)[0], []
        if is_stream:
            framework = paddle.io if kind is feedline.paddle.DataLoader else torch.utils.data
            dataset.__class__ = type("Streamed", (Streamed, framework.IterableDataset), {})
        loader = kind(dataset, batch_size=BATCH, num_workers=workers, **options)
        with loader, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*starts from the same state in each worker")
            for epoch in range(EPOCHS):
                tell(dataset, epoch)
                epochs.append(rows(loader))
        assert without_draws(epochs, not is_stream) == expected


def test_a_part_that_is_shorter_than_its_arrays_is_joined_at_its_own_length():
    class First(ArrayDataset):
        def __len__(self):
            return 2

    for join in (ConcatDataset, torch.utils.data.ConcatDataset):
        dataset = join([First(np.arange(9)), ArrayDataset(np.arange(10, 12))])
        assert next(iter(feedline.DataLoader(dataset, 9)))[0].tolist() == [0, 1, 10, 11]
