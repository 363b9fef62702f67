import copy
import inspect
import itertools
import json
import os
import pickle
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.utils import data

import feedline
from feedline._system.ranks import Shard
from feedline._tune import config
from feedline.torch import DataLoader
from tests.drop_ins.cases import plain
from tests.torch.scripts import Augmented, Noisy, Stream, draws, epochs, seed_all
from tests.torch.test_differential import ORDERS

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:The stream")


def indices(batches):
    return [batch[0].tolist() for batch in batches]


def test_the_signature_is_torchs_plus_our_keywords():
    def describe(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    ours, theirs = describe(DataLoader), describe(data.DataLoader)
    assert ours[: len(theirs)] == theirs
    assert {kind for _, kind, _ in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


def test_attributes_and_lengths_are_torchs():
    options = {"batch_sampler": [[0], [1, 2]], "num_workers": 1, "in_order": False}
    theirs, ours = data.DataLoader(range(3), **options), DataLoader(range(3), **options)
    added = {"device", "executor", "max_workers", "memory_limit", "framework", "_feedline_settings"}
    assert vars(ours).keys() == {*vars(theirs), *added}
    assert all(vars(ours)[k] == v for k, v in vars(theirs).items() if k != "sampler")
    assert len(ours) == len(iter(ours)) == 2
    with pytest.raises(ValueError, match="should not be set"):
        ours.batch_size = 3


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": 0, "num_workers": 1},
        {"persistent_workers": True},
        {"batch_size": 0},
        {"batch_size": None, "drop_last": True},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"multiprocessing_context": "spawn"},
        {"multiprocessing_context": "other", "num_workers": 1},
        {"dataset": Stream(), "shuffle": True},
        {"dataset": Stream(), "sampler": [0]},
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_bad_arguments_raise_what_torch_raises(options):
    options = {"dataset": range(4), **options}
    with pytest.raises((ValueError, AssertionError)) as theirs:
        iter(data.DataLoader(**options))
    with pytest.raises(theirs.type):
        iter(DataLoader(**options))


def test_a_misspelt_auto_is_refused():
    with pytest.raises(ValueError, match='must be "auto" or an integer'):
        DataLoader(range(4), num_workers="Auto")


def test_auto_survives_a_copy_of_the_attributes_and_a_pickle():
    loader = DataLoader(Noisy(), 4, num_workers="auto", persistent_workers=True)
    list(loader)
    rebuilt = DataLoader(loader.dataset, 4, num_workers=loader.num_workers)
    for other in (rebuilt, copy.copy(loader), pickle.loads(pickle.dumps(loader))):
        assert repr(other.num_workers) == repr(other.prefetch_factor) == "'auto'"
        assert indices(other) == indices(loader)


def test_under_auto_augmentation_follows_torchs_seed_and_not_the_workers():
    def run(seed, **traits):
        dataset = Noisy()
        vars(dataset).update(traits)
        seed_all(seed)
        return epochs(DataLoader(dataset, 4, num_workers="auto"))

    first = run(0)
    assert first == run(0) != run(1)
    assert first[1][0] != first[9][0]  # The same batch of each epoch.


def test_options_set_after_construction_apply():
    loader = DataLoader(range(4), 2)
    list(loader)
    loader.collate_fn = lambda samples: os.getpid()
    assert set(loader) == {os.getpid()}
    loader.num_workers, loader.prefetch_factor = 1, 2
    assert os.getpid() not in set(loader)
    assert loader.report().num_workers == 1


def test_a_streams_batch_size_can_change_between_epochs():
    loader = DataLoader(Stream(7), 3)
    assert len(list(loader)) == 3
    loader.batch_sampler.batch_size = 4
    assert len(list(loader)) == 2


def test_persistent_workers_serve_a_pass_that_starts_while_another_is_held(leftovers):
    loader = DataLoader(
        range(8), collate_fn=lambda _: os.getpid(), num_workers=1, persistent_workers=True
    )
    held = iter(loader)
    assert {next(held)} == set(loader)
    loader._iterator = None  # As Lightning does.
    assert not leftovers()


class SlowFirst(Noisy):
    def __getitem__(self, index):
        while index == 0 and not self.flag.exists():
            time.sleep(0.01)
        return (index,)


def test_out_of_order_delivery_passes_a_straggler(tmp_path):
    dataset = SlowFirst(8)
    dataset.flag = tmp_path / "go"
    batches = iter(DataLoader(dataset, num_workers=2, in_order=False, timeout=60))
    first = indices([next(batches)])
    dataset.flag.touch()
    assert first != [[0]]
    assert sorted(first + indices(batches)) == [[i] for i in range(8)]


class DiesOnce(Noisy):
    def __getitem__(self, index):
        if index == 9 and not self.flag.exists():
            self.flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


def test_a_killed_worker_is_replaced_and_the_order_kept(tmp_path):
    dataset = DiesOnce()
    dataset.flag = tmp_path / "died"
    with pytest.warns(RuntimeWarning, match="was replaced"):
        ours = indices(DataLoader(dataset, 4, num_workers=2))
    assert ours == indices(data.DataLoader(dataset, 4))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="about machines without one")
def test_pin_memory_without_an_accelerator_warns_and_loads():
    with pytest.warns(UserWarning, match="no accelerator"):
        assert len(list(DataLoader(range(4), pin_memory=True))) == 4


def test_device_moves_tensors_and_leaves_strings():
    numbers, names = next(iter(DataLoader([(1, "a"), (2, "b")], 2, device="meta")))
    assert (numbers.device.type, names) == ("meta", ("a", "b"))


