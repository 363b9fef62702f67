"""Large fields are collated while the batch is still being read."""

import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline
from tests.support import Calls, epochs, frozen

SIDE = 200  # 160 kB of float32


def image(index, dtype="float32", side=SIDE):
    return np.arange(index, index + side * side).reshape(side, side).astype(dtype)


FORMS = {
    "bare": lambda value, index: value,
    "tuple": lambda value, index: (index, value, "name"),
    "list": lambda value, index: [value, -value],
    "dict": lambda value, index: {"id": index, 3: value, "nested": (value, 0.5)},
}
ODDITIES = {
    "none": image,
    "dtype": lambda index: image(index, "float64"),
    "strides": lambda index: image(index).T,
    "byte order": lambda index: image(index, ">f4"),
    "masked": lambda index: np.ma.masked_greater(image(index), 9),
}


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(list(FORMS)), st.sampled_from(list(ODDITIES)), st.integers(0, 4))
def test_the_batch_is_what_the_collator_makes_of_the_whole_list(form, oddity, odd_row):
    def sample(index):
        return FORMS[form]((ODDITIES[oddity] if index == odd_row else image)(index), index)

    expected = feedline.default_collate([sample(index) for index in range(5)])
    assert epochs(Calls(5, sample), 5, num_workers=0, count=1) == [[frozen(expected)]]


@pytest.mark.parametrize("finish", [np.asarray, np.transpose])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_worker_lets_go_of_each_sample_before_the_batch_is_complete(workers, finish):
    def sample(index):
        if not index:
            tracemalloc.start()
        held = tracemalloc.get_traced_memory()[0]
        return finish(image(index)), held

    with feedline.DataLoader(Calls(16, sample), 16, num_workers=workers) as loader:
        ((images, held),) = loader
    tracemalloc.stop()
    assert held[-1] - held[1] < image(0).nbytes
    np.testing.assert_array_equal(images, [finish(image(index)) for index in range(16)])


@pytest.mark.parametrize("bad", [0, 1, 3, 4])
def test_a_skipped_sample_leaves_no_gap(bad):
    dataset = Calls(5, lambda index: (image(index), 1 // (index != bad)))
    ((images, _),) = feedline.DataLoader(dataset, 5, num_workers=1, on_error="skip")
    np.testing.assert_array_equal(images, [image(index) for index in range(5) if index != bad])


def test_a_sample_of_another_shape_is_named():
    dataset = Calls(5, lambda index: {"x": image(index, side=SIDE + (index == 3))})
    with pytest.raises(ValueError, match=r"\['x'\].*index 3 has shape \(201, 201\)"):
        list(feedline.DataLoader(dataset, 5, num_workers=0))


def in_a_ring():
    ring = [image(0), image(1)]
    return lambda index: ring[index % 2]


def views_of_one():
    store = image(0)
    return lambda index: store[:]


def in_one_dict():
    sample = {}
    return lambda index: sample.update(x=image(index)) or sample


def cached_weakly():
    cache = weakref.WeakValueDictionary()
    return lambda index: cache.setdefault(0, image(index))


def over_a_buffer():
    buffer = bytearray(image(0).nbytes)
    return lambda index: np.ndarray((SIDE, SIDE), "float32", buffer)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    "source", [in_a_ring, views_of_one, in_one_dict, cached_weakly, over_a_buffer]
)
def test_memory_that_the_dataset_goes_on_changing_is_collated_last(source, wrapped):
    def changing():
        fetch = source()

        def sample(index):
            if isinstance(value := fetch(index), dict):
                return value
            value[0, 0] = index
            return (value, index) if wrapped else value

        return sample

    expected = feedline.default_collate(list(map(changing(), range(6))))
    assert epochs(Calls(6, changing()), 6, num_workers=0, count=1) == [[frozen(expected)]]
