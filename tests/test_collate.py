import collections
import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import paddle
import pandas
import polars
import pyarrow
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from PIL import Image

from feedline import DataLoader, PadCollate, default_collate
from feedline._batches.collate import Collator
from tests.support import Calls, frozen

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    corner: object
    name: object


DTYPES = st.sampled_from(["?", "u1", "i1", "i4", "i8", "u8", "f2", "f4", ">f4", "f8", "c8"])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.data(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3), st.integers(1, 5))
def test_arrays_and_numbers_come_out_as_numpy_stack_makes_them(data, shape, count):
    dtypes = data.draw(st.one_of(DTYPES.map(st.just), st.just(DTYPES)))
    samples = [data.draw(hnp.arrays(dtypes, shape)) for _ in range(count)]
    if not shape:
        forms = st.sampled_from([lambda a: a, lambda a: a[()], lambda a: a.item()])
        samples = [data.draw(forms)(sample) for sample in samples]
    expected = np.stack(samples)
    exact = [np.asarray(sample).astype(object) for sample in samples]
    if ((expected.astype(object) != exact) & (expected == expected)).any():  # NumPy rounded.
        with contextlib.suppress(ValueError):
            assert default_collate(samples).tolist() == np.array(exact).tolist()
        return
    batch = default_collate(samples)
    assert batch.dtype == expected.dtype
    np.testing.assert_array_equal(batch, expected)


def test_a_first_sample_never_truncates_later_ones():
    assert default_collate([1, 2.5]).tolist() == [1.0, 2.5]
    assert default_collate([np.uint8([1]), np.int64([300])]).tolist() == [[1], [300]]
    assert default_collate([torch.tensor([1]), torch.tensor([0.5])]).tolist() == [[1.0], [0.5]]
    assert default_collate([np.array(["a"]), np.array(["long"])]).tolist() == [["a"], ["long"]]


def test_containers_keep_their_types():
    def sample(i):
        extras = collections.OrderedDict(box=Box(np.full(2, i), "n"), none=None)
        return {"pair": Pair(i, b"x"), "list": [i, (0.5, Path("p"))], "extras": extras}

    ids, extras = np.array([0, 1]), collections.OrderedDict()
    extras.update(box=Box(np.array([[0, 0], [1, 1]]), ["n", "n"]), none=[None, None])
    expected = {
        "pair": Pair(ids, [b"x", b"x"]),
        "list": [ids, (np.array([0.5, 0.5]), [Path("p")] * 2)],
        "extras": extras,
    }
    assert frozen(default_collate([sample(0), sample(1)])) == frozen(expected)


@pytest.mark.parametrize("tensor", [torch.tensor, paddle.to_tensor])
def test_tensors_are_stacked_into_arrays(tensor):
    batch = default_collate([tensor([1.0, 2.0]), tensor([3.0, 4.0])])
    assert frozen(batch) == frozen(np.float32([[1, 2], [3, 4]]))


def test_tensors_that_need_gradients_and_images_are_stacked():
    assert default_collate([torch.ones(1, requires_grad=True)] * 2).tolist() == [[1], [1]]
    assert default_collate([Image.new("RGB", (4, 2))] * 3).shape == (3, 2, 4, 3)


def test_masks_survive():
    batch = default_collate([np.ma.array([1, 2], mask=[0, 1])] * 2)
    assert batch.mask.tolist() == [[False, True]] * 2


def test_a_registered_rule_serves_subclasses_in_workers(processes):
    class Graph:
        def __init__(self, nodes):
            self.nodes = nodes

    class Tree(Graph):
        pass

    collate = Collator()
    collate.register(Graph, lambda graphs: sum(graph.nodes for graph in graphs))
    dataset = Calls(4, lambda i: {"graph": Tree(i)})
    assert list(DataLoader(dataset, 2, collate_fn=collate, **processes)) == [
        {"graph": 1},
        {"graph": 5},
    ]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (
            {"x": (np.zeros((3, 2)), 1)},
            r"field \['x'\]\[0\]: index 4 has shape \(2, 2\), but index 6 has shape \(3, 2\)",
        ),
        ({"x": (np.zeros((2, 1)), 1)}, r"index 6 has shape \(2, 1\)"),
        ({"x": (np.zeros((2, 2)), None)}, r"\['x'\]\[1\]: index 4 is .*int, but index 6 is None"),
        ({"x": (np.zeros((2, 2)), "1")}, r"index 6 is .*str"),
        ({"x": (np.zeros((2, 2)), 1, 2)}, r"index 4 has length 2, but index 6 has length 3"),
        ({"x": (np.zeros((2, 2)), 1), "y": 0}, r"index 6 has keys \['x', 'y'\]"),
        ([1], r"index 6 is .*list"),
    ],
)
def test_samples_that_differ_are_named_with_the_field(odd, message):
    dataset = Calls(8, lambda i: odd if i == 6 else {"x": (np.zeros((2, 2)), 1)})
    with pytest.raises(ValueError, match=message):
        list(DataLoader(dataset, 4, num_workers=1))