def test_stock_samplers_and_tensor_datasets_cost_no_python_per_index(monkeypatch):
    table = data.TensorDataset(torch.arange(100_000))
    seed_all()
    expected = list(data.DataLoader(range(100_000), 30_000, True))
    for cls, name in [(data.TensorDataset, "__getitem__"), (data.RandomSampler, "__iter__")]:
        monkeypatch.setattr(cls, name, None)
    seed_all()
    assert plain([column for (column,) in DataLoader(table, 30_000, True)]) == plain(expected)


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("order", ["shuffle", "replacement", "distributed", "draws at iter"])
def test_a_checkpoint_resumes_this_epoch_and_those_after(order, own_generator, workers):
    def make():
        dataset, generator = Noisy(), torch.Generator().manual_seed(1) if own_generator else None
        options = ORDERS[order](dataset, generator)
        persistent = workers != 0 and own_generator
        return DataLoader(
            dataset, 3, num_workers=workers, generator=generator, **options,
            persistent_workers=persistent,
        )  # fmt: skip

    def finish(loader, batches):
        rest = list(batches)
        seed_all(5)  # Later epochs draw from the trainer's generators, which are its own to save.
        return rest + list(loader)

    seed_all()
    loader = make()
    list(loader)
    if order == "distributed":
        loader.sampler.set_epoch(1)
    batches = iter(loader)
    next(batches), draws(), next(batches)
    state = json.loads(json.dumps(loader.state_dict()))
    expected = finish(loader, batches)

    seed_all(99)
    resumed = make()
    resumed.load_state_dict(state)
    got = finish(resumed, resumed)
    assert indices(got) == indices(expected)
    if workers == "auto":
        assert plain(got) == plain(expected)


@pytest.mark.parametrize("delivered", [0, 1, 6, 7])
def test_resuming_with_the_trainers_generator_restored_continues_bit_for_bit(delivered):
    def make():
        return DataLoader(data.TensorDataset(torch.arange(23)), 4, True)

    loader = make()
    batches = iter(loader)
    list(itertools.islice(batches, delivered))
    state, generator = loader.state_dict(), torch.get_rng_state()
    expected = indices([*(batches if delivered < 7 else loader), *loader])
    torch.set_rng_state(generator)
    loader = make()
    loader.load_state_dict(state)
    loader.collate_fn = lambda samples: data.default_collate(samples)  # The place is kept.
    assert indices([*loader, *loader]) == expected


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_a_stream_resumes(workers):
    def numbers(batches):
        return indices(batch[0] for batch in batches)

    loader, resumed = (DataLoader(Stream(), 3, num_workers=workers) for _ in range(2))
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert numbers(resumed) == numbers(batches) != []


def test_resumed_workers_dont_repeat_the_draws_that_the_epoch_began_with():
    loader, resumed = (DataLoader(Noisy(), 4, num_workers=1) for _ in range(2))
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert not torch.equal(next(iter(resumed))[1], first[1])


@pytest.mark.parametrize("dataset", [Stream(), Augmented()])
def test_the_config_flag_changes_neither_the_samples_nor_the_trainers_draws(dataset, monkeypatch):
    def run():
        seed_all()
        stream = isinstance(dataset, Stream)
        loader = DataLoader(dataset, 4, not stream, num_workers=3)
        return indices(b[0] if stream else b for b in loader), draws(), loader.report().num_workers

    *expected, _ = run()
    monkeypatch.setattr(config, "_configured", None)
    feedline.set_autotune_config(True, 4)
    *got, workers = run()
    assert got == expected
    assert (workers == 3) == isinstance(dataset, Stream)


def test_a_stepper_runs_through_the_epochs():
    stepper = feedline.Stepper(DataLoader(range(3), 2))
    steps = [(stepper.next_batch().tolist(), stepper.last_batch()) for _ in range(3)]
    assert steps == [([0, 1], False), ([2], True), ([0, 1], False)]


def test_another_ranks_checkpoint_never_makes_ranks_that_were_seeded_apart_load_alike(monkeypatch):
    def on_rank(rank, dataset, **options):
        monkeypatch.setattr("feedline._compat.rules.detect", lambda: Shard(rank, 2))
        torch.manual_seed(rank)
        loader = DataLoader(dataset, 4, **options)
        loader.state_dict()  # It finds out its rank now.
        return loader

    first = on_rank(0, Noisy(), shuffle=True)
    next(iter(first))
    state = first.state_dict()
    with pytest.raises(ValueError, match="rank 0, which shuffled from another seed"):
        on_rank(1, Noisy(), shuffle=True).load_state_dict(state)

    first = on_rank(0, Stream(), num_workers=1)
    next(batches := iter(first))
    state = first.state_dict()
    second = on_rank(1, Stream(), num_workers=1)
    second.load_state_dict(state)
    (numbers, noise, *_), _ = next(batches)
    (same_numbers, other_noise, *_), _ = next(iter(second))
    assert plain(numbers) == plain(same_numbers)
    assert plain(noise) != plain(other_noise)


def test_a_checkpoint_of_version_1_still_resumes():
    frozen = json.loads(Path(__file__).with_name("checkpoint_v1.json").read_text())
    dataset = range(23)
    loader = DataLoader(dataset, 4, sampler=data.DistributedSampler(dataset, 2, 1))
    loader.load_state_dict(frozen["state"])
    assert [batch.tolist() for batch in loader] == frozen["rest"]
