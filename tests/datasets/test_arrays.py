"""ArrayDataset, Subset and ConcatDataset, and the gather that must equal reading them."""

import tracemalloc

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from feedline import DataLoader, default_collate
from feedline.datasets import ArrayDataset, ConcatDataset, MixedDataset, SharedList, Subset
from feedline.datasets._traits import traits
from tests.support import frozen

X, Y = np.arange(60, dtype=np.float32).reshape(10, 3, 2), np.arange(10)
PAIRS = ArrayDataset(X, Y)
TENSORS = data.TensorDataset(torch.tensor(X), torch.tensor(Y))
GATHERED = {
    "tuple": PAIRS,
    "dict": ArrayDataset(x=X, even=Y % 2 == 0),
    "dict argument": ArrayDataset({"x": X, 1: Y.tolist()}),
    "strided": ArrayDataset(X[::-1, :, 1], np.asfortranarray(X)),
    "bfloat16": ArrayDataset(torch.tensor(X).bfloat16()),
    "bare array": X,
    "bare tensor": torch.tensor(X),
    "subset": Subset(Subset(PAIRS, [9, -2, 3, 3]), range(3, 0, -1)),
    "concat": ConcatDataset([PAIRS, Subset(PAIRS, []), Subset(PAIRS, [4, 2]), TENSORS]),
    "torch": TENSORS,
    "torch split": data.random_split(TENSORS + TENSORS, [12, 8], torch.Generator())[0],
}


@pytest.mark.parametrize("name", GATHERED)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.data())
def test_a_gather_equals_the_collated_samples(name, drawn):
    dataset = GATHERED[name]
    indices = drawn.draw(st.lists(st.integers(-len(dataset), len(dataset) - 1), min_size=1))
    allocated = []

    def allocate(shape, dtype):
        allocated.append(np.empty(shape, dtype))
        return allocated[-1]

    batch = gather_of(dataset)(np.array(indices), allocate)
    expected = default_collate([dataset[index] for index in indices])
    assert type(batch) is type(expected)
    if isinstance(batch, dict):
        assert list(batch) == list(expected)
        batch, expected = tuple(batch.values()), tuple(expected.values())
    elif isinstance(batch, np.ndarray):
        batch, expected = [batch], [expected]
    for column, slot, wanted in zip(batch, allocated, expected, strict=True):
        assert column is slot
        np.testing.assert_array_equal(column, wanted, strict=True)


@pytest.mark.parametrize("name", GATHERED)
def test_a_gather_checks_its_indices(name):
    gather, length = gather_of(GATHERED[name]), len(GATHERED[name])
    for index in (length, -length - 1):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            gather([0, index], np.empty)
    with pytest.raises(TypeError, match="integers"):
        gather([0.5], np.empty)


def gather_of(dataset):
    return traits(dataset).gather()


def assumed(dataset):
    known = traits(dataset)
    return {"threads": known.thread_safe, "inline": known.inline_safe, "plain": not known.draws}


def test_a_subset_that_points_outside_is_not_clipped():
    with pytest.raises(IndexError, match="index 10"):
        gather_of(Subset(PAIRS, [10]))([0], np.empty)


@pytest.mark.parametrize("columns", [slice(None), slice(0, 2)])
def test_gathering_from_a_memory_map_reads_only_those_rows(tmp_path, columns):
    np.save(tmp_path / "x.npy", np.arange(4_000_000).reshape(-1, 4))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")[:, columns]
    tracemalloc.start()
    (batch,) = gather_of(ArrayDataset(mapped))([999_999, 0], np.empty)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch[:, 0].tolist() == [3_999_996, 0]
    assert peak < 100_000


@pytest.mark.parametrize(
    "dataset",
    [
        ArrayDataset(X, list("abcdefghij")),
        ArrayDataset(np.ma.masked_less(X, 3)),
        ArrayDataset(X.astype(">f4")),
        MixedDataset([SharedList("ab"), X], [1, 1]),
        SharedList("ab"),
    ],
)
def test_what_collates_its_own_way_is_not_gathered(dataset):
    assert all(assumed(dataset).values())
    assert gather_of(dataset) is None


