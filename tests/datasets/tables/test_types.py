import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.datasets import TableDataset
from tests.datasets.tables.files import load, plain

DAY, NOON = datetime.date(2024, 2, 29), datetime.datetime(2024, 2, 29, 12)


def convert(array, **options):
    (batch,) = load(TableDataset(pa.table({"c": array}), **options))
    return batch


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([True, False]), np.array([True, False])),
        (pa.array([7, 2**64 - 1], pa.uint64()), np.array([7, 2**64 - 1], np.uint64)),
        (pa.array([9, -1, 2], pa.int8()).slice(1), np.array([-1, 2], np.int8)),
        (pa.array(np.array([1.5], np.float16)), np.array([1.5], np.float16)),
        (pa.array([DAY]), np.array([DAY], "M8[D]")),
        (pa.array([DAY], pa.date64()), np.array([DAY], "M8[ms]")),
        (pa.array([NOON], pa.timestamp("us", "Asia/Tokyo")), np.array([NOON], "M8[us]")),
        (pa.array([61], pa.time32("s")), np.array([61], "m8[s]")),
        (pa.array([5], pa.duration("ns")), np.array([5], "m8[ns]")),
        (pa.array([4, 4, 6]).dictionary_encode(), np.array([4, 4, 6])),
        (pa.RunEndEncodedArray.from_arrays([2, 3], [4, 6]), np.array([4, 4, 6])),
        (pa.array([[1, 2]], pa.list_(pa.int16(), 2)), np.array([[1, 2]], np.int16)),
        (pa.array([[1], [2]], pa.list_view(pa.int32())), np.array([[1], [2]], np.int32)),
        (pa.array([[[1, 2]], [[3, 4]]]), np.array([[[1, 2]], [[3, 4]]])),
        (pa.array([[], []], pa.large_list(pa.int8())), np.empty((2, 0), np.int8)),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 2, 3)),
            np.arange(12).reshape(2, 2, 3),
        ),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(
                np.arange(12).reshape(2, 2, 3).swapaxes(1, 2)
            ),
            np.arange(12).reshape(2, 2, 3).swapaxes(1, 2),
        ),
    ],
)
def test_numbers_and_times_become_writable_arrays(array, expected, masked):
    column = convert(array, mask_nulls=masked)["c"]
    np.testing.assert_array_equal(column, expected, strict=True)
    assert column.flags.writeable


@pytest.mark.parametrize(
    "array",
    [
        pa.array(["a", "é"]),
        pa.array(["a"], pa.string_view()),
        pa.array(["a", "b", "a"]).dictionary_encode(),
        pa.array([b"\0a\0"]),
        pa.array([b"ab"], pa.binary(2)),
        pa.array([Decimal("1.10")]),
        pa.array([["a"], ["b", "c"], []]),
        pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
        pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array("ab")]),
    ],
)
def test_other_types_pass_through_as_lists(array):
    assert convert(array) == {"c": array.to_pylist()}


def test_structs_become_dicts_also_inside_lists():
    array = pa.array([{"a": 1, "b": [{"x": 1.5, "s": "p"}]}, {"a": 2, "b": [{"x": 2.5, "s": "q"}]}])
    column = convert(array)["c"]
    assert plain(column) == {"a": [1, 2], "b": {"x": [[1.5], [2.5]], "s": [["p"], ["q"]]}}
    assert column["b"]["x"].shape == (2, 1)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=3), min_size=1))
def test_lists_keep_their_structure_or_are_padded_with_lengths(rows):
    array = pa.array(rows, pa.list_(pa.list_(pa.int32())))
    assert plain(convert(array)) == {"c": rows}
    batch = convert(array, lists="pad", pad_value=-1)
    outer, inner = batch["c_lengths"], batch["c_lengths_2"]
    assert batch["c"].dtype == np.int32
    assert (batch["c"] >= 0).sum() == inner.sum()
    assert rows == [
        [batch["c"][i, j, : inner[i, j]].tolist() for j in range(outer[i])]
        for i in range(len(rows))
    ]


def test_lists_can_be_held_to_one_form():
    column = convert(pa.array([[1], [2]]), lists="ragged")["c"]
    assert isinstance(column, list)
    assert column[0].flags.writeable
    with pytest.raises(ValueError, match=r"'c' can't be dense.* 1 and of 2"):
        convert(pa.array([[1], [2, 3]]), lists={"c": "dense"})


@pytest.mark.parametrize(
    ("values", "path"),
    [
        ([1, None], "c"),
        ([[1], None], "c"),
        ([[1.0, None]], "c"),
        ([{"a": 1}, {"a": None}], "c.a"),
    ],
)
def test_a_null_in_an_array_is_an_error_that_names_the_column(values, path):
    with pytest.raises(ValueError, match=f"Column '{path}' has nulls"):
        convert(pa.array(values))


@pytest.mark.parametrize(
    "values",
    [
        ["a", None],
        [b"a", None],
        [Decimal(1), None],
        [None],
        [["a", None], None, []],
        [[["a"], None], None],
        [[1], [2, 3], None],
    ],
)
def test_a_null_in_a_python_list_is_none(values):
    assert plain(convert(pa.array(values))) == {"c": values}


def test_a_null_struct_or_ragged_list_is_none():
    assert convert(pa.array([{"s": "a"}, {"s": None}, None])) == {"c": {"s": ["a", None, None]}}
    assert plain(convert(pa.array([[1], None]), lists="ragged")) == {"c": [[1], None]}


def test_nulls_change_neither_dtype_nor_keys_between_batches():
    table = pa.table({"c": pa.array([2**62 + 1, 5, None, None, 7, None])})
    masked = load(TableDataset(table, mask_nulls=["c"]), 2)
    assert plain(masked) == [
        {"c": [2**62 + 1, 5], "c_mask": [True, True]},
        {"c": [0, 0], "c_mask": [False, False]},
        {"c": [7, 0], "c_mask": [True, False]},
    ]
    filled = load(TableDataset(table, fill_nulls=-1), 2)
    assert plain(filled[2]) == {"c": [7, -1]}
    assert {batch["c"].dtype.name for batch in masked + filled} == {"int64"}


def test_null_lists_and_null_items_are_told_apart():
    assert plain(convert(pa.array([[1, None], None]), mask_nulls=True, fill_nulls=9)) == {
        "c": [[1, 9], [9, 9]],
        "c_item_mask": [[True, False], [False, False]],
        "c_mask": [True, False],
    }
    ragged = convert(pa.array([[1, None], None, [3]]), fill_nulls=9)
    assert plain(ragged) == {"c": [[1, 9], [], [3]]}


def test_a_fill_must_fit_its_column():
    assert convert(pa.array(["a", None]), fill_nulls={"c": ""}) == {"c": ["a", ""]}
    assert convert(pa.array(["a", None]), mask_nulls=True)["c"] == ["a", None]
    for array, fill in [([1, None], 0.5), ([1, None], np.nan), (["a", None], 0), ([1, None], "1")]:
        with pytest.raises(ValueError, match=r"'c'.* doesn't fit"):
            convert(pa.array(array), fill_nulls=fill)
    with pytest.raises(ValueError, match="doesn't fit"):
        convert(pa.array([1, None], pa.uint8()), fill_nulls=-1)


def test_a_mask_never_replaces_a_column():
    with pytest.raises(ValueError, match="'a_mask'"):
        TableDataset(pa.table({"a": [1], "a_mask": [2]}), mask_nulls=["a"])
    with pytest.raises(ValueError, match="'a_mask'"):
        TableDataset(pa.table({"a_mask": [2], "a": [1]}), mask_nulls=["a"])
