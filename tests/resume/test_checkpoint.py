"""The checkpoint's format. tests/resume/test_plain_loop.py checks what resuming gives."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import DataLoader
from feedline._loader import json_state
from feedline.datasets import TableDataset, TarDataset
from tests.datasets.tables.files import Runs
from tests.datasets.tar.shards import write_numbered
from tests.resume.checks import numbers
from tests.support import Calls, StatefulStream, Stream, frozen, lists

FROZEN = json.loads((Path(__file__).parent / "checkpoints_v1.json").read_text())

LOADERS = {
    "shuffled": lambda: DataLoader(Calls(20), 3, shuffle=True),
    "sampler": lambda: DataLoader(Calls(20), 3, sampler=list(range(19, 0, -2))),
    "stateful stream": lambda: DataLoader(StatefulStream(20), 3, lanes=2),
    "shuffled stream": lambda: DataLoader(Stream(20), 3, shuffle=True, shuffle_buffer=4),
}


def checkpoint(loader):
    loader.set_epoch(2)
    batches = iter(loader)
    next(batches)
    return loader.state_dict()


@pytest.mark.filterwarnings("ignore:.*replayed")
@pytest.mark.parametrize("name", LOADERS)
def test_a_version_1_checkpoint_resumes_the_same_order(name):
    loader = LOADERS[name]()
    loader.load_state_dict(FROZEN[name]["state"])
    assert [lists(loader), lists(loader)] == FROZEN[name]["epochs"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"dataset": Calls(21)}, "dataset_length was 20 and is now 21"),
        ({"shuffle": False}, "order was"),
        ({"seed": 2}, "seed was 1 and is now 2"),
        ({"dataset": Stream(20)}, "is now 'stream'"),
    ],
)
def test_a_checkpoint_of_other_data_names_what_differs(other, message):
    options = {"dataset": Calls(20), "batch_size": 3, "shuffle": True, "seed": 1}
    with pytest.raises(ValueError, match=message):
        DataLoader(**{**options, **other}).load_state_dict(checkpoint(DataLoader(**options)))


def test_a_damaged_or_newer_checkpoint_is_refused():
    loader = LOADERS["shuffled"]()
    state = checkpoint(loader)
    for field in state:
        without = {key: value for key, value in state.items() if key != field}
        for damaged in (without, {**state, field: "x"}, {**state, field: object()}):
            with pytest.raises(ValueError, match="damaged"):
                loader.load_state_dict(damaged)
    with pytest.raises(ValueError, match=r"version 5.*Upgrade"):
        loader.load_state_dict({**state, "version": 5})
    with pytest.raises(ValueError, match="checksum"):
        loader.load_state_dict({**state, "position": state["position"].replace(":3}", ":6}", 1)})
    with pytest.raises(TypeError, match="must be a dict"):
        loader.load_state_dict(json.dumps(state))


def test_set_epoch_keeps_a_loaded_place_only_in_that_epoch():
    loader = LOADERS["shuffled"]()
    state = checkpoint(loader)
    for epoch, batches in ((2, 6), (3, 7)):
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert len(lists(loader)) == batches


KEYS = st.text(max_size=2) | st.just("$") | st.integers() | st.tuples(st.integers())
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.binary() | KEYS | st.sets(KEYS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


def through_json(value):
    return json_state.decode(json.loads(json.dumps(json_state.encode(value), allow_nan=False)))


@settings(derandomize=True, deadline=None)
@given(VALUES)
def test_a_datasets_state_survives_json(value):
    assert frozen(through_json(value)) == frozen(value)


def test_generator_states_survive_json_and_objects_are_named():
    states = [random.getstate(), np.random.get_state(), np.random.PCG64(1).state]
    assert frozen(through_json(states)) == frozen(states)
    with pytest.raises(TypeError, match=r"state\['file'\] is a .*Path"):
        json_state.encode({"file": Path("x")})


def runs(size, shard, **options):
    table = TableDataset(Runs([9, 1, 20, 14]))
    return DataLoader(table, size, True, shuffle_buffer=12, shard=shard, seed=1, **options)


def shards(size, shard, folder):
    return DataLoader(
        TarDataset(write_numbered(folder, [9, 20, 14], size=8)), size, True, shard=shard, seed=1
    )


RESHAPED = {
    "indexed": lambda size, shard, _: DataLoader(
        range(44), size, True, shard=shard, steps_per_epoch=6
    ),
    "tar": shards,
    "table": lambda size, shard, _: runs(size, shard),
    "endless table": lambda size, shard, _: runs(size, shard, steps_per_epoch=6),
    "stream": lambda size, shard, _: DataLoader(Stream(44), size, lanes=2, shard=shard),
}


@pytest.mark.filterwarnings("ignore:.*replayed")
@pytest.mark.parametrize("name", RESHAPED)
def test_a_frozen_checkpoint_of_a_job_that_changed_its_shape_resumes_the_same_order(name, tmp_path):
    saved = json.loads((Path(__file__).parent / "reshaped_v4.json").read_text())[name]
    loader = RESHAPED[name](2, (1, 3), tmp_path)
    loader.load_state_dict(saved["state"])
    assert [list(map(numbers, loader)) for _ in range(2)] == saved["epochs"]
