"""Both drop-in loaders take the options and the datasets of `feedline.DataLoader`."""

import inspect
import pickle
import pkgutil
import time

import numpy as np
import pytest

import feedline
from feedline.datasets import MappedDataset, ParquetDataset, TarDataset
from tests.datasets.tables.files import write_parts
from tests.datasets.tar.shards import labels, write_numbered
from tests.drop_ins.cases import plain
from tests.support import Calls, StatefulStream, Stream, augmented, lists


@pytest.fixture(params=["torch", "paddle"])
def framework(request):
    return request.param


@pytest.fixture
def drop_in(framework):
    return pkgutil.resolve_name(f"feedline.{framework}:DataLoader")


def fails_on_five(index):
    if index == 5:
        raise OSError("unreadable")
    return index


def numbers(_):
    return Calls(22, augmented)


def stream(_):
    return StatefulStream(22, augmented)


def table(folder):
    return ParquetDataset(write_parts(folder, [25, 14]))


def shards(folder):
    return TarDataset(write_numbered(folder, [12, 9, 14]), shuffle_window=8)


CASES = {
    "seed": (numbers, {"shuffle": True}),
    "shard": (numbers, {"shuffle": True, "shard": (1, 3), "seed": None}),
    "steps": (numbers, {"shuffle": True, "steps_per_epoch": 8}),
    "sampler": (numbers, {"sampler": [3, 1, 4, 1, 5, 9]}),
    "unbatched": (numbers, {"batch_size": None}),
    "skipping": (lambda _: Calls(22, fails_on_five), {"on_error": "skip"}),
    "lanes": (stream, {"lanes": 3, "shuffle": True, "shuffle_buffer": 4}),
    "table": (table, {"shuffle": True, "drop_last": True}),
    "mapped table": (lambda f: MappedDataset(table(f), lambda row: row["x"]), {"shard": (0, 2)}),
    "tar": (shards, {"shuffle": True}),
}


def test_every_option_is_taken(drop_in):
    ours = inspect.signature(feedline.DataLoader).parameters
    assert set(ours) <= set(inspect.signature(drop_in).parameters)


@pytest.mark.filterwarnings("ignore:.*skipped", "ignore:.*replayed")
@pytest.mark.parametrize("case", CASES)
def test_feedlines_rules_give_feedlines_batches_and_checkpoints(drop_in, framework, case, tmp_path):
    make, options = CASES[case]
    dataset, options = make(tmp_path), {"batch_size": 4, "seed": 3, **options}
    with feedline.DataLoader(dataset, framework=framework, num_workers=0, **options) as native:
        expected = [(plain(batch), native.padding) for _ in range(2) for batch in native]
    with drop_in(dataset, num_workers=1, **options) as loader:
        assert [(plain(batch), loader.padding) for _ in range(2) for batch in loader] == expected
        loader.set_epoch(0)
        next(iter(loader))
        state = loader.state_dict()
    with feedline.DataLoader(dataset, framework=framework, num_workers=0, **options) as native:
        native.load_state_dict(state)
        assert [(plain(b), native.padding) for _ in range(2) for b in native] == expected[1:]


def test_a_table_needs_no_option(drop_in, tmp_path):
    loader = drop_in(table(tmp_path), batch_size=20)
    assert len(loader) == 2
    assert [batch["id"].tolist() for batch in loader] == [[*range(20)], [*range(20, 39)]]


def test_a_stream_of_no_framework_needs_no_option(drop_in):
    assert lists(drop_in(Stream(5), batch_size=3)) == [[0, 1, 2], [3, 4]]


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("workers", [0, 2])
def test_bad_samples_can_be_skipped_under_the_frameworks_rules(drop_in, workers):
    loader = drop_in(Calls(12, fails_on_five), batch_size=4, num_workers=workers, on_error="skip")
    assert loader.seed is None
    assert lists(loader) == [[0, 1, 2, 3], [4, 6, 7], [8, 9, 10, 11]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"seed": 0}])
def test_the_files_of_undecoded_tar_samples_arrive_as_bytes(drop_in, options, tmp_path):
    dataset = TarDataset(write_numbered(tmp_path, [3]), decode=False)
    (batch,) = drop_in(dataset, batch_size=3, **options)
    assert labels([{**batch, "cls": np.array([int(n) for n in batch["cls"]])}]) == [[0, 1, 2]]


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
def test_padded_tensors_stay_tensors(drop_in, framework, options):
    module = pkgutil.resolve_name(framework)
    rows = [module.ones([length]) for length in (1, 3)]
    (batch,) = drop_in(rows, batch_size=2, collate_fn=feedline.PadCollate(mask=None), **options)
    assert isinstance(batch, module.Tensor)
    assert batch.tolist() == [[1, 0, 0], [1, 1, 1]]


def test_the_samplers_in_the_attributes_set_the_epoch(drop_in):
    expected = feedline.DataLoader(range(9), 3, True, seed=1, num_workers=0)
    expected.set_epoch(4)
    loader = drop_in(range(9), batch_size=3, shuffle=True, seed=1)
    assert loader.sampler is loader.batch_sampler.sampler
    loader.sampler.set_epoch(4)
    assert loader.epoch == 4
    assert lists(loader) == lists(expected)


def test_an_assigned_option_applies_from_the_next_pass(drop_in):
    loader = drop_in(range(12), batch_size=3, shuffle=True, seed=1)
    loader.seed, loader.shard = 5, (1, 2)
    assert lists(loader) == lists(feedline.DataLoader(range(12), 3, True, seed=5, shard=(1, 2)))
    with pytest.raises(AttributeError, match=r"Call set_epoch\(\)"):
        loader.epoch = 2


@pytest.mark.parametrize("options", [{"seed": 1, "shard": (1, 2)}, {"steps_per_epoch": 4}])
def test_the_options_and_a_drawn_seed_survive_pickling(options):
    from feedline.torch import DataLoader

    loader = DataLoader(range(9), 2, True, **options)
    assert lists(pickle.loads(pickle.dumps(loader))) == lists(loader)


@pytest.mark.parametrize("cap", [{"max_workers": 1}, {"memory_limit": "1 kB"}])
def test_the_tuner_can_be_capped(drop_in, cap):
    slow = Calls(60, lambda index: time.sleep(0.01) or index)
    with drop_in(slow, batch_size=2, num_workers="auto", **cap) as loader:
        assert len(list(loader)) == 30
        assert loader.report().num_workers == 1
    with pytest.raises(ValueError, match=next(iter(cap))):
        drop_in(slow, **dict.fromkeys(cap, -1))


@pytest.mark.parametrize("bad", [{"on_error": "ignore"}, {"seed": -1}, {"shard": (2, 2)}])
def test_a_bad_option_is_named_at_once(drop_in, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        drop_in(range(4), **bad)
