import collections
import dataclasses
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from PIL import Image

from feedline import DataLoader, default_collate
from feedline._collate import Collator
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
    expected, batch = np.stack(samples), default_collate(samples)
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