@pytest.mark.parametrize("other", [ArrayDataset(X.astype(float), Y), [(X[0], 0.5)]])
def test_parts_that_differ_are_collated_sample_by_sample(other):
    dataset = ConcatDataset([PAIRS, other])
    batch = next(iter(DataLoader(dataset, 20)))
    assert frozen(batch) == frozen(default_collate(list(dataset)))


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (ArrayDataset, [X]),
        (Subset, [X, [0]]),
        (ConcatDataset, [[X]]),
        (data.TensorDataset, [torch.ones(2)]),
        (data.ConcatDataset, [[X]]),
        (list, [[1]]),
    ],
)
def test_nothing_is_assumed_of_a_subclass_that_reads_its_own_way(base, arguments):
    dataset = type("Own", (base,), {"__getitem__": lambda self, index: 0})(*arguments)
    for each in (dataset, Subset(dataset, [0])):
        assert not any(assumed(each).values())
        assert gather_of(each) is None
    dataset.thread_safe = True
    assert assumed(Subset(dataset, [0])) == {"threads": True, "inline": True, "plain": False}


class Batched:
    def __init__(self, name):
        self.name, self.calls, self.epoch = name, [], 0

    def __len__(self):
        return 3 + self.epoch

    def __getitem__(self, index):
        return f"{self.name}{index}"

    def __getitems__(self, indices):
        self.calls.append(indices)
        return [self[index] for index in indices]

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_wrappers_read_each_part_in_one_call():
    a, b = Batched("a"), Batched("b")
    dataset = Subset(ConcatDataset([a, ["x"], b]), [6, 0, 3, 4, 2])
    assert dataset.__getitems__(range(5)) == list(dataset) == ["b2", "a0", "x", "b0", "a2"]
    assert (a.calls, b.calls) == ([[0, 2]], [[2, 0]])
    assert not hasattr(Subset(["x"], [0]), "__getitems__")


def test_a_subclasss_own_getitem_is_never_bypassed():
    class Upper(Subset):
        def __getitem__(self, index):
            return super().__getitem__(index).upper()

    assert not hasattr(Upper(Batched("a"), [0]), "__getitems__")


def test_wrappers_pass_on_the_epoch_and_thread_safety():
    part = Batched("a")
    dataset = ConcatDataset([part, ["x"]])
    Subset(dataset, [0]).set_epoch(1)
    assert list(dataset) == ["a0", "a1", "a2", "a3", "x"]
    assert not hasattr(Subset(["x"], [0]), "set_epoch")
    assert dataset.thread_safe is False
    part.thread_safe = True
    assert dataset.thread_safe is True
    dataset.thread_safe = False
    assert not traits(dataset).thread_safe


def test_a_subset_takes_keys_of_any_type():
    assert list(Subset({"a": 1, ("b", 0): 2, "c": 3}, ["c", ("b", 0)])) == [3, 2]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ArrayDataset(), "one or more"),
        (lambda: ArrayDataset(X, y=Y), "all by position or all by name"),
        (lambda: ArrayDataset(x=X, y=Y[:4]), "'x' has 10 rows and array 'y' has 4"),
        (lambda: ArrayDataset(X, 3), "array 1 must have rows"),
        (lambda: ArrayDataset([[1], [1, 2]]), "array 0 has rows of unequal"),
        (lambda: Subset(iter(X), [0]), "read by index"),
        (lambda: Subset(X, Y > 3), "flatnonzero"),
        (lambda: ConcatDataset([]), "empty"),
        (lambda: ConcatDataset(PAIRS), "list of datasets"),
        (lambda: ConcatDataset([X, iter(X)]), r"datasets\[1\]"),
    ],
)
def test_wrong_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize("name", GATHERED)
def test_several_batches_from_one_gather_are_those_gathered_singly(name):
    gather, batches = gather_of(GATHERED[name]), np.array([[1, 0], [-1, 1], [0, 0]])
    singly = [gather(indices, np.empty) for indices in batches]
    assert frozen(gather.several(batches, np.empty)) == frozen(singly)


def test_a_bad_index_deep_in_a_run_of_batches_fails_only_its_own():
    length = 300_000  # Long enough for the tuner to make tasks of many batches.
    indices = np.arange(length)
    indices[-999] = length
    batches = iter(DataLoader(Subset(np.arange(length), indices), 10))
    for step in range(length // 10 - 100):
        assert next(batches)[0] == 10 * step
    with pytest.raises(IndexError, match=f"sample {length - 999}"):
        next(batches)
    assert len(list(batches)) == 99


def test_columns_in_place_of_a_dataset_are_pointed_to_one():
    with pytest.warns(UserWarning, match="ArrayDataset") as caught:
        DataLoader((X, Y), 4)
    assert caught[0].filename == __file__
    with pytest.raises(TypeError, match="ArrayDataset"):
        DataLoader({"x": X, "y": Y}, 4)
    with pytest.raises(TypeError, match="TableDataset"):
        DataLoader(pandas.DataFrame(X[:, 0]), 4)
    assert len(DataLoader({"x": X, "y": Y}, sampler=["y"])) == 1