def test_lengths_that_only_add_up_right_are_refused():
    with pytest.raises(ValueError, match=r"row 0 has shape \(4,\), but row 1 has shape \(3,\)"):
        default_collate([np.zeros(4), np.zeros(3), np.zeros(5)])


def test_a_number_among_strings_is_refused_in_either_order():
    for samples in (["a", 1], [1, "a"], [1, np.str_("a")]):
        with pytest.raises(ValueError, match="row 1 is"):
            default_collate(samples)


def test_an_unknown_type_gets_advice():
    with pytest.raises(TypeError, match=r"field \.left: .*default_collate\.register"):
        default_collate([Pair(object(), 1)])


def test_masked_numbers_stay_masked_and_keep_their_type(workers):
    column = np.ma.masked_equal([1, -9999, 3], -9999)
    (batch,) = DataLoader(Calls(3, column.__getitem__), 3, **workers)
    assert (batch.tolist(), batch.dtype) == ([1, None, 3], column.dtype)


@pytest.mark.parametrize(
    "options", [{"framework": "torch"}, {"framework": "paddle"}, {"collate_fn": PadCollate()}]
)
def test_a_mask_is_never_dropped(options):
    with pytest.raises(ValueError, match="masked values"):
        list(DataLoader([np.ma.array([1, 2], mask=[0, 1])], num_workers=0, **options))


def test_large_integers_stay_exact():
    hashes = [2**63 + 1, 2**63 + 2, 5]
    assert default_collate(hashes).tolist() == hashes
    assert default_collate([np.uint64(2**60 + 1), -1]).tolist() == [2**60 + 1, -1]
    assert PadCollate(mask=None)([hashes, [1]]).tolist() == [hashes, [1, 0, 0]]


@pytest.mark.parametrize(
    "samples",
    [
        [2**63 + 1, -1],
        [2**53 + 1, 0.5],
        [np.array([2**53 + 1]), np.zeros(1, "float32")],
        [np.array(["a"]), np.array([1])],
        [pandas.DataFrame({"id": [2**53 + 1], "x": [0.5]})],
        [polars.DataFrame({"id": [2**53 + 1], "x": [0.5]})],
        [polars.Series([1, None])],
        [pyarrow.array([1, None])],
    ],
)
def test_values_that_no_array_can_hold_are_refused(samples):
    with pytest.raises(ValueError, match=r"row \d (holds .* would change|has nulls)"):
        default_collate(samples)


@pytest.mark.parametrize("frame", [pandas.DataFrame, polars.DataFrame, pyarrow.table])
def test_a_frame_as_the_dataset_is_pointed_to_table_dataset(frame):
    with pytest.raises(TypeError, match="TableDataset"):
        DataLoader(frame({"x": [0.5], "city": ["a"]}))


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Tagged(collections.UserDict):
    def __init__(self, index):
        super().__init__(x=index)
        self.label, self.name, self._frozen, self.kind = index % 2, f"n{index}", False, int


@dataclasses.dataclass
class Derived:
    x: int

    def __post_init__(self):
        self.label = self.x % 2
        if not self.x:
            self.first = True


@pytest.mark.parametrize("workers", [0, 1])
def test_attributes_beside_the_fields_are_the_whole_batchs(workers):
    dataset = Calls(3, lambda i: (Attributes(label=i % 2), Tagged(i), Derived(i)))
    (batch,) = DataLoader(dataset, 3, framework="torch", num_workers=workers)
    assert all(torch.equal(part.label, torch.tensor([0, 1, 0])) for part in batch)
    assert (batch[1].name, batch[1]._frozen, batch[1].kind) == (
        ["n0", "n1", "n2"],
        False,
        [int] * 3,
    )
    assert not hasattr(batch[2], "first")


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
@pytest.mark.parametrize("size", [2, 300_000])
@pytest.mark.parametrize("how", [{"num_workers": 0}, {"num_workers": 1, "worker_mode": "thread"}])
def test_a_kept_batch_outlasts_the_buffer_that_it_came_in(make, size, how):
    buffer = make(size)
    reused = {"x": buffer, "box": Box(buffer, []), "ids": []}

    def fill(index):
        buffer[:], reused["ids"][:] = index, [index]
        return reused

    unbatched = DataLoader(Calls(3, fill), None, **how)
    for loader in (unbatched, DataLoader(range(3), collate_fn=lambda s: fill(s[0]), **how)):
        kept = [(b["x"][0], b["box"].corner[0], *b["ids"]) for b in list(loader)]
        assert kept == [(index,) * 3 for index in range(3)]
